"""Turning the callback on and off in one of the engine's own contexts, so that plain decoding never pays for it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp as lib
import numpy as np

from nbkit.decoding.captures import Anatomy
from nbkit.decoding.context import Context
from nbkit.decoding.edits import Edit, edits_of
from nbkit.engines.llamacpp.inside.hook import Hook, refuse_version

_SETTLED = 8  # calls alike in a row. A switch costs about as much as the callback does in so many
_SEARCHED_WORDS = 64  # far fewer than a context has


class Switch:
    """A run of calls that are plain, or steered alike, goes without the callback: llama.cpp adds the vectors itself.

    While calls differ, as when a variant and its parent take turns, the callback stays on. The sums are the same.
    """

    def __init__(self, context: Any, hook: Hook, anatomy: Anatomy) -> None:
        self._context, self._hook, self._anatomy = context, hook, anatomy
        # llama.cpp has no setter for the callback. In the context's settings, it is just before its user data.
        words, wanted = (ctypes.c_void_p * _SEARCHED_WORDS).from_address(context), [_address(hook.usual), hook.marker]
        found = [at for at in range(_SEARCHED_WORDS - 1) if words[at : at + 2] == wanted]
        if len(found) != 1:
            refuse_version()
        self._setting = ctypes.c_void_p.from_address(context + found[0] * ctypes.sizeof(ctypes.c_void_p))
        self._on = False
        self._last: Context | None = ()
        self._alike = _SETTLED

    def uses_callback(self, steering: Context | None) -> bool:
        """Get ready for a call. `steering` is its context, if control vectors can do all that the call needs."""
        same = steering == self._last
        if steering is None or (self._alike < _SETTLED and (self._on or not same)):
            if not self._on:
                self._set(True, [])
        elif self._on or not same:
            self._set(False, edits_of([steering], self._anatomy))
        self._last, self._alike = steering, self._alike * same + 1
        return self._on

    def _set(self, on: bool, edits: Sequence[Edit]) -> None:
        layers, width = [edit.layer for edit in edits], self._anatomy.width
        vectors = np.zeros((self._anatomy.layers - 1, width), np.float32)  # from block 1 on
        for edit in edits:
            vectors[edit.layer - 1] = edit.values[0, 0]
        data = vectors.ctypes.data_as(ctypes.POINTER(ctypes.c_float)) if edits else None
        # Even with none, this drops the last graph, which llama.cpp would reuse with the callback that it had.
        span = min(layers, default=0), max(layers, default=0)
        if lib.llama_set_adapter_cvec(self._context, data, vectors.size, width, *span):
            raise MemoryError("llama.cpp has no room for a control vector")
        self._on, self._setting.value = on, _address(self._hook.callback if on else self._hook.usual)


def _address(callback: Any) -> int | None:
    return ctypes.cast(callback, ctypes.c_void_p).value
