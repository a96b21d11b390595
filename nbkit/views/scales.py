"""How a token's numbers become a tint.

There is one hue, and only its opacity varies, so the order reads the same with any colour vision and theme.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from nbkit.core import checks
from nbkit.core.tokens import Token
from nbkit.views.markup import BLUE, ORANGE

UNKNOWN = "border-bottom:2px dotted #888"
IMPOSSIBLE = "background:#5a6eff66;border-bottom:2px solid #5a6eff"
FORCED = "border-bottom:2px solid #3b8ed0"
_FAINT = 0.05
_MOST_OPAQUE = 0.62  # both black and white text stay readable on it


@dataclass(frozen=True)
class Scale:
    """`read` gives a token's value, `strength` maps a value to 0 (no tint) .. 1, and `ticks` are the legend."""

    name: str
    read: Callable[[Token], float | None]
    strength: Callable[[float], float]
    ticks: Sequence[tuple[str, float]]

    def style(self, token: Token) -> str:
        if token.logprob == -math.inf:
            return IMPOSSIBLE
        value = self.read(token)
        style = UNKNOWN if value is None or math.isnan(value) else self.tint(value)
        return f"{style};{FORCED}".lstrip(";") if token.forced else style

    def tint(self, value: float) -> str:
        opacity = _MOST_OPAQUE * min(1.0, max(0.0, self.strength(value)))
        # The shortest way to write it, since a saved notebook holds one for every token.
        return f"background:{ORANGE}{_alpha(opacity):02x}" if opacity >= 0.02 else ""


_SCALES = [
    Scale(
        "probability",
        lambda token: token.logprob,
        lambda logprob: 1 - math.exp(min(logprob, 0) / 2.5),
        [(f"{share:.0%}", math.log(share)) for share in (1, 0.7, 0.4, 0.1, 0.01)],
    ),
    Scale(
        "entropy",
        lambda token: token.entropy,
        lambda entropy: entropy / 5,
        [("0", 0), ("1", 1), ("2", 2), ("3.5", 3.5), ("5+ nats", 5)],
    ),
    Scale(
        "rank",
        lambda token: token.rank,
        lambda rank: math.log(max(rank, 1), 100) ** 0.65,
        [("1", 1), ("2", 2), ("5", 5), ("20", 20), ("100+", 100)],
    ),
]
SCALES = {scale.name: scale for scale in _SCALES}


def shade(colour: str, strength: float) -> str:
    """A background in `colour`, of a strength from 0 to 1. At 0 it is a faint grey, unlike a cell without a value."""
    return _shade(colour, round(100 * _MOST_OPAQUE * min(1.0, max(0.0, strength))) / 100)


def diverging(share: float) -> str:
    """A background from -1 (blue) to 1 (orange)."""
    return shade(ORANGE if share > 0 else BLUE, abs(share))


@cache
def _shade(colour: str, opacity: float) -> str:
    under = _FAINT * (1 - opacity)
    channels = [round((each * opacity + 0x88 * under) / (opacity + under)) for each in bytes.fromhex(colour[1:])]
    return f"background:#{bytes([*channels, _alpha(opacity + under)]).hex()}"


def _alpha(opacity: float) -> int:
    """From 0 to 255, in steps of 1%."""
    return (round(100 * opacity) * 255 + 50) // 100


@cache
def painted(style: str) -> str:
    """The attributes of a span in this style. The export drops styles, so a tint also gets a terminal colour."""
    alpha = int(tint[1], 16) if (tint := re.search(r"background:#\w{6}(\w\w)", style)) else 0
    if alpha < _alpha(0.18):
        return f" style='{style}'" if style else ""
    return f" class='ansi-{'red' if alpha >= _alpha(0.37) else 'yellow'}-bg' style='padding:0;{style}'"


def scale_named(by: object) -> Scale:
    if not isinstance(by, str) or by not in SCALES:
        checks.refuse("by", "probability, entropy or rank", by)
    return SCALES[by]


def percent(logprob: float | None) -> str:
    if logprob is None or math.isnan(logprob):
        return "unknown"
    if logprob == -math.inf:
        return "impossible"
    share = 100 * math.exp(min(logprob, 0))
    if share >= 99.95:
        return ">99.9%"
    if share >= 0.01:
        return f"{share:.1f}%" if share >= 99 else f"{share:.2g}%"
    return "<0.01%"
