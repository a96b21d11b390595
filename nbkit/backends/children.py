"""Work in a child process, where it can be interrupted and where a crash cannot take the kernel."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import psutil

from nbkit.decoding.worker import POLL_S

_BLAMING = ("error", "assert", "abort", "fail", "no module named")
_SIGNALS = {
    "SIGILL": "it was built with instructions that do not run on this processor",
    "SIGKILL": "it was killed, as happens when memory runs out",
    "SIGBUS": "a file that it had mapped was cut short, or a disk is full",
    "SIGSEGV": "native code crashed",
    "SIGTERM": "it was told to end",
}
_WINDOWS_CODES = {0xC000001D: "SIGILL", 0xC0000005: "SIGSEGV"}


@dataclass(frozen=True)
class Outcome:
    code: int
    lines: list[str]
    """The end of what the child printed."""

    @property
    def signal(self) -> str | None:
        """The name of the signal that ended it."""
        return next((each.name for each in signal.Signals if each == -self.code), _WINDOWS_CODES.get(self.code))

    def complaint(self, ignoring: str | None = None) -> str:
        """What went wrong: the signal that ended it without a word, or else the line most likely to say."""
        if self.signal in _SIGNALS:
            return f"{self.signal}: {_SIGNALS[self.signal]}"
        lines = [line for line in self.lines if not (ignoring and ignoring in line)]
        named = [line for line in lines if "Error: " in line]
        blaming = [line for line in lines if any(word in line.lower() for word in _BLAMING)]
        return (named or blaming or lines or [self.signal or f"exit code {self.code}"])[-1][:400].rstrip(".")


class Child:
    """A process whose log is read as it comes. It has a session of its own, so a kernel interrupt passes it by.

    With `talks`, its log is only its standard error, and its standard output is the caller's to read.
    """

    def __init__(
        self, command: Sequence[str | os.PathLike[str]], env: Mapping[str, str] | None = None, *, talks: bool = False
    ) -> None:
        self._tail: deque[str] = deque(maxlen=400)
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if talks else subprocess.STDOUT,
            env={**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        log = self.process.stderr if talks else self.process.stdout
        self._reader = threading.Thread(target=self._read, args=(log,), name="nbkit-child", daemon=True)
        self._reader.start()

    def last_line(self) -> str:
        return self._tail[-1] if self._tail else ""

    def wait(self, timeout: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        return self.process.returncode is not None

    def outcome(self) -> Outcome:
        code = self.process.wait()
        self._reader.join(2)
        return Outcome(code, list(self._tail))

    def close_input(self) -> None:
        with suppress(OSError):
            if self.process.stdin:
                self.process.stdin.close()

    def stop(self, grace_s: float = 0) -> None:
        """Close its input, which asks it to end; after the grace, kill it and its own children."""
        self.close_input()
        if not self.wait(grace_s):
            with suppress(psutil.Error):
                for descendant in psutil.Process(self.process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        descendant.kill()
            self.process.kill()
            self.process.wait()

    def _read(self, log: IO[str]) -> None:
        with log:
            for line in filter(None, map(str.strip, log)):
                self._tail.append(line)


def run(
    command: Sequence[str | os.PathLike[str]],
    on_line: Callable[[str], None] | None = None,
    env: Mapping[str, str] | None = None,
) -> Outcome:
    """Run a command to its end, or kill it if the wait is interrupted. `on_line` gets its latest line now and then."""
    child = Child(command, env)
    try:
        child.close_input()
        while not child.wait(POLL_S):
            if on_line:
                on_line(child.last_line())
        return child.outcome()
    finally:
        child.stop()
