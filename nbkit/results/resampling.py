"""Seeded resampling whose time and memory hardly grow with the number of rows.

Equal values are drawn together, as a count. Past `_MOST_BINS` distinct values, neighbours share a bin, and the little
that they vary within it is added as a normal draw with exactly that variance.
"""

from __future__ import annotations

from typing import Any

import numpy as np

RESAMPLES = 9999
_MOST_BINS = 256


def bootstrap_means(values: Any) -> Any:
    """The means of `RESAMPLES` draws with replacement."""
    random, (means, counts, within) = np.random.default_rng(0), _bins(values)
    if len(values) <= _MOST_BINS:
        return random.choice(np.sort(values), (RESAMPLES, len(values))).mean(axis=1)
    sums = random.multinomial(len(values), counts / len(values), RESAMPLES) @ means
    return (sums + random.normal(0, within, RESAMPLES)) / len(values)


def flipped_sums(values: Any) -> Any:
    """The sums under `RESAMPLES` random choices of each value's sign."""
    random, (means, counts, within) = np.random.default_rng(0), _bins(np.abs(values))
    if len(values) <= _MOST_BINS:
        return (2.0 * random.integers(0, 2, (RESAMPLES, len(values)), dtype=bool) - 1) @ np.sort(np.abs(values))
    positive = random.binomial(counts, 0.5, (RESAMPLES, len(counts)))
    return (2 * positive - counts) @ means + random.normal(0, within, RESAMPLES)


def _bins(values: Any) -> tuple[Any, Any, float]:
    """Each bin's mean and count, and the root of the summed squared distances from those means."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= _MOST_BINS:
        return distinct, counts, 0.0
    # Bins of equal width keep an outlier apart from the rest.
    bins = np.unique(((distinct - distinct[0]) / np.ptp(distinct) * (_MOST_BINS - 1)).round(), return_inverse=True)[1]
    sizes = np.bincount(bins, counts)
    means = np.bincount(bins, counts * distinct) / sizes
    return means, sizes.astype(int), float(np.sqrt(counts @ (distinct - means[bins]) ** 2))
