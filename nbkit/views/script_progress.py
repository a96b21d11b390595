"""Progress in a script: a tqdm bar where stderr is a terminal, and a rare line where it is a log."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from nbkit.core.machine import size_text
from nbkit.core.progress import Progress
from nbkit.views.markup import visible
from nbkit.views.ticker import Ticker

_QUIET_S = 1.0  # work shorter than this shows nothing
_QUIET_LOG_S = 2.0
_LOG_EVERY_S = 30.0
_AMOUNTS: dict[str, Callable[[float, float], str]] = {
    "bytes": lambda done, total: f"{size_text(done)}/{size_text(total)}",
    "tokens": "{:,.0f}/{:,.0f} tokens".format,
    "percent": lambda *_: "",
}
_logged_at: dict[str, float] = {}
"""When each stage was last logged. It outlasts a call, so that a loop of calls logs no more than one long call."""


def is_terminal(file: Any) -> bool:
    """stderr may be `None`, closed, or a logger that can only write."""
    try:
        return bool(file.isatty())
    except (AttributeError, OSError, ValueError):
        return False


class _Stage(NamedTuple):
    name: str
    since: float
    initial: float
    latest: Progress


class ScriptProgress:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._file = sys.stderr
        self._stage: _Stage | None = None
        self._ticker: Ticker | None = None
        self._bar: Any = None

    def show(self, state: Progress) -> None:
        if self._file is None or os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false"):
            return
        name, stage = re.sub(r"[\d,.]+", "", re.split(r", |: | \(", state.label)[0]), self._stage
        if stage and (stage.name, stage.latest.total) == (name, state.total) and (state.done or 0) >= stage.initial:
            self._stage = stage._replace(latest=state)
        else:
            self._stage = _Stage(name, time.monotonic(), state.done or 0, state)
        if self._ticker is None:
            self._ticker = Ticker(self._tick, self._began + _QUIET_S - time.monotonic())

    def close(self) -> None:
        if self._ticker:
            self._ticker.stop()
        if self._bar is not None:
            with suppress(OSError, ValueError):
                self._bar.close()

    def _tick(self) -> None:
        with suppress(OSError, ValueError):  # a closed stderr must not end the work
            if not is_terminal(self._file):
                self._log()
            elif self._bar is None:
                self._bar = self._new_bar()
            else:
                self._bar.refresh()

    def _log(self) -> None:
        from tqdm import tqdm

        assert self._stage is not None
        now, name = time.monotonic(), self._stage.name
        if now - self._began >= _QUIET_LOG_S and now - _logged_at.get(name, -_LOG_EVERY_S) >= _LOG_EVERY_S:
            _logged_at[name] = now
            print(tqdm.format_meter(**self._meter(bar=False)), file=self._file, flush=True)

    def _new_bar(self) -> Any:
        from tqdm import tqdm

        meter = self._meter

        class Bar(tqdm):  # type: ignore[misc]
            monitor_interval = 0

            @property
            def format_dict(self) -> dict[str, Any]:
                return {**super().format_dict, **meter(bar=True)}

        sized = os.get_terminal_size(self._file.fileno()).columns  # a terminal that nobody looks at may have no size
        size = {"dynamic_ncols": True} if sized else {"ncols": 80, "nrows": 24}
        return Bar(file=self._file, leave=False, disable=False, delay=0, **size)

    def _meter(self, *, bar: bool) -> dict[str, Any]:
        """The arguments of tqdm's `format_meter`."""
        assert self._stage is not None
        _, since, initial, state = self._stage
        label, times = " ".join(visible(state.label).split()), "[{elapsed}]"
        counts: dict[str, float | None]
        if state.done is None or not state.total:
            form, counts = "{desc} " + times, {"n": 0, "total": None}
        else:
            counts = {"n": min(state.done, state.total), "total": state.total, "initial": initial}
            parts = [
                "{desc}: {percentage:3.0f}%|{bar}|" if bar else "{desc}: {percentage:.0f}%",
                _AMOUNTS[state.unit](state.done, state.total),
                times if " left" in label else "[{elapsed}<{remaining}]",
            ]
            form = " ".join(filter(None, parts))
        return {**counts, "elapsed": time.monotonic() - since, "prefix": label, "bar_format": form}
