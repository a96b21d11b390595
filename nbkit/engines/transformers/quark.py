"""What transformers leaves undone when it loads a checkpoint of AMD Quark's."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import transformers

from nbkit.core.errors import LoadError
from nbkit.core.progress import Progress, report
from nbkit.sources.quantized import is_quarks, method_of, name_of, quark_layers

_OWN_IMPORT = "Read it with quark.torch.import_model_from_safetensors, and pass that model and its tokenizer to load."


def require_loadable(found: Mapping[str, Any]) -> None:
    """`found` is a quantization_config. transformers would read some of Quark's exports wrongly, without a word."""
    if not is_quarks(found) or method_of(found) == "awq":  # which is that format, and read without Quark
        return
    if not transformers.utils.import_utils.is_quark_available():  # its own message names `quark`, another package
        raise LoadError(
            f"This model is quantized as {name_of(found)}, which needs AMD Quark 0.12 or later. "
            "Run: %pip install --upgrade amd-quark, and restart the kernel."
        )
    if feature := _unreadable(found):
        raise LoadError(f"transformers cannot read a Quark checkpoint with {feature}. {_OWN_IMPORT}")


def _unreadable(found: Mapping[str, Any]) -> str | None:
    if method_of(found) != "quark":
        return f"custom_mode={method_of(found)!r}"
    if (found.get("export") or {}).get("weight_format") == "fake_quantized":
        return "weight_format='fake_quantized'"
    if found.get("kv_cache_post_rope") and found.get("kv_cache_quant_config"):
        return "kv_cache_post_rope"
    if any(isinstance(spec, list) and len(spec) > 1 for layer in quark_layers(found) for spec in layer.values()):
        return "two stages of quantization"
    return None


@contextmanager
def quietly(found: Mapping[str, Any]) -> Iterator[None]:
    """Without the log and the progress bar that Quark writes as it is imported, and as it replaces a model's layers."""
    if method_of(found) != "quark":
        yield
        return
    report(Progress("Importing Quark, which compiles its kernels the first time"))
    level = logging.root.manager.disable
    logging.disable(max(level, logging.INFO))
    try:
        api: Any = importlib.import_module("quark.torch.export.api")
    except Exception as error:
        raise LoadError(
            f"Quark did not import ({' '.join(str(error).split())[:300].rstrip('.')}). "
            "It needs its own requirements, and a C++ compiler the first time."
        ) from None
    finally:
        logging.disable(level)
    bar, api.tqdm = getattr(api, "tqdm", None), iter
    try:
        yield
    finally:
        api.tqdm = bar


def finish(model: Any) -> None:
    """A layer that rotates its input makes its transform once its weights are there."""
    for module in model.modules():
        if type(module).__module__.startswith("quark.") and hasattr(module, "post_process_after_loading"):
            module.post_process_after_loading()


def config_in(model: Any) -> dict[str, Any]:
    """The quantization_config of a model that Quark has just quantized, or that transformers loaded; or else empty."""
    for holder in (model, getattr(model.config, "quantization_config", None)):
        if type(own := getattr(holder, "quant_config", None)).__module__.startswith("quark.") and own:
            return dict(own.to_dict())
    return {}
