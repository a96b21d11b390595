"""Reading a loaded GGUF file's metadata."""

from __future__ import annotations

import ctypes
from typing import Any

import llama_cpp as lib


def stated(model: Any, key: str) -> str:
    """What the file says, whatever overrides it; or nothing."""
    value = ctypes.create_string_buffer(64)
    lib.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode(errors="replace")
