"""Answering under a schema with enums or booleans: after the last token, go back and score their other options."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from nbkit.decoding.arrays import Array
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.multimodal import tile_at
from nbkit.decoding.option_scores import OptionScorer, Probe, Row
from nbkit.decoding.prompts import PromptEncoder
from nbkit.decoding.scoring import shared_length
from nbkit.decoding.sequences import GenerationSequence, Queue

_FEW_ALLOWED = 1200
_TOKENS_A_PASS = 16  # what reading the prompt again is charged at


class FieldSequence(GenerationSequence):
    """Keeps the logprobs of the allowed tokens where they are few. Those alone settle a boolean, or a sure answer."""

    _scorer: OptionScorer

    def __init__(self, *generation: Any, encoder: PromptEncoder) -> None:
        super().__init__(*generation)
        self._start = len(self.ids) - self.job.kept
        self._rows: dict[int, Row] = {}
        self._encoder = encoder
        self._probes: Iterator[Probe] = iter(())
        self._probe: Probe | None = None
        self._cached = 0
        self.job.holds_end = True

    def take(self, logits: Array, position: int, queue: Queue | None) -> None:
        if self._probe is None:
            super().take(logits, position, queue)
            if self.job.ending is None:
                return
            self.drafter, self._scorer = None, OptionScorer(self.job, self._encoder, self._rows)
            self._probes = self._scorer.probes(self._n_ctx - self._start)
        else:
            tree, path, _ = self._probe
            node = path[: position + 1 - self._start - len(tree.before)]
            (best,) = self._model.measure(logits, 0, 1).top
            tree.record(node, self._row(logits, best.id or 0, best.logprob, tree.wanted(node)))
            if position + 1 < len(self.ids):
                return
        self._next_probe()

    def note_prefill(self, seconds: float) -> None:
        """A cache that cannot be cut back is filled again from the start, which counts against the limit."""
        super().note_prefill(seconds)
        if self.fed <= self._cached:
            self._scorer.passes_left -= self._cached // _TOKENS_A_PASS
            self._cached = 0
            if self._scorer.passes_left < 0:
                self._give_up()

    def _observe(self, logits: Array, step: Step, bias: Array | None) -> None:
        if bias is not None and step.id is not None and step.logprob is not None:
            few = not step.forced and np.count_nonzero(allowed := bias == 0) <= _FEW_ALLOWED
            others = np.flatnonzero(allowed).tolist() if few else []
            self._rows[len(self.ids) - self._start] = self._row(logits, step.id, step.logprob, others)

    def _row(self, logits: Array, token: int, logprob: float, others: Collection[int]) -> Row:
        """The logprobs of a token and of others, from the first one's."""
        ids = [token, *others]
        found = logits[self._ops.array(ids, integer=True)].tolist() if others else [0.0]
        return {each: logit - found[0] + logprob for each, logit in zip(ids, found, strict=True)}

    def _next_probe(self) -> None:
        self._probe = probe = next(self._probes, None)
        if probe is None:
            self.job.end()
            return
        ids = [*self.ids[: self._start], *probe.tree.before, *probe.path[:-1]]
        first_row = self._start + len(probe.tree.before) + probe.known - 1
        self._cached = keep = min(shared_length(self.ids[: self.fed], ids), first_row)
        if tile_at(ids, keep):  # an image is fed whole
            self._cached = keep = 0
        self.replace_from(keep, ids[keep:])
        self.first_row = first_row
        if keep and len(ids) == keep + 1:  # one token is decoded, in a batch with those of other requests
            self.n_prefill = keep

    def _give_up(self) -> None:
        for _ in self._probes:  # with no passes left, it only marks the fields that are still open
            pass
        self.job.end()
