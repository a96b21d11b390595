"""The sampling lab: one position's real logits, through the sampler's own code."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbkit.core.config import GenerationConfig
from nbkit.core.interrupts import POLL_S
from nbkit.decoding.arrays import NumpyOps
from nbkit.decoding.sampler import Sampler
from nbkit.engines.branches import next_in_choices
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.results.generation import Generation, thought_length
from nbkit.views.markup import quoted

_ROWS = 10


class Lab:
    """Reads the logits at token `at` of an answer once; `table` then needs no model call."""

    def __init__(self, llm: LLM, gen: Generation, at: int) -> None:
        job = client_of(llm).start_branch(gen, at, None, {})
        while not job.wait(POLL_S):
            pass
        if len(job.rows) < 2:
            raise job.error or RuntimeError("The model was closed. Load it again.")
        runner = client_of(llm).engine_runner()
        self._piece = runner.piece
        self._own = (gen.tokens[at] if at < len(gen.tokens) else gen.end_token or gen.tokens[-1]).id or 0
        logits, self._adjusted = job.rows
        weights = np.exp(logits.astype(np.float64) - logits.max())
        self._raw = weights / weights.sum()
        self._tokens = np.arange(len(logits))
        thought = thought_length(gen)
        if gen.choice_probs and at >= thought:  # whole choices are drawn: a token has the share of those it continues
            following = next_in_choices(runner.encoder, gen, [t.id for t in gen.tokens[thought:at]])
            live = [(t, p) for t, p in zip(following, gen.choice_probs.values(), strict=True) if t is not None]
            self._tokens = np.array([token for token, _ in live])
            self._adjusted = np.log(np.maximum([share for _, share in live], 1e-300))

    def table(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The likeliest tokens, and the answer's own, each with its raw share and its share of the draw."""
        ops = NumpyOps()
        ids, weights = Sampler(GenerationConfig(**settings), ops).candidates(self._adjusted)
        drawn = np.zeros(len(self._raw))
        np.add.at(drawn, self._tokens if ids is None else self._tokens[ids], weights / weights.sum(dtype=np.float64))
        # Under a constraint, the tokens that it allows may be none of the likeliest.
        values, places = ops.top(self._adjusted, min(3, len(self._adjusted)))
        allowed = self._tokens[places[values > -math.inf]].tolist()
        shown = {*ops.top(self._raw, min(_ROWS, len(drawn)))[1].tolist(), *allowed, self._own}
        rows = [
            {
                "id": token,
                "label": quoted(self._piece(token).decode(errors="backslashreplace")),
                "raw": self._raw[token].item(),
                "drawn": drawn[token].item(),
                "own": token == self._own,
            }
            for token in sorted(shown, key=lambda token: -self._raw[token])
        ]
        rest = {"raw": 1 - sum(row["raw"] for row in rows), "drawn": 1 - sum(row["drawn"] for row in rows)}
        return {"rows": rows, "rest": rest, "candidates": int(np.count_nonzero(drawn))}
