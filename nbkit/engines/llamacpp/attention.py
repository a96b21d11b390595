"""Making llama.cpp's attention match transformers': LongRoPE, YaRN's options, and windows that it ignores."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp as lib

from nbkit.core.errors import LoadError
from nbkit.engines.llamacpp.native import ggml_function, metadata

_LONG_ROPE = ("phi3", "phimoe")
_ORIGINAL = "rope.scaling.original_context_length"


def short_factors_up_to(tokens: int) -> Any:
    """Overrides for loading a model. llama.cpp picks LongRoPE's factors by the context's size, not a sequence's."""
    overrides = (lib.llama_model_kv_override * (len(_LONG_ROPE) + 1))()  # an empty one ends them
    for override, family in zip(overrides, _LONG_ROPE, strict=False):
        override.tag, override.key = lib.LLAMA_KV_OVERRIDE_TYPE_INT, f"{family}.{_ORIGINAL}".encode()
        override.value.val_i64 = tokens
    return overrides


def short_context(model: Any) -> int | None:
    original = _setting(model, _ORIGINAL) if _family(model) in _LONG_ROPE else ""
    return int(original) if original and int(original) < lib.llama_model_n_ctx_train(model) else None


def ignored_window(model: Any, windows: Sequence[int | None], n_ctx: int) -> int | None:
    """The window of every layer, if llama.cpp does not slide it. `windows` are from the model's own config."""
    if not windows and _family(model) in _LONG_ROPE:
        windows = [int(_setting(model, "attention.sliding_window") or 0)]
    window = min(filter(None, windows), default=n_ctx)
    if lib.llama_model_n_swa(model) or window >= n_ctx:
        return None
    if len(set(windows)) > 1:
        raise LoadError(
            f"llama.cpp ignores the sliding window of {window} tokens that some of this model's layers have. "
            f"Pass n_ctx={window}, or use another backend."
        )
    return window


def set_yarn(params: Any, model: Any, on_cpu: bool) -> None:
    """A file states YaRN's options, but llama.cpp reads them for few families or none."""
    for name in ("yarn_beta_fast", "yarn_beta_slow"):
        setattr(params, name, float(_setting(model, f"rope.scaling.{name}") or -1))
    truncates = _setting(model, "rope.scaling.yarn_truncate") or ("false" if _family(model) == "gpt-oss" else "true")
    if truncates == "false" and on_cpu:  # not every GPU has the operation
        params.cb_eval, params.op_offload = _untruncating(), False


def _untruncating() -> Any:
    """An eval callback that turns off YaRN's truncation in each RoPE operation, before it runs."""
    describe = ggml_function("ggml_op_desc", ctypes.c_char_p, ctypes.c_void_p)
    truncate = ggml_function("ggml_rope_set_truncate", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_bool)

    def before(tensor: int, *_: object) -> bool:
        if describe(tensor) == b"ROPE":
            truncate(tensor, False)
        return False

    return lib.ggml_backend_sched_eval_callback(before)


def _family(model: Any) -> str:
    return metadata(model, "general.architecture")


def _setting(model: Any, name: str) -> str:
    return metadata(model, f"{_family(model)}.{name}")
