"""Tokens and positions as short labels, in plain text."""

from __future__ import annotations

import unicodedata
from functools import lru_cache

from nbkit.results.layered import MEDIA, Layered
from nbkit.views.markup import quoted
from nbkit.views.plots import shortened

_LEFT_TO_RIGHT = "\u200e"


@lru_cache(maxsize=4096)
def token_label(text: str, most: int = 18) -> str:
    """At most `most` letters wide, never blank, and without effect on the order of what stands beside it."""
    if len(text) > 4 and text.isspace() and len(set(text)) == 1:
        return f"{token_label(text[0])}×{len(text)}"
    label = quoted(text[: 4 * most])
    if not any(unicodedata.category(each)[0] in "LNPS" for each in text[: 4 * most]):
        label = "".join(map(_shown_alone, label))
    label = shortened(label, most)
    return label + _LEFT_TO_RIGHT * any(unicodedata.bidirectional(each) in ("R", "AL", "AN") for each in label)


def span_label(result: Layered, span: range, most: int = 18) -> str:
    return f"{MEDIA}×{len(span)}" if len(span) > 1 else token_label(result.tokens[span.start], most)


def cited(text: str) -> str:
    """A token, for a sentence."""
    return f"“{token_label(text)}”"


def place(result: Layered, span: range) -> str:
    """A token and its position, for a sentence."""
    return f"“{span_label(result, span)}” ({span.start})"


def _shown_alone(character: str) -> str:
    kind = unicodedata.category(character)[0]
    return f"◌{character}" if kind == "M" else f"⟨U+{ord(character):04X}⟩" if kind in "CZ" else character
