"""Finding a metric by its name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from nbkit import metrics
from nbkit.core import checks
from nbkit.core.errors import InputError, did_you_mean
from nbkit.results.baselines import METRICS

# A result keeps only its metric's name, and needs the function for a baseline.
METRICS.update({name: getattr(metrics, name) for name in metrics.__all__})


def metric_named(metric: object) -> Callable[[Any, Any], float]:
    """The metric with this name. A function is returned as it is."""
    if callable(metric):
        return metric
    if not isinstance(metric, str):
        checks.refuse("metric", "a metric's name, or a function of a prediction and its references", metric)
    if metric not in metrics.__all__:
        hint = did_you_mean(metric, metrics.__all__) or f" The metrics are {', '.join(metrics.__all__)}."
        raise InputError(f"There is no metric called {metric}.{hint}")
    return cast("Callable[[Any, Any], float]", getattr(metrics, metric))
