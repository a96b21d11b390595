"""llama.cpp's eval callback, which is on a context only while that context needs it."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeAlias

import llama_cpp as lib

from nbkit.core.errors import InputError
from nbkit.engines.llamacpp.inside.tensors import Name, Tensor, has_known_layout

Handler: TypeAlias = Callable[[Tensor], None]
_PLAIN_CALLS = 4  # before the callback comes off; so it stays while a variant and its parent take turns
_SEARCHED_WORDS = 64  # far fewer than a context has


class Watch:
    """What to do during one call of llama.cpp."""

    def __init__(self) -> None:
        self.before: list[Handler] = []
        """For every node, before it is computed."""
        self.after: dict[bytes, list[Handler]] = defaultdict(list)
        """For the node of that name, once it is computed. Each must be met."""


class Hook:
    """One callback for all the contexts of a model, whose settings are `params`."""

    def __init__(self, params: Any) -> None:
        if not has_known_layout():
            _refuse_version()
        self._marker, self._usual = params.cb_eval_user_data, params.cb_eval
        self._before: list[Handler] = []
        self._after: dict[bytes, list[Handler]] = {}
        self._met: set[bytes] = set()
        self._error: BaseException | None = None
        self._plain_calls: dict[int, int] = {}
        self.callback = self._callback()

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        """Around a call on a context that has the callback. What a handler raises is raised here."""
        self._before += watch.before
        if self._usual:
            self._before.append(lambda tensor: self._usual(ctypes.addressof(tensor), True, None))
        self._after.update(watch.after)
        self._met.clear()
        try:
            yield
        finally:
            self._before.clear()
            self._after.clear()
            error, self._error = self._error, None
        if error:
            raise error
        if missed := watch.after.keys() - self._met:
            raise InputError(f"llama.cpp did not compute {min(missed).decode()} for this input. Use transformers.")

    def attach(self, context: Any) -> None:
        """Give the callback to a context that was made without it."""
        if context not in self._plain_calls:
            self._replace(context, self._usual, self.callback)
        self._plain_calls[context] = 0

    def release(self, context: Any) -> bool:
        """Note a call that needs no callback, and return whether the context still has it."""
        if context not in self._plain_calls:
            return False
        self._plain_calls[context] += 1
        if self._plain_calls[context] > _PLAIN_CALLS:
            self._replace(context, self.callback, self._usual)
            del self._plain_calls[context]
        return context in self._plain_calls

    def _replace(self, context: Any, old: Any, new: Any) -> None:
        """llama.cpp has no setter for it. In the context's settings, it is just before its user data."""
        words = (ctypes.c_void_p * _SEARCHED_WORDS).from_address(context)
        found = [at for at in range(_SEARCHED_WORDS - 1) if words[at : at + 2] == [_address(old), self._marker]]
        if len(found) != 1:
            _refuse_version()
        words[found[0]] = _address(new)
        lib.llama_set_adapter_cvec(context, None, 0, 0, 0, 0)  # drops the last graph, which has the old callback

    def _callback(self) -> Any:
        """It is asked about each of some thousand nodes a token, so it does little for most."""
        before, after, name_at, offset = self._before, self._after, Name.from_address, Tensor.name.offset

        def callback(address: int, asking: bool) -> bool:
            try:
                if asking:
                    if before:
                        for visit in before:
                            visit(Tensor.from_address(address))
                    return name_at(address + offset).value in after
                tensor = Tensor.from_address(address)
                self._met.add(tensor.name)
                for handle in after.get(tensor.name, ()):
                    handle(tensor)
            except BaseException as error:  # ctypes would print it and go on
                self._error = self._error or error
            return not asking

        # Every C calling convention lets a callee ignore its last argument.
        short = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool)(callback)
        return ctypes.cast(short, lib.ggml_backend_sched_eval_callback)


def _address(callback: Any) -> int | None:
    return ctypes.cast(callback, ctypes.c_void_p).value


def _refuse_version() -> NoReturn:
    raise InputError(
        f"nbkit cannot look inside a model with llama-cpp-python {lib.__version__}, whose structures it does not know. "
        "Upgrade nbkit, or install llama-cpp-python 0.3.38."
    )
