"""The child's end of the protocol in `child.py`, and the script that every child process starts as.

It imports only the standard library, so that a child pays for nothing that its function does not use.
"""

from __future__ import annotations

import base64
import importlib
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

MARK = "nbkit:"
"""Begins a message. Python's start-up hooks may have printed other things before it."""
_POLL_S = 0.2


def encode(message: object) -> str:
    return MARK + base64.b64encode(pickle.dumps(message)).decode()


def decode(line: str) -> bytes:
    return base64.b64decode(line.partition(MARK)[2])


def kill_descendants(pid: int | None = None) -> None:
    import psutil

    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()


class Parent:
    """The first argument of a function that runs in a child.

    Attributes:
        cleanup: What is called, in order, when the parent dies or closes the connection.
    """

    def __init__(self) -> None:
        self.cleanup: list[Callable[[], object]] = [kill_descendants]
        # Messages get descriptors of their own. What libraries and programs print goes to the log.
        self._input, self._output = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._closed = threading.Event()
        self._returned = False

    def send(self, message: object) -> None:
        """Send anything but `None`, which says that the function has returned."""
        with self._sending, suppress(BrokenPipeError):
            print(encode(message), file=self._output, flush=True)

    def receive(self) -> Any:
        return pickle.loads(decode(self._lines.get()))

    def serve(self) -> None:
        """Call the function that the parent names, and stay until the parent has gone."""
        watcher = threading.Thread(target=self._exit_with_parent, args=(os.getppid(),), daemon=True)
        watcher.start()
        threading.Thread(target=self._read, daemon=True).start()
        path, here = self.receive(), Path(__file__).resolve().parent
        sys.path[:] = dict.fromkeys([*path, *(entry for entry in sys.path if Path(entry) != here)])
        self._call(*self.receive())
        self._returned = True
        self.send(None)
        watcher.join()  # while this process lives, its descendants can be found and ended

    def _call(self, module: str | Path, function: str, arguments: tuple[Any, ...]) -> None:
        if isinstance(module, Path):
            names: dict[str, Any] = {"__name__": module.stem}
            exec(compile(module.read_bytes(), module, "exec"), names)  # an import would run nbkit/__init__.py first
            names[function](self, *arguments)
            return
        from nbkit.core.errors import NbkitError

        try:
            getattr(importlib.import_module(module), function)(self, *arguments)
        except NbkitError as error:
            self.send(error)

    def _read(self) -> None:
        for line in self._input:
            self._lines.put(line)
        self._closed.set()

    def _exit_with_parent(self, pid: int) -> None:
        # A process that the kernel forked may keep the pipe open, so the parent's id is watched too.
        while not self._closed.wait(_POLL_S) and os.getppid() == pid:
            pass
        for action in self.cleanup:
            action()
        if not self._returned:
            os._exit(1)


if __name__ == "__main__":
    Parent().serve()
