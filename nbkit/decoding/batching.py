"""Which sequences share a padded batch."""

from __future__ import annotations

from collections.abc import Container, Mapping

_FREE_PADDING = 128  # tokens a sequence


def batch_of(lengths: Mapping[int, int], long: Container[int]) -> list[int]:
    """One pass has one set of LongRoPE's factors, so the `long` sequences never share it with the others."""
    groups = ({n: size for n, size in lengths.items() if (n in long) == kind} for kind in (False, True))
    return max(map(of_like_length, groups), key=len)


def of_like_length(lengths: Mapping[int, int]) -> list[int]:
    """The most sequences, shortest first, that padding to one length does not much more than double."""
    ordered = sorted(lengths, key=lengths.__getitem__)
    while ordered and len(ordered) * (lengths[ordered[-1]] - _FREE_PADDING) > 2 * sum(lengths[n] for n in ordered):
        ordered.pop()
    return sorted(ordered) if len(ordered) > 1 else []
