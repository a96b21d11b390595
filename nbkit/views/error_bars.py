"""An estimate with its interval, drawn in plain HTML."""

from __future__ import annotations

from nbkit.views.markup import BAR_CHARACTERS, GREY, track, unstyled

_HEIGHT_PX, _DOT_PX = 16, 8


def error_bar(
    point: float, low: float, high: float, colour: str, *, mark: float | None, span: tuple[float, float] = (0, 1)
) -> str:
    """A dot on a line from `low` to `high`, and an upright rule at `mark`, on an axis that covers `span`."""

    def place(value: float) -> float:
        return min(1.0, max(0.0, (value - span[0]) / (span[1] - span[0])))

    # An untrusted notebook drops `position`, so the layers are laid over each other by having no height.
    def layer(start: float, width: str, height: int, fill: str, margin: str = f"0 {_DOT_PX // 2}px") -> str:
        gap = f"<span style='display:block;height:{(_HEIGHT_PX - height) // 2}px'></span>"
        size = f"margin-left:{place(start):.1%};width:{width};height:{height}px;border-radius:{_DOT_PX // 2}px"
        shape = f"<span style='display:block;{size};background-color:{fill}'></span>"
        return f"<span style='display:block;height:0;margin:{margin}'>{gap}{shape}</span>"

    layers = [
        layer(span[0], "100%", 2, "rgba(128,128,128,.14)"),
        "" if mark is None else layer(mark, "1px", _HEIGHT_PX, GREY),
        layer(low, f"{place(high) - place(low):.1%}", 2, colour),
        layer(point, f"{_DOT_PX}px", _DOT_PX, colour, f"0 {_DOT_PX}px 0 0"),
    ]
    drawn = track(f"<span style='display:block;height:{_HEIGHT_PX}px'>{''.join(layers)}</span>", "240px")
    first, dot, last, rule = (round(BAR_CHARACTERS * place(each or 0)) for each in (low, point, high, mark))
    characters = ["─" if first <= at <= last else "·" for at in range(BAR_CHARACTERS + 1)]
    if mark is not None:
        characters[rule] = "│"
    characters[dot] = "●"
    return drawn + unstyled("".join(characters), inline=True)
