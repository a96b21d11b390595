"""Tuning the budget and the band. The model runs once for each row, so that a trial only looks answers up."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean
from typing import Any

from nbkit.core import checks, progress
from nbkit.core.errors import InputError
from nbkit.core.options import Options, option, options_of
from nbkit.core.progress import Progress
from nbkit.media.images import image_digest
from nbkit.metrics.lookup import metric_named
from nbkit.models.base import client_of
from nbkit.models.window import job_window
from nbkit.results.generation import Generation
from nbkit.simit.config import SIMITConfig
from nbkit.simit.coroutines import Task, concurrently, run_to_end
from nbkit.simit.labelled import Row, labelled_rows
from nbkit.simit.pipeline import Pipeline
from nbkit.simit.query import Query
from nbkit.simit.registry import require
from nbkit.simit.result import SIMITResult
from nbkit.simit.tuned import TUNED, HeldOut, Trial, Tuning
from nbkit.views.live import passing_progress

Subset = tuple[int, ...]
_ROWS_AT_ONCE = 4
_RANGES = {"epsilon": (0.01, 0.99), "A0": (0.01, 0.99), "A1": (0.01, 0.99), "B": (0.0, 0.5)}
_TIE_BREAK = 1e-6  # of equal scores, the cheaper is better


@dataclass(frozen=True, kw_only=True)
class Search(Options):
    """The options of `SIMIT.tune`."""

    image: Any = option("image", "The column of pictures.")
    question: Any = option("question", "The column of questions.")
    answers: Any = option("answer", "The column of answers. A cell may be a list of accepted ones.")
    answers_as: Any = option(None, "Settles how to read a column that has two readings, as in `nbkit.evaluate`.")
    metric: Any = option("exact_match", "A metric's name, or a function of a prediction and its references.")
    trials: int = option(100, "How many configs to try.", bounds=(1, 100_000))
    max_cost: float | None = option(None, "A cap on the mean budget of a question.", bounds=(0, 1000))
    holdout: float = option(0.3, "The share of the rows that is kept out of the search.", bounds=(0.01, 0.99))
    seed: int = option(0, "Seeds the split, the search and the model's sampling.", bounds=(0, 2**32 - 1))


@dataclass(frozen=True)
class RowAnswers:
    """One row's first confidence, its examples' confidences, and its answer with each subset of the examples."""

    p0: float | None
    confidences: list[float | None]
    answers: dict[Subset, str]

    def subset(self, config: SIMITConfig) -> Subset:
        usable = [at for at, c in enumerate(self.confidences) if not config.use_filter or config.in_band(c)]
        return tuple(usable[: config.budget(self.p0)])


def tune(
    pipeline: Pipeline,
    frame: Any,
    search: Search,
    options: Mapping[str, Any],
    cache: dict[object, RowAnswers],
    store: Callable[[list[SIMITResult]], object],
) -> Tuning:
    """Finished rows go into `cache`, so that tuning again does not rerun them. `store` gets the held-out results."""
    metric, options = metric_named(search.metric), {**options, "seed": search.seed}
    require("optuna")
    if not pipeline.config.use_examples:
        raise InputError("With use_examples=False no example changes an answer. Switch it on to tune.")

    def score(answer: str, row: Row) -> float:
        value = metric(answer, row.key.accepted(answer))
        return checks.real("A metric's score", value * 1.0 if hasattr(value, "real") else value, 0, 1)

    def evaluate(config: SIMITConfig) -> Trial:
        subsets = [each.subset(config) for each in answered]
        mean = fmean(each[subset] for each, subset in zip(scores, subsets, strict=True))
        return Trial(config, mean, fmean(config.budget(each.p0) for each in answered), fmean(map(len, subsets)))

    columns = (search.image, search.question, search.answers)
    rows = labelled_rows(frame, columns, pipeline.prompt, metric, search.answers_as)
    for row in rows:  # so that a metric that cannot score these rows fails now
        score(row.key.references[0], row)
    count = min(max(1, round(search.holdout * len(rows))), len(rows) - 1)
    held = set(Random(search.seed).sample(range(len(rows)), count))
    tuning_rows, held_rows = ([row for at, row in enumerate(rows) if (at in held) == side] for side in (False, True))
    with passing_progress():
        start, answered = pipeline.config.replace(enabled=True), _answer_rows(pipeline, tuning_rows, options, cache)
        scores = [
            {subset: score(answer, row) for subset, answer in each.answers.items()}
            for row, each in zip(tuning_rows, answered, strict=True)
        ]
        # Ties go to the earliest, so imagining stays on only if it beats the plain answer.
        trials = [evaluate(start.replace(enabled=False)), evaluate(start), *_search(start, evaluate, search)]
        best = max(trials, key=lambda trial: _objective(trial, search.max_cost))
        tuned = Pipeline(pipeline.vlm, best.config, pipeline.image_generator)
        results = tuned.run([row.parts for row in held_rows], options, store)
    held_out = []
    for row, result in zip(held_rows, results, strict=True):
        plain = result.first.answer.strip() if result.first else ""
        both = score(plain, row), score(result.answer, row)
        held_out.append(HeldOut(row.label, plain, result.answer, *both, result.budget or 0, len(result.examples)))
    name = getattr(metric, "__name__", type(metric).__name__)
    return Tuning(metric=name, tuning_rows=len(tuning_rows), _best=best, _trials=trials, _held_out=held_out)


def _answer_rows(
    pipeline: Pipeline, rows: Sequence[Row], options: Mapping[str, Any], cache: dict[object, RowAnswers]
) -> list[RowAnswers]:
    """Imagine `k_max` examples of any difficulty for each row that is not in `cache`."""
    widest = {**{name: options_of(SIMITConfig)[name].default for name in TUNED}, "t_low": 0, "t_high": 1}
    config = pipeline.config.replace(**widest, enabled=True, use_aba=False, use_examples=False)
    wide = Pipeline(pipeline.vlm, config, pipeline.image_generator)
    model = wide.vlm.info, client_of(wide.vlm).context
    setup = (model, config, *wide.skills.values(), repr(wide.image_generator), repr(sorted(options.items())))
    keys = [(setup, image_digest(row.parts[0]), row.parts[1]) for row in rows]
    missing = {key: row for key, row in zip(keys, rows, strict=True) if key not in cache}

    def fill(key: object, row: Row) -> Task[None]:
        cache[key] = yield from _answer_subsets(wide.query(row.parts, options, window))

    def report() -> None:
        progress.report(Progress("Imagining for each row", sum(key in cache for key in keys), len(keys)))

    with job_window() as window:
        run_to_end(concurrently((fill(*item) for item in missing.items()), _ROWS_AT_ONCE), window, report)
    return [cache[key] for key in keys]


def _answer_subsets(query: Query) -> Task[RowAnswers]:
    yield from query.run()
    result = query.result()
    row = RowAnswers(result.p0, [example.confidence for example in result.examples], {(): result.answer})

    def answer(subset: Subset) -> Task[None]:
        given: list[Generation] = []
        yield from query.answer_with([result.examples[at] for at in subset], given.append)
        row.answers[subset] = given[-1].answer.strip() if given else result.answer

    yield from concurrently(map(answer, sorted(set(reachable_subsets(row.confidences)))), result.config.k_max or 1)
    return row


def reachable_subsets(confidences: Sequence[float | None]) -> Iterator[Subset]:
    """Every subset that a trial can use: the first few examples in any band. Unfiltered ones have no confidence."""
    levels = [c or 0.0 for c in confidences]
    for low in levels:
        for high in levels:
            inside = [at for at, c in enumerate(levels) if low <= c <= high]
            yield from (tuple(inside[:count]) for count in range(1, len(inside) + 1))


def _search(start: SIMITConfig, evaluate: Callable[[SIMITConfig], Trial], search: Search) -> Iterator[Trial]:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        sampler = optuna.samplers.TPESampler(seed=search.seed, n_startup_trials=max(10, search.trials // 3))
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    for number in range(search.trials):
        progress.report(Progress("Searching", number, search.trials))
        asked = study.ask()
        values = {name: asked.suggest_float(name, low, high) for name, (low, high) in _RANGES.items()}
        t_low, t_high = sorted(asked.suggest_float(end, 0, 1) for end in ("one end", "other end"))
        yield (trial := evaluate(start.replace(**values, t_low=t_low, t_high=t_high)))
        # Using no examples is safe and easy to find, so the search would settle there. It has been tried already.
        study.tell(asked, _objective(trial, search.max_cost) if trial.examples else -math.inf)


def _objective(trial: Trial, max_cost: float | None) -> float:
    """A trial over the cap is worse than any under it, and the more so the further over."""
    if max_cost is not None and trial.cost > max_cost:
        return -1 - trial.cost
    return round(trial.score, 12) - _TIE_BREAK * trial.cost
