"""A confidence interval for the mean of scores from 0 to 1."""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from nbkit.results.resampling import bootstrap_means

LEVEL = 0.95
_ENOUGH_TO_RESAMPLE = 30


class Interval(NamedTuple):
    low: float
    high: float


def interval(scores: Any) -> tuple[Interval, str]:
    """The interval, and its method's name.

    The bootstrap is too narrow for few or equal scores. Wilson's is safe there: no scores vary more than 0s and 1s.
    """
    if np.isin(scores, (0, 1)).all() or len(scores) < _ENOUGH_TO_RESAMPLE or np.ptp(scores) == 0:
        return _wilson(float(scores.mean()), len(scores)), "Wilson"
    return bootstrap(scores), "bootstrap"


def bootstrap(values: Any) -> Interval:
    """The percentile interval of the mean. Of the differences between two runs, it is the paired bootstrap."""
    return Interval(*np.quantile(bootstrap_means(values), [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist())


def _wilson(mean: float, count: int) -> Interval:
    weight = NormalDist().inv_cdf((1 + LEVEL) / 2) ** 2 / count
    centre = (mean + weight / 2) / (1 + weight)
    half = math.sqrt(weight * (mean * (1 - mean) + weight / 4)) / (1 + weight)
    return Interval(0.0 if mean == 0 else centre - half, 1.0 if mean == 1 else centre + half)
