"""A string that knows which spans were filled in from variables, so that they never become control tokens."""

from __future__ import annotations

from collections.abc import Iterable

Span = tuple[int, int]


class Filled(str):
    """No control token may overlap one of the `spans`, or reach across an empty one."""

    spans: tuple[Span, ...] = ()

    def __str__(self) -> str:
        return self  # so that the checks, which call str(), keep the spans


def with_spans(text: str, spans: Iterable[Span]) -> str:
    filled = Filled("".join([text]))
    filled.spans = tuple(spans)
    return filled if filled.spans else "".join([text])


def as_data(text: str) -> str:
    """Mark the whole text as filled in."""
    return with_spans(text, [(0, len(text))] if text else [])


def spans_of(text: str) -> tuple[Span, ...]:
    return text.spans if isinstance(text, Filled) else ()


def sliced(text: str, start: int, end: int) -> str:
    """`text[start:end]`, with its spans."""
    inside = ((max(a, start) - start, min(b, end) - start) for a, b in spans_of(text) if a <= end and b >= start)
    return with_spans(text[start:end], inside)


def joined(texts: Iterable[str]) -> str:
    """Concatenate, and keep the spans."""
    listed, spans, at = list(texts), [], 0
    for text in listed:
        spans += [(at + start, at + end) for start, end in spans_of(text)]
        at += len(text)
    return with_spans("".join(listed), spans)
