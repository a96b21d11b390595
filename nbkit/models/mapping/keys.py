"""What makes a row the same row in a later run: its prompt, its images, the model and the settings.

These digests are part of the checkpoint format. A change to them makes users do their finished rows again.
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbkit.core.config import GenerationConfig, changed_options
from nbkit.core.errors import InputError
from nbkit.core.filled import spans_of
from nbkit.decoding.context import Context, HeadsOff, Steering, scales_of
from nbkit.engines.registry import ENGINES
from nbkit.engines.runner import BackendRunner
from nbkit.media.images import image_digest
from nbkit.models.client import LLMClient
from nbkit.models.mapping.fingerprint import Fingerprint, agree, fingerprint_from_json, take_fingerprint
from nbkit.models.mapping.prompts import ImageFile, Parts
from nbkit.models.mapping.template import Turn

# The rest are off by default, and count only when set, so that a new option leaves old keys as they are.
_ALWAYS = {"temperature", "top_k", "top_p", "max_tokens"}
_FACT_DIGITS = 16
_STEERING, _HEADS, _ADAPTERS = "the steering", "the heads that are off", "the variant's adapters"
_OF_STEERING = ("the steering's direction", "the steering's strength")


@dataclass(frozen=True)
class Setup:
    """The model and settings that a run's rows share. `facts` has a digest of each, under its name in messages."""

    facts: dict[str, str]
    fingerprint: Fingerprint

    @classmethod
    def of(cls, client: LLMClient, config: GenerationConfig, samples: int | None, known: Sequence[Setup]) -> Setup:
        """The `known` setup that matches the model now, or a new one. `config` is from before any seed is drawn."""
        if config.accept is not None:
            raise InputError("A checkpoint cannot tell whether accept has changed. Leave one of them out.")
        facts, origin, runner = {**_model_facts(client), **dict(settings_of(config))}, client.origin, client.runner()
        facts["samples"] = samples
        if remote := isinstance(runner, BackendRunner) and not (origin and origin.on_disk):
            from nbkit.engines.servers.identity import served

            facts["the server's model"] = served(runner)
        digests = {name: digest(fact)[:_FACT_DIGITS] for name, fact in facts.items() if fact not in (None, [])}
        fingerprint = take_fingerprint(client, raw=config.raw) if remote or (origin and origin.in_memory) else []
        new = cls(digests, fingerprint)
        return next((each for each in known if not new.differences(each)), new)

    @property
    def of_variant(self) -> bool:
        return not self.facts.keys().isdisjoint((_STEERING, _HEADS, _ADAPTERS))

    def differences(self, other: Setup) -> list[str]:
        names = [name for name in {**self.facts, **other.facts} if self.facts.get(name) != other.facts.get(name)]
        if _STEERING in names:
            names = [name for name in names if name not in _OF_STEERING]
        if names or agree(self.fingerprint, other.fingerprint):
            return names
        return ["the model's answers to two test prompts"]

    def to_json(self) -> dict[str, Any]:
        return {"setup": list(self.facts.items()), **({"sample": self.fingerprint} if self.fingerprint else {})}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Setup:
        facts = {str(name): str(fact) for name, fact in data["setup"]}
        return cls(facts, fingerprint_from_json(data.get("sample", ())))


class RowKeys:
    def __init__(self, client: LLMClient, config: GenerationConfig, setup: Setup, seen: Counter[str]) -> None:
        self._run = digest([sorted(setup.facts.items()), setup.fingerprint])
        encoder = client.runner().encoder
        self._raw = config.raw or (encoder is not None and not encoder.has_template)
        self._detail = config.detail if config.detail != "auto" else "low" if client.info.device == "cpu" else "auto"
        self._seen = seen

    def next(self, parts: Parts) -> str:
        return numbered(digest([self._run, [self._part(part) for part in parts]]), self._seen)

    def _part(self, part: Any) -> object:
        if isinstance(part, str):  # in a raw prompt, what was typed can name a special token, and data cannot
            return [part, spans_of(part)] if self._raw else part
        if isinstance(part, Turn):
            return {"turn": sorted(part.fields.items())}
        if isinstance(part, ImageFile):
            return {"file": hashlib.sha256(part.data).hexdigest(), "detail": self._detail}
        return {"pixels": image_digest(part), "detail": self._detail}


def numbered(key: str, seen: Counter[str]) -> str:
    """Rows with the same prompt are numbered, since each is a sample of its own."""
    seen[key] += 1
    return f"{key}-{seen[key]}"


def settings_of(config: GenerationConfig) -> list[tuple[str, object]]:
    return [(name, getattr(config, name)) for name in sorted(_ALWAYS | changed_options(config))]


def model_digest(client: LLMClient, *, files: bool = True) -> str:
    """Without `files`, it names only how they were loaded."""
    return digest([_model_facts(client, files), client.capabilities.images])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:32]


def _model_facts(client: LLMClient, files: bool = True) -> dict[str, object]:
    info, origin = client.info, client.origin
    # Weights on disk are known by their content, wherever they have been moved.
    name = None if origin and origin.on_disk else info.source
    return {
        "the weights": [name, info.revision, origin and origin.weights()] if files else None,
        "the backend": info.backend,
        "the precision": info.precision,
        "n_ctx": info.n_ctx,
        "the hooks": [state for spec in ENGINES if spec.name == info.backend for state in spec.global_state()],
        **(origin.surroundings() if origin and files else {}),
        **_context_facts(client.context),
    }


def _context_facts(context: Context) -> dict[str, object]:
    """A variant's changes, exactly, in whatever order it was stacked. A plain model has none."""
    steering = [change for change in context if isinstance(change, Steering)]
    steering.sort(key=lambda change: (change.layer, change.vector, change.strength))
    heads = [change.heads for change in context if isinstance(change, HeadsOff)]
    facts: dict[str, object] = {
        _STEERING: [change.layer for change in steering],
        _OF_STEERING[0]: [hashlib.sha256(change.vector).hexdigest() for change in steering],
        _OF_STEERING[1]: [float(change.strength) for change in steering],
        _HEADS: heads and [sorted(frozenset().union(*heads))],
        _ADAPTERS: list(scales_of(context)),
    }
    return {name: fact for name, fact in facts.items() if fact}
