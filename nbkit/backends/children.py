"""Work in a child process, where it can be interrupted and where a crash cannot take the kernel."""

from __future__ import annotations

import os
import queue
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from nbkit.decoding.worker import POLL_S


@dataclass(frozen=True)
class Outcome:
    code: int
    lines: list[str]
    """The end of what the child printed."""

    def complaint(self) -> str:
        """The line most likely to say what went wrong."""
        blaming = [line for line in self.lines if any(word in line.lower() for word in ("error", "assert", "fail"))]
        return (blaming or self.lines or [f"exit code {self.code}"])[-1][:400].rstrip(".")


def run(
    command: Sequence[str | os.PathLike[str]],
    on_line: Callable[[str], None] | None = None,
    env: Mapping[str, str] | None = None,
) -> Outcome:
    """Run a command to its end. If the wait is interrupted, the child and its own children are killed."""
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    tail: deque[str] = deque(maxlen=60)
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})},
        encoding="utf-8",
        errors="replace",
    )

    def read() -> None:
        assert child.stdout is not None
        with child.stdout:
            for line in child.stdout:
                lines.put(line.strip())
        lines.put(None)

    try:
        threading.Thread(target=read, daemon=True).start()
        while True:
            with suppress(queue.Empty):
                if (line := lines.get(timeout=POLL_S)) is None:
                    return Outcome(child.wait(), list(tail))
                if line:
                    tail.append(line)
                    if on_line:
                        on_line(line)
    finally:
        kill(child)


def kill(child: subprocess.Popen[str]) -> None:
    if child.poll() is None:
        with suppress(psutil.Error):
            for descendant in psutil.Process(child.pid).children(recursive=True):
                with suppress(psutil.Error):
                    descendant.kill()
        child.kill()
        child.wait()
