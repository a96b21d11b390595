"""The profile: load, prefill and decode on a timeline, and the latency of each token."""

from __future__ import annotations

import statistics
from itertools import pairwise
from typing import Any, NamedTuple

from nbkit.core.machine import size_text
from nbkit.results.display import view_of
from nbkit.results.profile import ProfilingData
from nbkit.views import markup, plots
from nbkit.views.markup import BLUE, QUIET, View, block, counted, seconds

_MOST_COLUMNS = 60


class _Phase(NamedTuple):
    name: str
    start: float
    length: float
    colour: str
    detail: str


@view_of(ProfilingData)
@plots.plot_of(ProfilingData)
def profile_view(profile: ProfilingData) -> View:
    phases = _phases(profile)
    latencies = [1000 * (later - earlier) for earlier, later in pairwise(profile.token_times_s)]
    summary = _summary(profile, latencies)
    lines = [f"{phase.name}: {phase.detail}" for phase in phases]
    return View(_bars(phases, latencies, summary), "\n".join([*lines, summary]), _figure(phases, latencies, summary))


def _phases(profile: ProfilingData) -> list[_Phase]:
    phases = []
    if loaded := profile.load_time_s or 0.0:
        phases.append(_Phase("load", 0, loaded, markup.GREY, seconds(loaded)))
    # A server may not say how long it spent on the prompt; then all the wait is shown.
    if prefill := profile.prompt_time_s or profile.ttft_s:
        facts = [
            seconds(prefill),
            profile.prompt_tokens and counted(profile.prompt_tokens, "token"),
            profile.cached_tokens and f"{profile.cached_tokens:,} cached",
            profile.prefill_speed and markup.speed(profile.prefill_speed),
        ]
        start = loaded + max(0, (profile.ttft_s or prefill) - prefill)
        phases.append(_Phase("prefill" if profile.prompt_time_s else "wait", start, prefill, "#e3a130", _line(facts)))
    if profile.decode_time_s:
        speed = profile.decoding_speed and markup.speed(profile.decoding_speed)
        facts = [seconds(profile.decode_time_s), counted(profile.generated_tokens or 0, "token"), speed]
        phases.append(_Phase("decode", loaded + (profile.ttft_s or 0), profile.decode_time_s, BLUE, _line(facts)))
    if not prefill and not profile.decode_time_s and profile.total_time_s:
        phases.append(_Phase("run", loaded, profile.total_time_s, BLUE, seconds(profile.total_time_s)))
    return phases


def _summary(profile: ProfilingData, latencies: list[float]) -> str:
    facts = [
        profile.ttft_s and f"first token in {seconds(profile.ttft_s)}",
        latencies and f"median {seconds(statistics.median(latencies) / 1000)} a token",
        latencies and f"slowest {seconds(max(latencies) / 1000)}",
        profile.audio_duration_s and f"{seconds(profile.audio_duration_s)} of audio",
        profile.real_time_factor and f"real-time factor {profile.real_time_factor:.2f}",
        profile.peak_memory_bytes and f"peak memory {size_text(profile.peak_memory_bytes)}",
    ]
    return _line(facts) or "Nothing was timed."


def _line(facts: list[Any]) -> str:
    return " · ".join(fact for fact in facts if fact)


def _wrapped(facts: str, room_px: int) -> list[str]:
    lines: list[str] = []
    for fact in facts.split(" · "):
        if lines and plots.width_px(longer := _line([lines[-1], fact])) <= room_px:
            lines[-1] = longer
        else:
            lines.append(fact)
    return lines


def _figure(phases: list[_Phase], latencies: list[float], summary: str) -> dict[str, Any]:
    axis = {**plots.AXIS, "ticklabelstandoff": 4}
    details = [_wrapped(phase.detail, plots.NARROW_PX - 50) for phase in phases]
    row_px = 22 + 16 * max(map(len, details), default=1)
    timeline_px, latency_px, gap_px = row_px * max(1, len(phases)), 100 * bool(latencies), 52 * bool(latencies)
    plot_px = timeline_px + gap_px + latency_px
    top = {"domain": [1 - timeline_px / plot_px, 1], "range": [len(phases) - 0.78, -0.78]}
    timeline = {
        "type": "bar",
        "name": "timeline",
        "orientation": "h",
        "y": [phase.name for phase in phases],
        "x": [round(phase.length, 5) for phase in phases],
        "base": [round(phase.start, 5) for phase in phases],
        "width": 12 / row_px,
        "marker": {"color": [phase.colour for phase in phases], "line": {"width": 0}},
        "customdata": [phase.detail for phase in phases],
        "hovertemplate": "%{y}: %{customdata}<extra></extra>",
    }
    # Words go above what they describe, and leave it the whole width of a narrow window.
    label = {"xref": "paper", "x": 0, "xanchor": "left", "yanchor": "bottom", "showarrow": False, "align": "left"}
    lines = _wrapped(summary, plots.NARROW_PX)
    above = 12 + 17 * len(lines)
    layout: dict[str, Any] = {
        "height": above + plot_px + 44,
        "margin": {"l": 56, "r": 12, "t": above, "b": 44},
        "showlegend": False,
        "xaxis": {**axis, "anchor": "y", "ticksuffix": " s", "rangemode": "tozero"},
        "yaxis": {**axis, **top, "showgrid": False, "fixedrange": True},
        "annotations": [
            {**label, "yref": "paper", "y": 1, "yshift": 4, "xshift": -54, "text": "<br>".join(lines)},
            *({**label, "y": row, "yshift": 5, "text": "<br>".join(detail)} for row, detail in enumerate(details)),
        ],
    }
    if not latencies:
        return plots.figure([timeline], layout)
    per_token = {
        "type": "scatter",
        "name": "latency",
        "mode": "lines" if len(latencies) > 30 else "lines+markers",
        "x0": 2,
        "y": [round(latency, 2) for latency in latencies],
        "xaxis": "x2",
        "yaxis": "y2",
        "line": {"color": BLUE, "width": 1.5},
        "fill": "tozeroy",
        "fillcolor": "rgba(59,142,208,.15)",
        "hovertemplate": "token %{x}: %{y} ms<extra></extra>",
    }
    title = {"text": "token", "standoff": 4, "font": {"size": 12}}
    bottom = {"domain": [0, latency_px / plot_px], "rangemode": "tozero"}
    layout["xaxis2"] = {**axis, "anchor": "y2", "showgrid": False, "title": title}
    layout["yaxis2"] = {**axis, **bottom, "anchor": "x2", "ticksuffix": " ms"}
    layout["annotations"].append({**label, "yref": "y2 domain", "y": 1, "text": "latency per token"})
    return plots.figure([timeline, per_token], layout)


def _bars(phases: list[_Phase], latencies: list[float], summary: str) -> str:
    total = max((phase.start + phase.length for phase in phases), default=1.0)
    rows = []
    for name, start, length, colour, detail in phases:
        rows.append([name, markup.bar(length / total, colour, start=start / total, width="360px"), detail])
    if latencies:
        rows.append(["latency", _columns(latencies), f"per token, from 0 to {seconds(max(latencies) / 1000)}"])
    return markup.card(block(summary, QUIET), markup.table(rows, "margin-top:4px"))


def _columns(latencies: list[float]) -> str:
    """A small column chart. A long answer's tokens are grouped, and a group shows its slowest."""
    groups, tallest = _slowest(latencies, _MOST_COLUMNS), max(latencies) or 1
    columns = "".join(
        f"<span title='{group:.1f} ms' style='display:inline-block;width:{84 / len(groups):.2f}%;"
        f"margin-right:{15 / len(groups):.2f}%;height:{max(1, 40 * group / tallest):.0f}px;background-color:{BLUE}'>"
        "</span>"
        for group in groups
    )
    typed = markup.sparkline(group / tallest for group in _slowest(latencies, markup.BAR_CHARACTERS))
    return markup.track(columns, "360px") + markup.unstyled(typed, inline=True)


def _slowest(latencies: list[float], most: int) -> list[float]:
    size = -(-len(latencies) // most)
    return [max(latencies[start : start + size]) for start in range(0, len(latencies), size)]
