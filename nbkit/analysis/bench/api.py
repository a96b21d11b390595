"""Speed and memory over models, engines and prompt lengths."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from nbkit.analysis.bench import environment
from nbkit.analysis.bench.isolation import LoadArgs, measure_alone
from nbkit.analysis.bench.measuring import Workload, measure
from nbkit.core import checks, progress
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError, NbkitError
from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.engines import registry
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.models.partial import keeping
from nbkit.results.benchmark import Benchmark, BenchRow
from nbkit.views.live import passing_progress

Subject: TypeAlias = LLM | str | os.PathLike[str]
_MAX_TOKENS = 500_000


@dataclass(frozen=True)
class _Candidate:
    """`load_args` is what to load in a process of its own, and `llm` a model that is loaded here."""

    name: str
    llm: LLM | None
    load_args: LoadArgs | None


def bench(
    models: Mapping[str, Subject] | Iterable[Subject] | Subject,
    *,
    prompt_tokens: Iterable[int] | int = (128, 512),
    new_tokens: int = 64,
    repeats: int = 5,
    backends: Iterable[str] | str | None = None,
    n_threads: int | None = None,
) -> Benchmark:
    """Measure time to first token, prefill speed, decoding speed and peak memory, for each model and prompt length.

    An in-process model is loaded again in a process of its own, so that all the memory measured is that model's. A row
    that fails has its cause in `error`. After an interrupt, `Benchmark.last` holds the rows that were finished.

    Args:
        models: Loaded models or sources: one, a list, or a dict from names.
        prompt_tokens: The prompt lengths to try. No prompt is ever in a prefix cache.
        new_tokens: The tokens to generate in each run.
        repeats: The timed runs of each row, after one warm-up.
        backends: The engines to run each source on. By default, the one that `nbkit.load` chooses.
        n_threads: The CPU threads of every model, in place of its own.

    Returns:
        A row for each model and length, with medians and quartiles, and the hardware that they belong to.

    Examples:
        >>> result = nbkit.bench({"small": llm}, prompt_tokens=8, new_tokens=2, repeats=1)
        >>> result.to_frame()[["model", "prompt_tokens"]]
           model  prompt_tokens
        0  small              8
    """
    lengths = {checks.whole("prompt_tokens", each, 1, _MAX_TOKENS) for each in _listed("prompt_tokens", prompt_tokens)}
    new_tokens = checks.whole("new_tokens", new_tokens, 1, _MAX_TOKENS)
    work = Workload(tuple(sorted(lengths)), new_tokens, checks.whole("repeats", repeats, 1, 1000))
    candidates = _candidates(models, backends)
    if n_threads is not None:
        candidates = [_on_threads(candidate, n_threads) for candidate in candidates]
    rows: list[BenchRow] = []
    notes: list[str] = []
    hardware = environment.hardware()

    def result(reason: StopReason) -> Benchmark:
        return Benchmark(
            rows=rows,
            new_tokens=work.new_tokens,
            repeats=work.repeats,
            hardware=hardware,
            versions=environment.versions(row.model.backend for row in rows if row.model),
            stop_reason=reason,
            _remarks=tuple(notes),
        )

    with keeping(result, lambda last: setattr(Benchmark, "last", last), show=True) as kept, passing_progress():
        for candidate in candidates:
            _measure(candidate, work, rows, notes, len(candidates) * len(work.lengths))
        if not any(row.model for row in rows):
            raise LoadError(rows[0].error)
    return kept.result


def _measure(candidate: _Candidate, work: Workload, rows: list[BenchRow], notes: list[str], total_rows: int) -> None:
    """Each row is added as it ends, so that an interrupt loses none."""
    name, llm = candidate.name, candidate.llm

    def on_run(length: int, number: int) -> None:
        stage = f"run {number} of {work.repeats}" if number else "warming up"
        done = len(rows) + number / (work.repeats + 1)
        progress.report(progress.Progress(f"{name}, {length:,} prompt tokens, {stage}", done, total_rows, once=True))

    before, why = len(rows), "it has no files that nbkit could load in a process of its own"
    if candidate.load_args:
        progress.report(progress.Progress(f"Starting a process for {name}"))
        try:
            measure_alone(name, candidate.load_args, work, on_run, rows.append)
            return
        except NbkitError as error:
            # What killed a process could kill the kernel, so only a refusal to load is tried here instead.
            if not (llm and isinstance(error, (LoadError, InputError))):
                info = rows[before].model if rows[before:] else llm.info if llm else None
                for length in work.lengths[len(rows) - before :]:
                    rows.append(BenchRow(name=name, model=info, prompt_tokens=length, error=str(error)))
                return
            why = f"a second copy did not load. {error}".rstrip(".")
    assert llm is not None
    if llm.capabilities.logits:
        notes.append(f"{name} was timed in this process, and its memory is unknown: {why}.")
    measure(name, llm, work, on_run, rows.append)


def _candidates(models: object, backends: object) -> list[_Candidate]:
    named = isinstance(models, Mapping)
    subjects = _listed("models", models.values() if isinstance(models, Mapping) else models)
    for subject in subjects:
        if not isinstance(subject, (LLM, str, os.PathLike)):
            checks.refuse("Each of the models", "a loaded language model or a source", subject)
    configs = [ModelConfig()] if backends is None else [ModelConfig(backend=b) for b in _listed("backends", backends)]
    for backend in filter(None, (config.backend for config in configs)):
        registry.named(backend)  # refuses an unknown name
    if backends is not None and all(isinstance(subject, LLM) for subject in subjects):
        raise InputError("backends applies to sources, and these models are loaded already. Name a source instead.")
    names = list(map(str, models)) if named else _names(subjects)  # type: ignore[call-overload]
    candidates = []
    for name, subject in zip(names, subjects, strict=True):
        if isinstance(subject, LLM):
            (client := client_of(subject)).runner()
            loaded_as = client.root.loaded_as if subject.capabilities.logits else None
            candidates.append(_Candidate(name, subject, loaded_as and LoadArgs(*loaded_as, client.context)))
        else:
            for config in configs:
                label = f"{name} on {config.backend}" if len(configs) > 1 else name
                candidates.append(_Candidate(label, None, LoadArgs(subject, config)))
    unique = _numbered([candidate.name for candidate in candidates])
    return [replace(candidate, name=name) for name, candidate in zip(unique, candidates, strict=True)]


def _on_threads(candidate: _Candidate, n_threads: int) -> _Candidate:
    """The loaded model is left out, since it would run on threads of its own."""
    if candidate.load_args is None:
        raise InputError(
            f"nbkit cannot load {candidate.name} again on other threads. Leave out n_threads, or that model."
        )
    config = replace(candidate.load_args.config, n_threads=n_threads, n_threads_batch=None)
    return _Candidate(candidate.name, None, candidate.load_args._replace(config=config))


def _names(subjects: list[Any]) -> list[str]:
    """Each model's own name, with its engine where that tells it from another."""
    infos = [each.info if isinstance(each, LLM) else ModelInfo(source=str(each), backend="") for each in subjects]
    counts = Counter(info.label for info in infos)
    return [f"{info.name} {info.engine}".strip() if counts[info.label] > 1 else info.label for info in infos]


def _numbered(names: list[str]) -> list[str]:
    return [
        f"{name} ({names[: at + 1].count(name)})" if names.count(name) > 1 else name for at, name in enumerate(names)
    ]


def _listed(name: str, value: object) -> list[Any]:
    several = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    if not (values := list(value) if several else [value]):  # type: ignore[call-overload]
        raise InputError(f"{name} is empty. Give at least one.")
    return values
