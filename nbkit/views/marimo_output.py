"""Views in marimo, which is used only if it is running already."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from nbkit.views.ticker import Ticker

_QUIET_S = 0.25  # work shorter than this shows nothing


def in_marimo() -> bool:
    """Whether this thread runs a cell. In a notebook that is run as a script, it does not."""
    running = getattr(sys.modules.get("marimo"), "running_in_notebook", None)
    return bool(running and running())


def as_marimo(html: str, figure: dict[str, Any] | None = None) -> Any:
    if figure is None:
        return sys.modules["marimo"].Html(html)
    from plotly.graph_objects import Figure

    return Figure(data=figure["data"], layout=figure["layout"])


class MarimoOutput:
    """One item of a cell's output, which leaves the others as they are.

    It is drawn from a thread of marimo's, since a download reports from threads that cannot reach the page.
    """

    def __init__(self) -> None:
        self._marimo = sys.modules["marimo"]
        self._wanted = ""
        self._item: Any = None
        self._ticker: Ticker | None = None

    def show(self, html: str) -> None:
        self._wanted = html
        if self._ticker is None and in_marimo():
            self._ticker = Ticker(self._draw, _QUIET_S, self._marimo.Thread)

    def close(self, html: str | None) -> None:
        """Leave `html` in the output, or nothing."""
        if self._ticker:
            self._ticker.stop()
        if self._item is not None:
            _outputs().remove(self._item)
        if html is not None:
            self._marimo.output.append(as_marimo(html))

    def _draw(self) -> None:
        if self._item is None:
            self._item = as_marimo(self._wanted)
            self._marimo.output.append(self._item)
        elif self._item.text != self._wanted:
            self._item._text = self._wanted  # noqa: SLF001
            _outputs().flush()


def _outputs() -> Any:
    """The public module can replace only a whole output. This one is what marimo's own progress bar uses."""
    return importlib.import_module("marimo._runtime.output._output")
