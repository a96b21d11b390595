"""llama.cpp's eval callback, which sees each node of a graph before it is computed, and chosen ones after."""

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


class Watch:
    """What to do during one call of llama.cpp."""

    def __init__(self) -> None:
        self.before: list[Handler] = []
        """For every node, before it is computed."""
        self.after: dict[bytes, list[Handler]] = defaultdict(list)
        """For the node of that name, once it is computed. Each must be met."""


class Hook:
    """One callback for all the contexts of a model, whose settings are `params`. It calls their `usual` one too."""

    def __init__(self, params: Any) -> None:
        if not has_known_layout():
            refuse_version()
        self.marker, self.usual = params.cb_eval_user_data, params.cb_eval
        self._before: list[Handler] = []
        self._after: dict[bytes, list[Handler]] = {}
        self._met: set[bytes] = set()
        self._error: BaseException | None = None
        self.callback = self._callback()

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        """Around a call on a context that has the callback. What a handler raises is raised here."""
        self._before += watch.before
        if self.usual:
            self._before.append(lambda tensor: self.usual(ctypes.addressof(tensor), True, None))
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


def refuse_version() -> NoReturn:
    raise InputError(
        f"nbkit cannot look inside a model with llama-cpp-python {lib.__version__}, whose structures it does not know. "
        "Upgrade nbkit, or install llama-cpp-python 0.3.38."
    )
