"""Speed and memory over models, engines and prompt lengths."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from nbkit.analysis.benching import environment
from nbkit.analysis.benching.isolation import measure_alone
from nbkit.analysis.benching.measuring import Workload, measure
from nbkit.analysis.partial import keeping_partial
from nbkit.backends import registry
from nbkit.core import checks, progress
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError, NbkitError
from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.models.llm import LLM
from nbkit.results.benchmark import Benchmark, BenchRow
from nbkit.results.views.live import passing_progress

Subject: TypeAlias = LLM | str | os.PathLike[str]
_MAX_TOKENS = 500_000


@dataclass(frozen=True)
class _Entry:
    """`recipe` is the source and config to load in a process of its own, and `llm` a model that is loaded here."""

    name: str
    llm: LLM | None
    recipe: tuple[Any, ModelConfig] | None


def bench(
    models: Mapping[str, Subject] | Iterable[Subject] | Subject,
    *,
    prompt_tokens: Iterable[int] | int = (128, 512),
    new_tokens: int = 64,
    repeats: int = 5,
    backends: Iterable[str] | str | None = None,
    n_threads: int | None = None,
) -> Benchmark:
    """Time to first token, prefill and decode speed and peak memory, for each model and prompt length.

    `models` are loaded models or sources: one, a list, or a dict from names. Each source is run on each of `backends`.
    `n_threads` is the CPU threads of every model, in place of its own.
    After an interrupt, `Benchmark.last` holds the rows that were finished.
    """
    lengths = {
        checks.whole("prompt_tokens", length, 1, _MAX_TOKENS) for length in _listed("prompt_tokens", prompt_tokens)
    }
    work = Workload(
        tuple(sorted(lengths)),
        checks.whole("new_tokens", new_tokens, 1, _MAX_TOKENS),
        checks.whole("repeats", repeats, 1, 1000),
    )
    entries = _entries(models, backends)
    if n_threads is not None:
        entries = [_on_threads(entry, n_threads) for entry in entries]
    session = _Session(entries, work)
    with keeping_partial(Benchmark, session.result), passing_progress():
        session.run()
    Benchmark.last = result = session.result(StopReason.COMPLETED)
    return result


class _Session:
    def __init__(self, entries: list[_Entry], work: Workload) -> None:
        self._entries, self._work = entries, work
        self._rows: list[BenchRow] = []
        self._notes: list[str] = []
        self._hardware = environment.hardware()

    def run(self) -> None:
        for entry in self._entries:
            self._measure(entry)
        if not any(row.model for row in self._rows):
            raise LoadError(self._rows[0].error)

    def result(self, reason: StopReason) -> Benchmark:
        return Benchmark(
            rows=list(self._rows),
            new_tokens=self._work.new_tokens,
            repeats=self._work.repeats,
            hardware=self._hardware,
            versions=environment.versions(row.model.backend for row in self._rows if row.model),
            stop_reason=reason,
            _remarks=tuple(self._notes),
        )

    def _measure(self, entry: _Entry) -> None:
        name, llm, work = entry.name, entry.llm, self._work

        def on_run(length: int, number: int) -> None:
            stage = f"run {number} of {work.repeats}" if number else "warming up"
            done = len(self._rows) + number / (work.repeats + 1)
            label = f"{name}, {length:,} prompt tokens, {stage}"
            progress.report(progress.Progress(label, done, len(self._entries) * len(work.lengths), once=True))

        before, why = len(self._rows), "it has no files that nbkit could load in a process of its own"
        if entry.recipe:
            progress.report(progress.Progress(f"Starting a process for {name}"))
            try:
                with closing(measure_alone(name, *entry.recipe, work, on_run)) as rows:
                    for row in rows:
                        self._rows.append(row)
                return
            except NbkitError as error:
                # What killed a process could kill the kernel, so only a refusal to load is tried here instead.
                if not (llm and isinstance(error, (LoadError, InputError))):
                    self._fail(entry, before, str(error))
                    return
                why = f"a second copy did not load. {error}".rstrip(".")
        assert llm is not None
        if llm.capabilities.logits:
            self._notes.append(f"{name} was timed in this process, and its memory is unknown: {why}.")
        for row in measure(name, llm, work, on_run):
            self._rows.append(row)

    def _fail(self, entry: _Entry, before: int, error: str) -> None:
        done = self._rows[before:]
        info = done[0].model if done else entry.llm.info if entry.llm else None
        for length in self._work.lengths[len(done) :]:
            self._rows.append(BenchRow(name=entry.name, model=info, prompt_tokens=length, error=error))


def _entries(models: object, backends: object) -> list[_Entry]:
    named = isinstance(models, Mapping)
    subjects = _listed("models", models.values() if isinstance(models, Mapping) else models)
    for subject in subjects:
        if not isinstance(subject, (LLM, str, os.PathLike)):
            checks.refuse("Each of the models", "a loaded language model or a source", subject)
    configs = [ModelConfig()] if backends is None else [ModelConfig(backend=b) for b in _listed("backends", backends)]
    for config in configs:
        registry.plugin_for(config)  # refuses an unknown name
    if backends is not None and all(isinstance(subject, LLM) for subject in subjects):
        raise InputError("backends applies to sources, and these models are loaded already. Name a source instead.")
    names = list(map(str, models)) if named else _names(subjects)  # type: ignore[call-overload]
    entries: list[tuple[str, LLM | None, tuple[Any, ModelConfig] | None]] = []
    for name, subject in zip(names, subjects, strict=True):
        if isinstance(subject, LLM):
            subject._open_runner()
            entries.append((name, subject, subject._loaded_as if subject.capabilities.logits else None))
        else:
            labels = [f"{name} on {config.backend}" for config in configs] if len(configs) > 1 else [name]
            entries += [(label, None, (subject, config)) for label, config in zip(labels, configs, strict=True)]
    unique = _numbered([name for name, _, _ in entries])
    return [_Entry(name, llm, recipe) for name, (_, llm, recipe) in zip(unique, entries, strict=True)]


def _on_threads(entry: _Entry, n_threads: int) -> _Entry:
    """The loaded model is left out, since it would run on threads of its own."""
    if entry.recipe is None:
        raise InputError(f"nbkit cannot load {entry.name} again on other threads. Leave out n_threads, or that model.")
    source, config = entry.recipe
    return _Entry(entry.name, None, (source, replace(config, n_threads=n_threads, n_threads_batch=None)))


def _names(subjects: list[Any]) -> list[str]:
    """Each model's own name, with its engine where that tells it from another."""
    infos = [each.info if isinstance(each, LLM) else ModelInfo(source=str(each), backend="") for each in subjects]
    counts = Counter(info.name for info in infos)
    return [f"{info.name} {info.engine}".strip() if counts[info.name] > 1 else info.name for info in infos]


def _numbered(names: list[str]) -> list[str]:
    return [
        f"{name} ({names[: at + 1].count(name)})" if names.count(name) > 1 else name for at, name in enumerate(names)
    ]


def _listed(name: str, value: object) -> list[Any]:
    several = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    if not (values := list(value) if several else [value]):  # type: ignore[call-overload]
        raise InputError(f"{name} is empty. Give at least one.")
    return values
