"""One output that is replaced in place while work goes on. It opens no widget."""

from __future__ import annotations

import shutil
import sys
import textwrap
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nbkit.core import interrupts, progress
from nbkit.views.marimo_output import MarimoOutput, in_marimo
from nbkit.views.markup import View, visible
from nbkit.views.script_progress import ScriptProgress, is_terminal
from nbkit.views.streaming import progress_view

FRAME_S = 0.125
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"  # a row of wide characters is clipped, so that rows can be counted


def in_kernel() -> bool:
    """Whether views can be shown: in Jupyter's kernel, or marimo's."""
    return in_jupyter() or in_marimo()


def in_jupyter() -> bool:
    return hasattr(_shell(), "kernel")


def _shell() -> object:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


class TransientText:
    """Text at the bottom of a terminal. Each `show` replaces the last. Where stderr is no terminal, nothing shows."""

    def __init__(self) -> None:
        self._rows = 0

    def show(self, text: str) -> None:
        """Only as much of its end as fits is shown."""
        if not ((text or self._rows) and is_terminal(sys.stderr)):
            return
        width, height = shutil.get_terminal_size()
        rows = [row for line in visible(text).split("\n") for row in textwrap.wrap(line, max(width - 1, 1)) or [""]]
        rows = rows[-max(height - 2, 1) :]
        up = f"\x1b[{self._rows - 1}A" if self._rows > 1 else ""
        frame = f"\r{up}\x1b[J{_NO_WRAP}" + "\n".join(rows) + _WRAP
        self._rows = len(rows) if text else 0  # first, since an interrupt is likeliest to be noticed as the write ends
        sys.stderr.write(frame)
        sys.stderr.flush()


class LiveOutput:
    """In terminal IPython, updates are transient text, and only the last view is displayed.

    A script shows no views, only progress.
    """

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown: View | None = None
        self._shown_at = 0.0
        self._lock = threading.Lock()  # downloads report from threads of their own
        self._in_jupyter = in_jupyter()
        self._marimo = MarimoOutput() if in_marimo() else None
        self._script = None if self._marimo or _shell() else ScriptProgress()
        self._terminal = TransientText()
        self._finished = False

    @property
    def due(self) -> bool:
        """Whether `update` would show a view now, and so whether one is worth drawing."""
        return time.monotonic() - self._shown_at >= FRAME_S

    def update(self, view: View, state: progress.Progress | None = None) -> None:
        """Show `view`, or in a script `state`, unless the last update was less than a frame ago."""
        with self._lock:
            if self._finished:
                return
            # These two draw at their own pace, so they are always given the latest.
            if self._marimo:
                self._marimo.show(view.html)
            elif self._script and state:
                self._script.show(state)
            if not self.due or view == self._shown:
                return
            if self._in_jupyter:
                self._show(view)
            elif not (self._script or self._marimo):
                self._terminal.show(view.text)
            self._shown, self._shown_at = view, time.monotonic()

    def finish(self, view: View | None) -> None:
        """Leave `view` as the output, or leave nothing. The first call wins."""
        with self._lock:
            if self._finished:
                return
            self._terminal.show("")
            if self._script:
                self._script.close()
            elif self._marimo:
                self._marimo.close(view.html if view else None)
            elif view is not None or self._handle is not None:
                self._show(view)
            self._finished = True

    @contextmanager
    def showing_progress(self, hints: Sequence[str] = ()) -> Iterator[None]:
        def show(state: progress.Progress) -> None:
            if state.done is None or state.once:
                self._shown_at = 0.0  # a new stage, which may not report again
            self.update(progress_view(state, hints), state)

        with progress.listening(show):
            yield

    def _show(self, view: View | None) -> None:
        from IPython.display import display

        bundle = (view or View("", ""))._repr_mimebundle_()
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


@contextmanager
def passing_progress() -> Iterator[None]:
    """Show progress while the block runs and remove it afterwards, unless a magic is showing it already."""
    if progress.listener() is not None:
        yield
        return
    output = LiveOutput()
    try:
        with interrupts.watched(), output.showing_progress():
            yield
    finally:
        output.finish(None)
