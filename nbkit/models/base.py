"""What every kind of loaded model shares: an identity, and a life that ends."""

from __future__ import annotations

import itertools
import os
import weakref
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from nbkit.core import interrupts
from nbkit.core.errors import NbkitError
from nbkit.core.identity import ModelInfo
from nbkit.models.origin import Origin


class Loaded(Protocol):
    info: ModelInfo

    def close(self) -> None: ...


Held = TypeVar("Held", bound=Loaded)
Kind = TypeVar("Kind", bound="Model[Any]")
_open: weakref.WeakValueDictionary[int, Model[Any]] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Model(Generic[Held]):
    """A model from `nbkit.load`. It is freed by `close`, or once nothing refers to it."""

    def __init__(self, runner: Held) -> None:
        self.info: ModelInfo = runner.info
        self._runner: Held | None = runner
        self._process = os.getpid()
        self._loaded_as: tuple[Any, Any] | None = None
        """The source and `ModelConfig` that `load` was given, unless the source was an object in memory."""
        self._origin: Origin | None = None
        self._when_dropped = weakref.finalize(self, interrupts.finalize, partial(_close_in, os.getpid(), runner))
        _open[next(_numbers)] = self

    @property
    def closed(self) -> bool:
        return self._runner is None

    def close(self) -> None:
        """Cancel what is running and free the model. Results stay usable."""
        runner, self._runner = self._runner, None
        if runner is not None and self._when_dropped.detach():
            _close_in(self._process, runner)

    def __enter__(self: Kind) -> Kind:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise NbkitError("A loaded model cannot be pickled or copied. Load it again where it is needed.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.info.source!r} on {self.info.engine}{', closed' if self.closed else ''}>"

    def _open_runner(self) -> Held:
        if (runner := self._runner) is None:
            raise NbkitError(f"{self.info.name} has been closed. Load it again.")
        if os.getpid() != self._process:
            raise NbkitError("A model does not survive a fork. Load it in the process that uses it.")
        return runner


def open_models() -> list[Model[Any]]:
    """Every model that is loaded, oldest first."""
    return [model for model in list(_open.values()) if not model.closed]


def _close_in(process: int, runner: Loaded) -> None:
    if os.getpid() == process:  # a forked child has neither the threads nor the right
        runner.close()
