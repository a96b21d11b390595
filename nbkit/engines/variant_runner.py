"""The runner of a variant: a model with an adapter, steering or heads switched off."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

from nbkit.core.errors import NbkitError
from nbkit.core.tokens import StopReason
from nbkit.decoding.context import Context, adapters_of
from nbkit.decoding.detokenizer import Detokenizer
from nbkit.decoding.engine import AppliesContexts, Vocabulary
from nbkit.decoding.jobs import Job
from nbkit.decoding.scheduler import Scheduler
from nbkit.decoding.sequences import ModelFacts
from nbkit.engines.engine_runner import EngineRunner


def variant_runner(
    parent: EngineRunner, context: Context, vocabularies: Mapping[str, Vocabulary] | None = None
) -> EngineRunner:
    """A runner on the same weights and thread, whose requests all have this context."""
    variant = _VariantRunner(parent, context, {**parent.vocabularies, **(vocabularies or {})})
    try:
        variant.prepare()
    except BaseException:
        variant.close()
        raise
    return variant


class _VariantRunner(EngineRunner):
    """Shares all that its parent has, but for the context. Closing it cancels only its own requests.

    An adapter stays loaded for as long as an open variant has it.
    """

    def __init__(self, parent: EngineRunner, context: Context, vocabularies: Mapping[str, Vocabulary]) -> None:
        vars(self).update(vars(parent))
        self.info = replace(parent.info, changes=tuple(map(str, context)))
        self.context, self._load_time_s = context, None
        self._jobs: set[Job] = set()
        self._key, self.vocabularies = object(), vocabularies
        if (adapters := adapters_of(context)) != adapters_of(parent.context):
            own = [vocabularies[each.digest] for each in adapters if each.digest in vocabularies]
            vocabulary = max([*own[::-1], self.base_vocabulary], key=lambda each: each.size)
            # An image keeps its encoder's output, which an adapter may change.
            if self._media or vocabulary is not self._vocabulary:
                facts = ModelFacts(self.model.ops, vocabulary, self._n_ctx)
                self._read_with(facts, self._media.processor if self._media else None)
        if adapters:
            self._adapted[self._key] = {each.digest for each in adapters}

    def prepare(self) -> None:
        self._owner.call(lambda scheduler: cast(AppliesContexts, scheduler.engine).prepare(self.context))

    def close(self) -> None:
        for job in self._jobs.copy():
            job.cancel()
        if self._adapted.pop(self._key, None):
            with suppress(NbkitError):  # the model is closed; or this is its own thread, and a later close frees it
                self._owner.submit(job := Job(self.info, Detokenizer()), partial(self._free_adapters, job))

    def _free_adapters(self, job: Job, scheduler: Scheduler) -> None:
        cast(AppliesContexts, scheduler.engine).keep_adapters(set().union(*self._adapted.copy().values()))
        job.finish(StopReason.COMPLETED)

    def _start(self, job: Job, start: Callable[[Scheduler], object]) -> None:
        super()._start(job, start)
        self._jobs.add(job)
        job.when_done(partial(self._jobs.discard, job))
