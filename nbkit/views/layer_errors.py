"""A comparison's error by layer: a sentence for each model, and a line chart that can be saved as SVG."""

from __future__ import annotations

import base64
import math
from bisect import bisect_right
from collections.abc import Sequence

from nbkit.results.comparison import ModelReading
from nbkit.views import markup, plots
from nbkit.views.markup import BLUE, ORANGE, QUIET, SMALL, View, attribute, block, escape
from nbkit.views.plots import INK
from nbkit.views.report_parts import heading

_ROUNDING = 1e-5  # two float32 runs of one model stay below this
_JUMP = 1.3  # the least factor from one layer to the next that is called a jump
_COLOURS = (BLUE, ORANGE, "#1fa37c", "#c7609f", "#b59a12", "#8a72d6")
_DASHES = ("none", "6 3", "1 4")
_WIDTH, _LEFT, _TOP, _BELOW = 560, 68, 14, 42
_LINE_PX, _ZERO_PX = 15, 24
_NOT_XML = {0xFFFE: 0xFFFD, 0xFFFF: 0xFFFD}


def layer_errors_view(readings: Sequence[ModelReading]) -> View:
    """The first reading is the reference. The view is empty if layers were not compared."""
    errors = {each.name: each.relative_error for each in readings[1:] if each.relative_error}
    if not errors:
        return View("", "")
    findings = {name: _finding(each) for name, each in errors.items()}
    sentences = [f"{name} {words}." for name, (words, _) in findings.items()]
    html, text = heading("Error by layer") + block(escape("\n".join(sentences)), SMALL), "\n".join(sentences)
    if shown := [error for each in errors.values() for error in each if _ROUNDING <= error < math.inf]:
        chart = _Chart(errors, ticks := _ticks(min(shown), max(shown)))
        picture = chart.picture({name: layer for name, (_, layer) in findings.items()}, " ".join(sentences))
        key = "Mean over positions of ‖model − reference‖ / ‖reference‖, for the residual stream after each layer."
        lines = [[name, markup.sparkline(map(chart.share, each))] for name, each in errors.items()]
        scale = f"first layer to last, on a log scale of {ticks[0]:g} to {ticks[-1]:g}"
        html += markup.styled(picture + block(escape(key), f"{QUIET};font-size:11px"))
        html += markup.unstyled(markup.table([map(escape, line) for line in lines]) + scale)
        text += f"\n{markup.aligned(lines)}\n{scale}"
    return View(html, text)


def _finding(errors: Sequence[float]) -> tuple[str, int | None]:
    """What follows a model's name in its sentence, and the layer to mark."""
    if broken := [layer for layer, error in enumerate(errors) if not math.isfinite(error)]:
        return f"has an error that is NaN or infinite, first at layer {broken[0]}", None
    if (largest := max(errors)) < _ROUNDING:
        return f"differs only by rounding (at most {largest:.1g})" if largest else "is the same in every layer", None
    peak = errors.index(largest)

    def ending(layer: int) -> str:
        return "" if layer == peak else f", and is furthest at layer {peak} ({largest:.2g})"

    onset = next(layer for layer, error in enumerate(errors) if error >= _ROUNDING)
    if onset and errors[onset] >= 10 * max(errors[:onset]):
        return f"begins to differ at layer {onset} (error {errors[onset]:.2g}){ending(onset)}", onset
    # A rise counts from the highest error so far, so that coming back from a dip is no jump.
    jumps = [layer for layer in range(1, len(errors)) if errors[layer] > _JUMP * max(errors[:layer])]
    if not jumps:
        return f"has no jump: it differs from layer 0 on (error {errors[0]:.2g}){ending(0)}", None
    jump = max(jumps, key=lambda layer: errors[layer] - errors[layer - 1])
    return f"jumps most at layer {jump} (error {errors[jump - 1]:.2g} to {errors[jump]:.2g}){ending(jump)}", jump


def _ticks(least: float, most: float) -> list[float]:
    """Two or more round numbers, from at most `least` to over `most`."""
    steps, decades = (1, 2, 5) if most < 300 * least else (1,), range(-5, math.floor(math.log10(most)) + 2)
    ticks = [float(f"{step}e{decade}") for decade in decades for step in steps]
    return ticks[bisect_right(ticks, least) - 1 : bisect_right(ticks, most) + 1]


class _Chart:
    """Errors on a log scale. Zero has no place on it and rounding would squash the rest, so they get a row under it."""

    def __init__(self, errors: dict[str, list[float]], ticks: list[float]) -> None:
        self._errors, self._ticks = errors, ticks
        self._labels = {name: plots.shortened(name, 20) for name in errors}
        self._depth = max(map(len, errors.values()))
        self._tiny = [error for each in errors.values() for error in each if error < _ROUNDING]
        self._right = _WIDTH - 22 - max(map(plots.width_px, self._labels.values()))
        self._floor = _TOP + max(200, _LINE_PX * len(errors))
        self._bottom = self._floor + (_ZERO_PX + 8) * bool(self._tiny)

    def share(self, error: float) -> float:
        return math.log(error / self._ticks[0], self._ticks[-1] / self._ticks[0]) if error >= _ROUNDING else 0

    def picture(self, marked: dict[str, int | None], alt: str) -> str:
        """An `<img>`, since an untrusted notebook drops inline SVG."""
        height, places = self._bottom + _BELOW, self._label_places()
        lines = (self._line(number, name, marked[name], places[name]) for number, name in enumerate(self._errors))
        svg = (
            f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {_WIDTH} {height}' width='{_WIDTH}' "
            f"height='{height}' font-family='system-ui,Helvetica,Arial,sans-serif' font-size='12' fill='{INK}'>"
            f"{self._axes()}{''.join(lines)}</svg>"
        )
        url = f"data:image/svg+xml;base64,{base64.b64encode(svg.translate(_NOT_XML).encode()).decode()}"
        return f"<img src='{url}' alt={attribute(alt)} width='{_WIDTH}' style='margin:4px 0 0;max-width:100%'>"

    def _x(self, layer: int) -> float:
        return _LEFT + 8 + (self._right - _LEFT - 8) * layer / max(1, self._depth - 1)

    def _y(self, error: float) -> float:
        return self._floor - (self._floor - _TOP) * self.share(error) + _ZERO_PX * (error < _ROUNDING)

    def _axes(self) -> str:
        labels, parts = {tick: _tick(tick) for tick in self._ticks}, []
        if self._tiny:
            labels[0] = f"<{_tick(_ROUNDING)}" if any(self._tiny) else "0"
        for tick, label in labels.items():
            y = self._y(tick)
            parts += [_rule(f"M{_LEFT} {y:.1f}H{self._right:.1f}", 0.2), _text(_LEFT - 6, y + 4, label, "end")]
        every = next(step for step in (1, 2, 5, 10, 20, self._depth) if self._depth <= 13 * step)
        for layer in range(0, self._depth, every):
            x = self._x(layer)
            parts += [_rule(f"M{x:.1f} {self._bottom}v4", 0.8), _text(x, self._bottom + 17, str(layer))]
        parts += [_rule(f"M{_LEFT} {_TOP}V{self._floor}M{_LEFT} {self._bottom}H{self._right:.1f}", 0.8)]
        parts += [_text((_LEFT + self._right) / 2, self._bottom + 35, "layer")]
        parts += [f"<g transform='rotate(-90)'>{_text(-(_TOP + self._bottom) / 2, 12, 'relative error')}</g>"]
        return "".join(parts)

    def _label_places(self) -> dict[str, float]:
        """Level with the end of each line, but clear of each other."""
        ends = {name: self._y(each[-1]) if math.isfinite(each[-1]) else _TOP for name, each in self._errors.items()}
        places, above = {}, -math.inf
        for number, name in enumerate(sorted(ends, key=ends.__getitem__), 1):
            places[name] = above = min(
                max(ends[name], above + _LINE_PX), self._bottom - _LINE_PX * (len(ends) - number)
            )
        return places

    def _line(self, number: int, name: str, marked: int | None, label_y: float) -> str:
        colour, dashes = _COLOURS[number % len(_COLOURS)], _DASHES[number // len(_COLOURS) % len(_DASHES)]
        errors = enumerate(self._errors[name])
        points = {layer: (self._x(layer), self._y(error)) for layer, error in errors if math.isfinite(error)}
        path = "".join(f"{'L' if at - 1 in points else 'M'}{x:.1f} {y:.1f}" for at, (x, y) in points.items())
        stroke = f"fill='none' stroke='{colour}' stroke-width='1.6' stroke-linejoin='round'"
        parts = [f"<path d='{path}' {stroke} stroke-dasharray='{dashes}'/>"]
        parts += [f"<circle cx='{x:.1f}' cy='{y:.1f}' r='2'/>" for x, y in points.values()] * (self._depth <= 48)
        if marked is not None:
            x, y = points[marked]
            parts += [f"<circle cx='{x:.1f}' cy='{y:.1f}' r='5.5' {stroke}/>"]
        parts += [_text(self._right + 10, label_y + 4, self._labels[name], "start")]
        return f"<g fill='{colour}'>{''.join(parts)}</g>"


def _tick(value: float) -> str:
    return f"{value:g}" if 1e-3 <= value <= 1e3 else f"{value:.0e}".replace("e-0", "e−").replace("+0", "")


def _rule(path: str, opacity: float) -> str:
    return f"<path d='{path}' fill='none' stroke='{INK}' stroke-opacity='{opacity}'/>"


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f"<text x='{x:.1f}' y='{y:.1f}' text-anchor='{anchor}'>{escape(text)}</text>"
