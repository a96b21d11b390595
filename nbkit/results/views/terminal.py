"""Passing text at the foot of a terminal."""

from __future__ import annotations

import shutil
import sys
import textwrap

from nbkit.results.views.markup import visible

_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"  # a row of wide characters is clipped, so that rows can be counted


class PassingText:
    """Each `show` replaces the last. Where stderr is not a terminal, nothing is written."""

    def __init__(self) -> None:
        self._rows = 0

    def show(self, text: str) -> None:
        """Only as much of its end as fits is shown."""
        if not (sys.stderr and sys.stderr.isatty() and (text or self._rows)):
            return
        width, height = shutil.get_terminal_size()
        rows = [row for line in visible(text).split("\n") for row in textwrap.wrap(line, max(width - 1, 1)) or [""]]
        rows = rows[-max(height - 2, 1) :]
        up = f"\x1b[{self._rows - 1}A" if self._rows > 1 else ""
        frame = f"\r{up}\x1b[J{_NO_WRAP}" + "\n".join(rows) + _WRAP
        self._rows = len(rows) if text else 0  # first, since an interrupt is likeliest to be noticed as the write ends
        sys.stderr.write(frame)
        sys.stderr.flush()
