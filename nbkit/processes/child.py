"""Run a function in a child process, where it can be interrupted and where a crash cannot take the kernel.

Messages are pickles, one a line, over the child's standard input and output. `parent.py` is the other end.
"""

from __future__ import annotations

import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from nbkit.core import progress
from nbkit.core.errors import NbkitError
from nbkit.core.interrupts import POLL_S
from nbkit.processes import parent

PROGRAMS = Path(__file__).with_name("programs.py")
"""The script whose functions run other people's programs."""

_EXIT_S = 30.0
_ERROR_WORDS = ("error", "assert", "abort", "fail", "no module named")
_SIGNALS = {
    "SIGILL": "it was built with instructions that do not run on this processor",
    "SIGKILL": "it was killed, as happens when memory runs out",
    "SIGBUS": "a file that it had mapped was cut short, or a disk is full",
    "SIGSEGV": "native code crashed",
    "SIGTERM": "it was told to end",
}
_WINDOWS_CODES = {0xC000001D: "SIGILL", 0xC0000005: "SIGSEGV"}


class ChildError(Exception):
    """A child ended before its function returned. Callers restate it for the user, with a cure.

    Attributes:
        signal: The name of the signal that ended it, if one did.
        log: The last lines that it printed.
    """

    def __init__(self, code: int, log: list[str]) -> None:
        self.signal = next((each.name for each in signal.Signals if each == -code), _WINDOWS_CODES.get(code))
        self.log = log
        super().__init__(self.signal or f"exit code {code}")

    def cause(self, ignoring: str | None = None) -> str:
        """The signal that ended it, or else the line of its log that most likely says what went wrong."""
        if self.signal in _SIGNALS:
            return f"{self.signal}: {_SIGNALS[self.signal]}"
        lines = [line for line in self.log if not (ignoring and ignoring in line)]
        exceptions = [line for line in lines if "Error: " in line]
        errors = [line for line in lines if any(word in line.lower() for word in _ERROR_WORDS)]
        return (exceptions or errors or lines or [str(self)])[-1][:400].rstrip(".")


class Child(AbstractContextManager["Child"]):
    """Calls `function(parent, *arguments)` in a new process, which ends with the `with` block or with the kernel.

    The child has a session of its own, so an interrupt reaches only the kernel, which then stops it.

    Args:
        module: Where the function is. A `Path` is a script that imports nothing of nbkit: it starts quickly, and may
            send only plain data, so it suits native code that reads a model's file. A module's name is imported with
            all of nbkit: it may send any object, and an `NbkitError` that it raises is raised here.
        function: The function's name.
        *arguments: Its arguments, after the `Parent`.
        env: Variables to add to the child's environment.
    """

    def __init__(
        self, module: str | Path, function: str, *arguments: object, env: Mapping[str, str] | None = None
    ) -> None:
        self._unpickler = _DataUnpickler if isinstance(module, Path) else pickle.Unpickler
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._log: deque[str] = deque(maxlen=400)
        self._process = subprocess.Popen(
            [sys.executable, parent.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1", **(env or {})},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._log_reader = threading.Thread(target=self._read_log, args=[self._process.stderr], daemon=True)
        try:
            self._log_reader.start()
            threading.Thread(target=self._read_messages, args=[self._process.stdout], daemon=True).start()
            self.send(search_path())
            self.send((module, function, arguments))
        except BaseException:
            self.stop()
            raise

    def send(self, message: object) -> None:
        line = parent.encode(message)
        with suppress(OSError, ValueError):  # if the child has died, `receive` says why
            print(line, file=self._process.stdin, flush=True)

    def receive(self, tick: Callable[[], None] = lambda: None) -> Any:
        """The next message, or `None` when the function returns. A `Progress` is reported, not returned.

        Args:
            tick: Called about ten times a second while there is no message.

        Raises:
            ChildError: If the process ends first.
        """
        while True:
            try:
                line = self._lines.get(timeout=POLL_S)
            except queue.Empty:
                if self._process.poll() is not None and sys.platform != "win32":
                    with suppress(OSError):  # workers that it forked would keep its output open
                        os.killpg(self._process.pid, signal.SIGKILL)
                tick()
                continue
            if not line:
                self._lines.put("")
                self.check_running(wait_s=None)  # its output has closed, so this raises
            message = self._unpickler(io.BytesIO(parent.decode(line))).load()
            if isinstance(message, NbkitError):
                raise message
            if not isinstance(message, progress.Progress):
                return message
            progress.report(message)

    def messages(self, tick: Callable[[], None] = lambda: None) -> Iterator[Any]:
        """What `receive` gives, until the function returns."""
        return iter(lambda: self.receive(tick), None)

    def last_line(self) -> str:
        """The latest line of the log, which is all that the child prints."""
        return self._log[-1] if self._log else ""

    def check_running(self, wait_s: float | None) -> None:
        """Raise `ChildError` if the process ends within this time."""
        with suppress(subprocess.TimeoutExpired):
            code = self._process.wait(wait_s)
            self._log_reader.join(2)
            raise ChildError(code, list(self._log))

    def stop(self, grace_s: float = 0) -> None:
        """Ask the child to end. After `grace_s`, kill it and its descendants."""
        with suppress(OSError):
            if self._process.stdin:
                self._process.stdin.close()
        try:
            self._process.wait(grace_s)
        except subprocess.TimeoutExpired:
            parent.kill_descendants(self._process.pid)
            self._process.kill()
            self._process.wait()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _read_log(self, stream: IO[str]) -> None:
        with stream:
            self._log.extend(filter(None, map(str.strip, stream)))

    def _read_messages(self, stream: IO[str]) -> None:
        with stream:
            for line in stream:
                if parent.MARK in line and line.endswith("\n"):  # a crash may cut the last one short
                    self._lines.put(line)
        self._lines.put("")


def run(
    script: Path,
    function: str,
    *arguments: object,
    on_line: Callable[[str], None] = lambda _: None,
    env: Mapping[str, str] | None = None,
) -> None:
    """Call a function that sends no messages, and let its process end normally. `on_line` follows its log."""
    with Child(script, function, *arguments, env=env) as child:
        child.receive(lambda: on_line(child.last_line()))
        child.stop(_EXIT_S)


def search_path() -> list[str]:
    """`sys.path` for a child. The working folder comes last, so that a user's `random.py` shadows nothing."""
    try:
        here = Path.cwd()
    except FileNotFoundError:  # it has been deleted
        return list(map(str, sys.path))
    last = None if here == Path(__file__).parents[2] else here  # in a checkout, the child must import this nbkit
    return [str(entry) for entry in sorted((here / entry for entry in sys.path), key=lambda entry: entry == last)]


class _DataUnpickler(pickle.Unpickler):
    """Without classes and functions, a pickle holds only built-in data and runs no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ChildError(1, [f"it sent {module}.{name}, which is not plain data"])
