"""The LoRA adapters that a llama.cpp model has loaded, and switching a context between them."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Collection, Iterable
from typing import Any

import llama_cpp as lib

from nbkit.core.errors import LoadError
from nbkit.decoding.context import Adapter, Scales


class Adapters:
    """The model frees those that are left when it is freed."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._handles: dict[str, Any] = {}

    def load(self, adapter: Adapter, check: Callable[[], None]) -> None:
        """`check` runs once it is loaded, and may refuse it."""
        if adapter.digest in self._handles:
            return
        if not (handle := lib.llama_adapter_lora_init(self._model, os.fsencode(adapter.path))):
            raise LoadError(f"llama.cpp could not load the adapter {adapter.files.name}. Free some memory.")
        self._handles[adapter.digest] = handle
        try:
            check()
        except BaseException:
            lib.llama_adapter_lora_free(self._handles.pop(adapter.digest))
            raise

    def apply(self, context: Any, scales: Scales) -> None:
        """This costs nothing if the context has them already. Otherwise llama.cpp plans its graph anew."""
        if self._handles:
            handles = (lib.llama_adapter_lora_p_ctypes * len(scales))(*(self._handles[each] for each, _ in scales))
            factors = (ctypes.c_float * len(scales))(*(scale for _, scale in scales))
            lib.llama_set_adapters_lora(context, handles, len(scales), factors)

    def keep(self, digests: Collection[str], contexts: Iterable[Any]) -> None:
        if unused := self._handles.keys() - set(digests):
            for context in contexts:
                self.apply(context, ())
            for digest in unused:
                lib.llama_adapter_lora_free(self._handles.pop(digest))
