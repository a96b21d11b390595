"""Tuning the budget and the band. The model is run once for each row, so that a trial is only look-ups."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean
from typing import TYPE_CHECKING, Any

from nbkit import metrics
from nbkit.core import checks, progress
from nbkit.core.config import Validated
from nbkit.core.errors import InputError
from nbkit.core.images import image_digest
from nbkit.core.progress import Progress
from nbkit.results.generation import Generation
from nbkit.results.views.live import passing_progress
from nbkit.simit import steps
from nbkit.simit.config import SIMITConfig
from nbkit.simit.labelled import Row, labelled_rows
from nbkit.simit.query import Query
from nbkit.simit.registry import offered, require
from nbkit.simit.tuned import TUNED, HeldOut, Trial, Tuning

if TYPE_CHECKING:
    from nbkit.simit.method import SIMIT

Subset = tuple[int, ...]
_ROWS_AT_ONCE = 4
_RANGES = {"epsilon": (0.01, 0.99), "A0": (0.01, 0.99), "A1": (0.01, 0.99), "B": (0.0, 0.5)}
_TIE_BREAK = 1e-6  # of equal scores, the cheaper is better


@dataclass(frozen=True, kw_only=True)
class Search(Validated):
    metric: Any
    answers_as: str | None
    trials: int
    max_cost: float | None
    holdout: float
    seed: int

    def __post_init__(self) -> None:
        self._check("metric", lambda _, metric: metrics._named(metric))
        self._check("trials", checks.whole, 1, 100_000)
        self._check_if_set("max_cost", checks.real, 0, 1000)
        self._check("holdout", checks.real, 0.01, 0.99)
        self._check("seed", checks.whole, 0, 2**32 - 1)

    def score(self, answer: str, row: Row) -> float:
        score = self.metric(answer, row.key.accepted(answer))
        return checks.real("A metric's score", score * 1.0 if hasattr(score, "real") else score, 0, 1)


@dataclass(frozen=True)
class Lookup:
    """One row's first confidence, its candidates' confidences, and its answer with each subset of them."""

    p0: float | None
    confidences: list[float | None]
    answers: dict[Subset, str]

    def subset(self, config: SIMITConfig) -> Subset:
        usable = [at for at, c in enumerate(self.confidences) if not config.use_filter or config.in_band(c)]
        return tuple(usable[: config.budget(self.p0)])


def tune(simit: SIMIT, frame: Any, columns: Sequence[str], search: Search, options: Mapping[str, Any]) -> Tuning:
    require("optuna")
    simit._check(simit.config)
    if not simit.config.use_examples:
        raise InputError("With use_examples=False no example changes an answer. Switch it on to tune.")
    rows = labelled_rows(frame, columns, simit._parts, search.metric, search.answers_as)
    for row in rows:  # so that a metric that cannot score these rows fails now
        search.score(row.key.references[0], row)
    count = min(max(1, round(search.holdout * len(rows))), len(rows) - 1)
    held = set(Random(search.seed).sample(range(len(rows)), count))
    tuning_rows, held_rows = ([row for at, row in enumerate(rows) if (at in held) == side] for side in (False, True))
    with passing_progress():
        start, lookups = simit.config.replace(enabled=True), _lookups(simit, tuning_rows, options)
        scores = [
            {subset: search.score(answer, row) for subset, answer in lookup.answers.items()}
            for row, lookup in zip(tuning_rows, lookups, strict=True)
        ]

        def tried(config: SIMITConfig) -> Trial:
            subsets = [lookup.subset(config) for lookup in lookups]
            score = fmean(each[subset] for each, subset in zip(scores, subsets, strict=True))
            cost = fmean(config.budget(lookup.p0) for lookup in lookups)
            return Trial(config, score, cost, fmean(map(len, subsets)))

        # Ties go to the earliest, so imagining stays on only if it beats the plain answer.
        trials = [tried(start.replace(enabled=False)), tried(start), *_searched(start, tried, search)]
        best = max(trials, key=lambda trial: _worth(trial, search.max_cost))
        results = simit._run([row.parts for row in held_rows], best.config, options)
    held_out = []
    for row, result in zip(held_rows, results, strict=True):
        plain = result.first.answer.strip() if result.first else ""
        marks = search.score(plain, row), search.score(result.answer, row)
        held_out.append(HeldOut(row.label, plain, result.answer, *marks, result.budget or 0, len(result.examples)))
    name = getattr(search.metric, "__name__", type(search.metric).__name__)
    return Tuning(metric=name, tuning_rows=len(tuning_rows), _best=best, _trials=trials, _held_out=held_out)


def _lookups(simit: SIMIT, rows: Sequence[Row], options: Mapping[str, Any]) -> list[Lookup]:
    """Finished rows stay with `simit`, so tuning again, or after an interrupt, does not run them twice."""
    widest = {**{name: getattr(SIMITConfig(), name) for name in TUNED}, "t_low": 0, "t_high": 1}
    config = simit.config.replace(**widest, enabled=True, use_aba=False, use_examples=False)
    skills = tuple(offered(config, natural=simit.image_generator is not None).values())
    setting = (simit.vlm.info, config, skills, repr(simit.image_generator), repr(sorted(options.items())))
    keys = [(setting, image_digest(row.parts[0]), row.parts[1]) for row in rows]
    cache, wake = simit._lookups, threading.Event()
    missing = {key: row for key, row in zip(keys, rows, strict=True) if key not in cache}

    def fill(key: object, row: Row) -> steps.Steps[None]:
        cache[key] = yield from _looked_up(simit._query(row.parts, config, options, wake))

    def report() -> None:
        progress.report(Progress("Imagining for each row", sum(key in cache for key in keys), len(keys)))

    steps.run(steps.together((fill(*item) for item in missing.items()), _ROWS_AT_ONCE), wake, report)
    return [cache[key] for key in keys]


def _looked_up(query: Query) -> steps.Steps[Lookup]:
    yield from query.run()
    result = query.result()
    lookup = Lookup(result.p0, [example.confidence for example in result.examples], {(): result.answer})

    def answer(subset: Subset) -> steps.Steps[None]:
        given: list[Generation] = []
        yield from query.answer_with([result.examples[at] for at in subset], given.append)
        lookup.answers[subset] = given[-1].answer.strip() if given else result.answer

    yield from steps.together(map(answer, sorted(set(_reachable(lookup.confidences)))), result.config.k_max or 1)
    return lookup


def _reachable(confidences: Sequence[float | None]) -> Iterator[Subset]:
    """The first few candidates in each band that there can be. Without the filter, they have no confidences."""
    levels = [c or 0.0 for c in confidences]
    for low in levels:
        for high in levels:
            inside = [at for at, c in enumerate(levels) if low <= c <= high]
            yield from (tuple(inside[:count]) for count in range(1, len(inside) + 1))


def _searched(start: SIMITConfig, tried: Callable[[SIMITConfig], Trial], search: Search) -> Iterator[Trial]:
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
        yield (trial := tried(start.replace(**values, t_low=t_low, t_high=t_high)))
        # Using no examples is safe and easy to find, so the search would settle there. It has been tried already.
        study.tell(asked, _worth(trial, search.max_cost) if trial.examples else -math.inf)


def _worth(trial: Trial, max_cost: float | None) -> float:
    """A trial over the cap is worse than any under it, and the more so the further over."""
    if max_cost is not None and trial.cost > max_cost:
        return -1 - trial.cost
    return round(trial.score, 12) - _TIE_BREAK * trial.cost
