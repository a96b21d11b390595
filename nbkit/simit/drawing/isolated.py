"""Drawing in a child process, for libraries that cannot be trusted with a model's spec in the kernel.

RDKit is native code, which nothing could interrupt. Importing schemdraw chooses matplotlib's backend. Mathtext has one
parser for all threads. The child starts with the first such picture, and stays for the next ones.
"""

from __future__ import annotations

import importlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from PIL.Image import Image

from nbkit.core.errors import NbkitError
from nbkit.processes.child import Child, ChildError
from nbkit.processes.parent import Parent

TIME_LIMIT_S = 10.0
"""For one picture, once its libraries are imported."""


@dataclass(frozen=True)
class Isolated:
    """A skill's `draw` that calls `function` in the child. `modules` are imported there before the clock starts."""

    function: Callable[[dict[str, Any]], Image]
    modules: tuple[str, ...] = ()

    def __call__(self, spec: dict[str, Any]) -> Image:
        reply = _worker(os.getpid()).request(self, spec)
        if isinstance(reply, str):
            raise ValueError(reply)
        return reply


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: Child | None = None

    def request(self, draw: Isolated, spec: dict[str, Any]) -> Image | str:
        """The picture, or the spec's fault. After anything else the child is ended, and the next call starts one."""
        with self._lock:
            try:
                return self._exchange(self._running_child(), draw, spec)
            except BaseException as error:
                if self._child:
                    self._child.stop()
                self._child = None
                if isinstance(error, ChildError):
                    raise ValueError(f"drawing it crashed ({error.cause()}); write a simpler one") from None
                raise

    def _running_child(self) -> Child:
        if self._child:
            try:
                self._child.check_running(wait_s=0)
            except ChildError:  # it was killed while idle, which is no fault of this spec
                self._child.stop()
            else:
                return self._child
        self._child = Child(__name__, serve.__name__, env={"MPLBACKEND": "agg"})
        return self._child

    @staticmethod
    def _exchange(child: Child, draw: Isolated, spec: dict[str, Any]) -> Image | str:
        def check_time() -> None:
            if time.monotonic() > deadline:
                raise ValueError(f"drawing it took over {TIME_LIMIT_S:g} seconds; write a simpler one")

        child.send((draw, spec))
        child.receive()
        deadline = time.monotonic() + TIME_LIMIT_S
        reply: Image | str = child.receive(check_time)
        return reply


@cache
def _worker(pid: int) -> _Worker:
    """One a process: a fork cannot use its parent's."""
    return _Worker()


def serve(parent: Parent) -> None:
    """The child's loop."""
    _imported("matplotlib").rcdefaults()  # whatever the user's matplotlibrc says
    while True:
        draw, spec = parent.receive()
        for module in ("matplotlib.figure", *draw.modules):
            _imported(module)
        parent.send("started")
        try:
            parent.send(draw.function(spec))
        except ValueError as error:
            parent.send(str(error))
        except Exception as error:
            parent.send(f"it cannot be drawn, so write a simpler one: {type(error).__name__}: {error}".splitlines()[0])


def _imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise NbkitError(f"This skill needs {package}. Run: %pip install {package}") from None
        raise NbkitError(f"{package} is installed, but does not import: {error}. Install what it lacks.") from None
