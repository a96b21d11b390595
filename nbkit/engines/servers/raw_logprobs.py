"""Whether a server's logprobs are the model's own, or were taken after its sampler had changed them."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from nbkit.decoding.detokenizer import Step
from nbkit.engines.servers.fields import json_schema_format

GREEDY, TEMPERATURE, TRUNCATION = "greedy decoding", "temperature", "top-k, top-p or min-p"
PENALTY, CONSTRAINT = "a penalty or bias", "a constraint"

Rule: TypeAlias = Mapping[str, bool | str]
"""For each stage of sampling: whether logprobs stay raw under it, or the stage whose probe will tell."""

ALWAYS_RAW: Rule = dict.fromkeys((GREEDY, TEMPERATURE, TRUNCATION, PENALTY, CONSTRAINT), True)
# A penalty leaves the first token alone, so no probe shows it.
UNKNOWN: Rule = {**{stage: stage for stage in ALWAYS_RAW}, PENALTY: False}
# One switch, --logprobs-mode, moves all stages but the grammar's mask, which comes before the sampler.
VLLM: Rule = {**dict.fromkeys(ALWAYS_RAW, TEMPERATURE), GREEDY: True, CONSTRAINT: False}
# SGLANG_RETURN_ORIGINAL_LOGPROB undoes the temperature alone.
SGLANG: Rule = {**ALWAYS_RAW, TEMPERATURE: TEMPERATURE, PENALTY: False, CONSTRAINT: False}
MINDIE: Rule = {**dict.fromkeys(ALWAYS_RAW, False), GREEDY: True}

NOT_LOGPROBS = "This server's numbers are not logprobs, as under vLLM's --logprobs-mode raw_logits or processed_logits."

_FIELDS = {
    TRUNCATION: re.compile(r"top_[kpa]|min_p|typical_p|top_n_sigma"),
    PENALTY: re.compile(r".*_penalty|logit_bias|bad_words|allowed_token_ids|min_tokens"),
    CONSTRAINT: re.compile(r"constraint|response_format|structured_outputs|guided_.*|json_schema|grammar|regex|ebnf"),
}
_OFF_AT_ONE = ("top_p", "typical_p", "repetition_penalty", "repeat_penalty")
_SCHEMA = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
_PROBES: dict[str, dict[str, Any]] = {
    GREEDY: {"temperature": 0},
    TEMPERATURE: {"temperature": 0.5},
    TRUNCATION: {"top_p": 0.01},
    CONSTRAINT: {"response_format": json_schema_format(_SCHEMA)},
}
_LOWEST_TOP_LOGPROB = -14.0  # the likeliest of a million tokens has more
_ROUNDING = 1e-3


def stage_of(field: str) -> str | None:
    return next((stage for stage, names in _FIELDS.items() if names.fullmatch(field)), None)


def stages_in(body: Mapping[str, Any]) -> list[str]:
    """The stages that a request's fields switch on."""
    used = {stage_of(name) for name, value in body.items() if _is_on(name, value)}
    if body["temperature"] == 0:
        used = used - {TRUNCATION} | {GREEDY}
    elif body["temperature"] != 1:
        used.add(TEMPERATURE)
    return [stage for stage in ALWAYS_RAW if stage in used]


def are_logprobs(step: Step) -> bool:
    best = step.top[0].logprob if step.top else step.logprob if step.rank == 1 else None
    return (step.logprob or 0) <= _ROUNDING and _LOWEST_TOP_LOGPROB <= (best or 0) <= _ROUNDING


class LogprobCheck:
    """One server's rule, and what its probes have shown.

    A probe asks for the same token twice, with one stage off and on, and compares the logprobs.
    """

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._raw: dict[str, bool] = {}
        self._lock = threading.Lock()

    def ruled_out(self, stages: Iterable[str]) -> str | None:
        """Why logprobs are not shown under these stages, where that takes no probe."""
        return self._reason([stage for stage in stages if self._rule[stage] is False])

    def failed(self, stages: Iterable[str]) -> str | None:
        """Why logprobs are not shown under these stages, by the probes so far."""
        return self._reason([stage for stage in stages if self._raw.get(str(self._rule[stage])) is False])

    def probes_needed(self, stages: Iterable[str], first: Step) -> list[str]:
        """Greedy decoding could only make a token certain, so that probe is skipped if the `first` one is not."""
        certain = (first.logprob or 0) > -_ROUNDING
        probes = dict.fromkeys(self._rule[stage] for stage in stages if stage != GREEDY or certain)
        return [probe for probe in probes if isinstance(probe, str) and probe not in self._raw]

    def run_probes(
        self, probes: Sequence[str], first: Step, first_token: Callable[[Mapping[str, Any]], Step | None]
    ) -> None:
        """If no probe gives a token, a `first` one with a probability below 1 still passes greedy decoding."""
        with self._lock:
            probes = [probe for probe in probes if probe not in self._raw]
            plain = first_token({}) if probes else None
            for probe in probes:
                cleared = probe == GREEDY and (first.logprob or 0) < 0
                self._raw[probe] = cleared if plain is None else _agree(plain, first_token(_PROBES[probe]))

    def _reason(self, stages: Sequence[str]) -> str | None:
        if not stages:
            return None
        if GREEDY in stages:
            cure = "temperature=1 and top_p=1"
        else:
            off = " or ".join(stage for stage in stages if stage in (PENALTY, CONSTRAINT))
            greedy = "temperature=0" if {TEMPERATURE, TRUNCATION}.intersection(stages) else ""
            cure = " and ".join(filter(None, (greedy, off and f"a request without {off}")))
        return (
            f"This server's logprobs may come after {' and '.join(stages)}, so they are not shown as the model's own. "
            f"To see them, use {cure}."
        )


def _is_on(field: str, value: object) -> bool:
    if field in _OFF_AT_ONE:
        return value not in (None, 1)
    return bool(value) and (field, value) != ("top_k", -1)


def _agree(plain: Step, other: Step | None) -> bool:
    """Batching and caching move logprobs a little. Half the temperature doubles their spread."""
    if other is None or plain.logprob is None or other.logprob is None:
        return False
    ours, theirs = ([each.logprob for each in step.top] for step in (plain, other))
    if len(ours) < 2:
        return plain.piece == other.piece and plain.logprob < -_ROUNDING and abs(plain.logprob - other.logprob) < 1e-4
    allowed = min(ours[0] - ours[-1], 4) / 4
    return len(ours) == len(theirs) and all(abs(a - b) <= allowed for a, b in zip(ours, theirs, strict=True))
