"""Whether two runs' scores on the same rows differ: McNemar's test, the sign-flip test and Holm's correction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from nbkit.results.resampling import RESAMPLES, flipped_sums

ALPHA = 0.05
POWER = 0.8
_MOST_ENUMERATED = 16
_ROUNDING = 1e-9


def differences(reference: Any, other: Any) -> Any:
    """Row by row. Scores that differ only by rounding, as 0.1 + 0.2 and 0.3 do, are equal."""
    return np.where(np.abs(other - reference) < _ROUNDING, 0.0, other - reference)


def p_value(deltas: Any) -> float:
    """Two-sided. Where all that differ do so equally, as scores of 0 or 1 do, the sign-flip test is McNemar's."""
    changed = deltas[deltas != 0]
    if not len(changed) or np.ptp(np.abs(changed)) < _ROUNDING:
        return mcnemar(int((changed > 0).sum()), int((changed < 0).sum()))
    observed = abs(changed.sum()) * (1 - _ROUNDING) - _ROUNDING
    if len(changed) > _MOST_ENUMERATED:
        return (int((np.abs(flipped_sums(changed)) >= observed).sum()) + 1) / (RESAMPLES + 1)
    sums = np.zeros(1)
    for each in changed:
        sums = np.concatenate([sums + each, sums - each])
    return float((np.abs(sums) >= observed).mean())


def mcnemar(wins: int, losses: int) -> float:
    """The exact test: twice the chance that a fair coin splits the rows that differ at least as unevenly."""
    total, fewer = wins + losses, min(wins, losses)
    if total - 2 * fewer <= 1:
        return 1.0
    last = math.lgamma(total + 1) - math.lgamma(fewer + 1) - math.lgamma(total - fewer + 1) - total * math.log(2)
    counts = np.arange(fewer, 0, -1)
    return min(1.0, 2 * math.exp(last) * (1 + float(np.cumprod(counts / (total - counts + 1)).sum())))


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected so that the chance of any false finding among them all is at most the level."""
    order = np.argsort(p_values, kind="stable")
    corrected = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return list(np.minimum(corrected, 1.0)[np.argsort(order)].tolist())


def rows_needed(deltas: Any, comparisons: int) -> int | None:
    """About how many rows in all would show a difference like this one, with the chance `POWER`.

    This is the normal approximation with a continuity correction, to two digits. `None` if the means are equal.
    """
    if (mean := abs(float(deltas.mean()))) < _ROUNDING:
        return None
    level, power = NormalDist().inv_cdf(1 - ALPHA / comparisons / 2), NormalDist().inv_cdf(POWER)
    rows = ((level * math.sqrt(np.mean(deltas**2)) + power * float(deltas.std())) / mean) ** 2
    sizes = np.abs(deltas[deltas != 0])
    fewest = math.floor(math.log2(2 * comparisons / ALPHA)) + 1  # with fewer that differ, no split passes the test
    rows = min(max(rows + float(sizes.min()) / mean, fewest * len(deltas) / len(sizes), len(deltas) + 1), 1e15)
    step = 10 ** max(0, int(math.log10(rows)) - 1)
    return int(math.ceil(rows / step) * step)
