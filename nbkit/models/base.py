"""What every kind of loaded model shares: its identity, and closing it."""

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
OwnClient = TypeVar("OwnClient", bound="Client[Any]")
Kind = TypeVar("Kind", bound="Model[Any]")
_open: weakref.WeakValueDictionary[int, Model[Any]] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Client(Generic[Held]):
    """What the rest of nbkit uses of a loaded model. Its runner is closed once nothing refers to it."""

    def __init__(self, runner: Held) -> None:
        self.info: ModelInfo = runner.info
        self.loaded_as: tuple[Any, Any] | None = None
        """The source and `ModelConfig` with which `load` gives it again. `None` for a variant, or a model in memory."""
        self.origin: Origin | None = None
        self.max_pixels: int | None = None
        self.parent: Client[Held] | None = None
        """For a variant, the model whose weights it runs on, and which it keeps from being dropped."""
        self._runner: Held | None = runner
        self._process = os.getpid()
        self._when_dropped = weakref.finalize(self, interrupts.finalize, partial(_close_in, os.getpid(), runner))

    @property
    def root(self) -> Client[Held]:
        """The plain model: a variant's parent, or else this one."""
        return self.parent or self

    @property
    def closed(self) -> bool:
        parent = self.parent
        return self._runner is None or (parent is not None and parent.closed)

    def runner(self) -> Held:
        """The runner, unless the model has been closed or belongs to another process."""
        if (runner := self._runner) is None or self.closed:
            name = self.info.name
            if runner is None and self.info.changes:
                raise NbkitError(f"This variant of {name} has been closed. Make it again from its parent.")
            raise NbkitError(f"{name} has been closed. Load it again{', and remake the variant' * bool(runner)}.")
        if os.getpid() != self._process:
            raise NbkitError("A model does not survive a fork. Load it in the process that uses it.")
        return runner

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None and self._when_dropped.detach():
            _close_in(self._process, runner)
        self.parent = None


class Model(Generic[OwnClient]):
    """A model from `nbkit.load`. It is freed by `close`, or once nothing refers to it."""

    def __init__(self, client: OwnClient) -> None:
        self.info: ModelInfo = client.info
        self._client = client
        _open[next(_numbers)] = self

    @property
    def closed(self) -> bool:
        """Whether the model has been closed. A closed model keeps its `info`, and refuses new work.

        Examples:
            >>> llm.closed
            False
        """
        return self._client.closed

    def close(self) -> None:
        """Cancel what is running, and free the model's memory. Results stay usable, and closing twice does no harm.

        The end of a `with` block closes a model too, and so does dropping the last reference to it.
        Closing a model closes its variants. Closing a variant cancels only its own requests.

        Examples:
            >>> answer = llm.generate("Hi", max_tokens=2)
            >>> llm.close()
            >>> llm.closed, len(answer.tokens)
            (True, 2)
        """
        self._client.close()

    def __enter__(self: Kind) -> Kind:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise NbkitError("A loaded model cannot be pickled or copied. Load it again where it is needed.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.info.source!r} on {self.info.engine}{', closed' if self.closed else ''}>"


def client_of(model: Model[OwnClient]) -> OwnClient:
    """A model's methods are its public interface. All else goes through this."""
    return model._client  # noqa: SLF001


def open_models() -> list[Model[Any]]:
    """Every model that is loaded, and every variant of one, oldest first."""
    return [model for model in list(_open.values()) if not model.closed]


def _close_in(process: int, runner: Loaded) -> None:
    if os.getpid() == process:  # a forked child has neither the threads nor the right
        runner.close()
