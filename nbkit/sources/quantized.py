"""Checkpoints that another tool quantized: what to call them, and refusing them where they would be misread."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from nbkit.core.errors import LoadError
from nbkit.sources.source import Source
from nbkit.sources.weights import text_settings


def stored_quantization(source: Source) -> dict[str, Any]:
    """The quantization_config in its config.json; empty if it has none."""
    found = source.settings().get("quantization_config") or text_settings(source.folder).get("quantization_config")
    return found if isinstance(found, dict) else {}


def method_of(found: Mapping[str, Any]) -> str | None:
    method = found.get("quant_method")
    return getattr(method, "value", method)


def is_quarks(found: Mapping[str, Any]) -> bool:
    """AMD Quark may give another tool's name as its method, and then shows only by its settings for export."""
    return method_of(found) == "quark" or (isinstance(export := found.get("export"), dict) and "pack_method" in export)


def quark_layers(found: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """How Quark quantized layers: in general, and then those that differ."""
    own = [
        each for key in ("layer_type_quant_config", "layer_quant_config") for each in (found.get(key) or {}).values()
    ]
    return [found.get("global_quant_config") or {}, *own]


def name_of(found: Mapping[str, Any]) -> str | None:
    """The label of a quantization_config."""
    if found.get("load_in_4bit"):
        return f"bitsandbytes {found.get('bnb_4bit_quant_type', 'fp4')}"
    if found.get("load_in_8bit"):
        return "bitsandbytes int8"
    method, bits = method_of(found), f"{found['bits']}bit" if found.get("bits") else None
    parts = ["quark" if is_quarks(found) else None, method, bits]
    if method == "quark":
        parts = [method, "+".join(filter(None, dict.fromkeys(map(_quark_scheme, quark_layers(found)))))]
    return " ".join(filter(None, parts)) or ("an unnamed kind" if found else None)


def is_readable(source: Source, methods: Collection[str]) -> bool:
    """Whether it is plain, or quantized by one of these methods. Quark's fp8 is not the usual format of that name."""
    found = stored_quantization(source)
    return not found or (method_of(found) in methods and not (is_quarks(found) and method_of(found) == "fp8"))


def unreadable(source: Source, reader: str) -> LoadError:
    """A reader that does not know a format may take its packed or scaled numbers for the weights."""
    backend = "mlx" if "quantization" in source.settings() else "transformers"
    return LoadError(
        f"{source.name} is quantized as {name_of(stored_quantization(source))}, which {reader} cannot read. "
        f"Load it as it is, with the {backend} backend and no quant, or start from the original model."
    )


def _quark_scheme(layer: Mapping[str, Any]) -> str | None:
    """As Quark names them: `int8` for weights and activations alike, `mxfp4_fp8`, or `int4_wo_64` for weights only."""
    weights, inputs = _stage(layer.get("weight")), _stage(layer.get("input_tensors"))
    if not weights:
        return None
    if inputs:
        return "_".join(dict.fromkeys(map(_quark_type, (weights, inputs))))
    group = weights.get("group_size") if "int" in weights["dtype"] else None
    return f"{_quark_type(weights)}_wo" + (f"_{group}" if group else "")


def _stage(spec: Any) -> Mapping[str, Any]:
    """Of several stages, the last that quantizes the tensor itself, and not its scales."""
    stages = [each for each in (spec if isinstance(spec, list) else [spec]) if isinstance(each, dict)]
    return next((each for each in reversed(stages) if "dtype" in each and not each.get("is_scale_quant")), {})


def _quark_type(stage: Mapping[str, Any]) -> str:
    return "mx" * (stage.get("scale_format") == "e8m0") + str(stage["dtype"]).removesuffix("_e4m3")
