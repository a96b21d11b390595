"""A prompt over a labelled table, and one model's run of it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from nbkit.analysis.evaluate import tables
from nbkit.analysis.evaluate.labelled import Labelled, Labels
from nbkit.analysis.evaluate.methods import Method, by_generation, by_likelihood
from nbkit.analysis.evaluate.mmlu_prompt import FewShotExamples
from nbkit.core import checks, interrupts
from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.media.parts import PartReader
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.models.mapping.prompts import RowPrompts
from nbkit.models.mapping.resuming import RunCheckpoint
from nbkit.models.mapping.template import Template
from nbkit.models.partial import keeping
from nbkit.models.seeding import checked_count
from nbkit.results.evaluation import Evaluation
from nbkit.views.live import passing_progress
from nbkit.views.markup import counted

_SHOTS, _MOST_SHOTS = 5, 1000
_THUMBNAILS = 2


class Task:
    """The constructor refuses what no model could run. `settings` are keywords of `LLM.map`."""

    def __init__(
        self,
        frame: Any,
        template: Any,
        labels: Labels,
        settings: Mapping[str, Any],
        *,
        examples: Any = None,
        shots: int | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self._given, self._settings, self._variables = template, dict(settings), variables
        if settings["samples"] is not None:
            self._settings["samples"] = checked_count("samples", settings["samples"])
        self._template = template = Template.of(template)
        self._frame = tables.tidied(frame, template, "frame")
        self.hints = self._prompts(PartReader()).hints
        usual = 0 if examples is None else _SHOTS
        self._shots = usual if shots is None else checks.whole("shots", shots, 0, _MOST_SHOTS)
        self._examples = tables.tidied(examples, template, "examples") if examples is not None and self._shots else None
        used = tables.template_columns(template, self._frame)
        self._table = Labelled(self._frame, len(frame), labels, used, settings, examples=self._examples)
        if not self._table.truth.by_likelihood and (examples is not None or shots):
            raise InputError(
                "examples and shots are for sets that are scored by log-likelihood. Name the options' columns with "
                "options=, or write the examples into the template."
            )

    def scores_like(self, other: Task) -> bool:
        """Whether both read the answers alike. That may depend on whether a template shows the options."""
        ours, theirs = self._table.truth, other._table.truth
        return ours.metric is theirs.metric and ours.description == theirs.description

    def check(self, llm: LLM) -> None:
        """Refuse what this model cannot run."""
        self._method(llm, self._prompts(client_of(llm).reader()), None)

    def run(self, llm: LLM, checkpoint: RunCheckpoint | None, keep: Callable[[Evaluation], object] = id) -> Evaluation:
        """However it ends, the rows that were finished are in `Evaluation.last`, and given to `keep`."""
        prompts = self._prompts(client_of(llm).reader())
        method, started = self._method(llm, prompts, checkpoint), time.perf_counter()

        @interrupts.watched()  # the caller's metric, or a picture's download, may hang
        def result(reason: StopReason) -> Evaluation | None:
            time_s = checkpoint.time_s if checkpoint else time.perf_counter() - started
            if (answers := method.answers()) is None:
                return None
            notes = [*prompts.hints, *method.notes]
            if checkpoint and checkpoint.untimed:
                notes.append(f"The time leaves out {counted(checkpoint.untimed, 'row')} that an earlier release saved.")
            return self._table.graded(
                answers,
                notes,
                lambda at: ("\n".join(prompts.texts(at)), prompts.images(at, _THUMBNAILS)),
                model=llm.info,
                stop_reason=reason,
                time_s=time_s,
                samples=self._settings.get("samples"),
                prompt=self._stored_prompt(),
                config=method.config,
                _method=method.name,
            )

        def store(evaluation: Evaluation) -> None:
            Evaluation.last = evaluation
            keep(evaluation)

        with keeping(result, store, show=True) as kept, passing_progress():
            method.run()
        return self._table.require_a_score(kept.result)

    def _stored_prompt(self) -> str | list[dict[str, Any]]:
        """Messages that hold more than text are kept as they are shown."""
        given = self._given
        if isinstance(given, (list, tuple)) and all(isinstance(x, str) for each in given for x in each.values()):
            return [dict(each) for each in given]
        return str(self._template)

    def _prompts(self, reader: PartReader) -> RowPrompts:
        images = self._settings.get("images")
        return RowPrompts(self._frame, self._template, reader, images=images, variables=self._variables)

    def _method(self, llm: LLM, prompts: RowPrompts, checkpoint: RunCheckpoint | None) -> Method:
        frame, truth, settings = self._frame, self._table.truth, {**self._settings, "checkpoint": checkpoint}
        if not truth.by_likelihood:
            return by_generation(llm, frame, self._template, settings, truth, self._variables)
        pool = None
        if self._shots:
            source, solved = (frame, truth.questions) if self._examples is None else (self._examples, truth.examples)
            worded = RowPrompts(source, self._template, client_of(llm).reader(), variables=self._variables)
            pool = FewShotExamples(source, worded, solved, self._shots)
        return by_likelihood(llm, frame, self._template, settings, prompts, truth.questions, pool, self._variables)
