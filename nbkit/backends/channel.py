"""A function of nbkit's run in a child process, which sends back pickles, one a line. Both ends are here."""

from __future__ import annotations

import base64
import importlib
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from nbkit.backends.children import Child
from nbkit.decoding.worker import POLL_S

_MARK = "nbkit:"


class Channel:
    """Calls `module.serve(request, send, on_orphaned)` in a child, which is killed when the block is left.

    If this process dies first, the child kills its own children, calls what is in `on_orphaned`, and ends.
    """

    def __init__(self, module: str, request: object, env: Mapping[str, str] | None = None) -> None:
        path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        command = [sys.executable, "-c", f"from {__name__} import _serve; _serve({module!r})"]
        self._request = request
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.child = Child(command, {"PYTHONPATH": path, **(env or {})}, talks=True)
        threading.Thread(target=self._pump, args=(self.child.process.stdout,), name="nbkit-pump", daemon=True).start()

    def messages(self, tick: Callable[[], None] = lambda: None) -> Iterator[Any]:
        """What the child sends, until `serve` returns or the child dies. `tick` is called while there is nothing."""
        with suppress(OSError):  # if it has died, its log says why
            print(_packed(self._request), file=self.child.process.stdin, flush=True)
        while True:
            try:
                line = self._lines.get(timeout=POLL_S)
            except queue.Empty:
                tick()
                continue
            if not line:
                return
            # Start-up hooks may have printed before the channel was set apart.
            if (start := line.find(_MARK)) >= 0 and line.endswith("\n"):
                yield _unpacked(line[start:])

    def cause(self) -> str:
        """Why the child ended."""
        return self.child.outcome().complaint()

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *_: object) -> None:
        self.child.stop()

    def _pump(self, stream: IO[str]) -> None:
        with stream:
            for line in stream:
                self._lines.put(line)
        self._lines.put("")


def _serve(module: str) -> None:
    channel, lock = os.fdopen(os.dup(1), "w"), threading.Lock()
    os.dup2(2, 1)  # what a library prints goes to the log
    on_orphaned: list[Callable[[], None]] = []

    def send(message: object) -> None:
        with lock, suppress(BrokenPipeError):
            print(_packed(message), file=channel, flush=True)

    def exit_with_parent() -> None:
        os.read(0, 1)
        for descendant in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
        for clean_up in on_orphaned:
            clean_up()
        os._exit(1)

    request = _unpacked(sys.stdin.readline())
    watcher = threading.Thread(target=exit_with_parent, daemon=True)
    watcher.start()
    importlib.import_module(module).serve(request, send, on_orphaned)
    with suppress(OSError):
        channel.close()
    watcher.join()  # so that the parent finds this process's own children, and ends them too


def _packed(message: object) -> str:
    return _MARK + base64.b64encode(pickle.dumps(message)).decode()


def _unpacked(line: str) -> Any:
    return pickle.loads(base64.b64decode(line.removeprefix(_MARK)))
