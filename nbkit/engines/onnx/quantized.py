"""Which quantized checkpoints ONNX Runtime GenAI's builder reads rightly."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from nbkit.core.errors import InputError
from nbkit.sources import quantized
from nbkit.sources.source import Source

_KEPT_PACKED = ("awq", "gptq", "quark")
_METHODS = (*_KEPT_PACKED, "compressed-tensors", "modelopt", "olive", "quant_auto")


def require_buildable(source: Source, precision: str) -> None:
    found = quantized.stored_quantization(source)
    method = quantized.method_of(found)
    if not quantized.is_readable(source, _METHODS) or (method == "quark" and not _is_plain_uint4(found)):
        raise quantized.unreadable(source, "ONNX's builder")
    if method in _KEPT_PACKED and not precision.startswith("int"):
        raise InputError(
            f"{source.name} is quantized as {quantized.name_of(found)}, and ONNX's builder cannot widen it to "
            f"{precision}. Pass quant int4."
        )


def _is_plain_uint4(found: Mapping[str, Any]) -> bool:
    """It takes Quark's signed int4 for unsigned, and leaves out whatever is done to activations."""
    export = found.get("export") or {}
    return (
        bool(re.fullmatch(r"quark uint4_wo_\d+", quantized.name_of(found) or ""))
        and (export.get("pack_method"), export.get("weight_format")) == ("reorder", "real_quantized")
        and not any(layer.get("output_tensors") for layer in quantized.quark_layers(found))
        and not any(each.get("name") in ("rotation", "quarot") for each in found.get("algo_config") or ())
    )
