"""Quantized transformers models: what they are called, and how much memory they take once loaded."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from nbkit.core.errors import LoadError
from nbkit.engines.transformers import quark
from nbkit.sources import weights
from nbkit.sources.quantized import name_of

_FLOATS = ("F16", "BF16", "F32", "F64")
# Libraries whose layers or tensors may be put into a model by hand, which leaves its config as it was.
_LIBRARIES = ("bitsandbytes", "torchao", "optimum.quanto", "hqq", "quark", "torch.ao.nn.quantized")
_SCALE = re.compile(r"(.+?)\.(?:weight_scale|weight_scale_inv|scales|weight_quantizer\.scale)")


def declared(settings: Any) -> dict[str, Any]:
    """A config's quantization_config; empty if it has none."""
    for part in (settings, settings.get_text_config()):
        if found := getattr(part, "quantization_config", None):
            return dict(found if isinstance(found, Mapping) else found.to_dict())
    return {}


def precision(model: Any, stored: Mapping[str, Any] | None) -> str:
    """The label in `info.precision`. `stored` is the quantization_config of the checkpoint."""
    dtype = str(model.dtype).removeprefix("torch.")
    is_transformers = isinstance(model.config, transformers.PreTrainedConfig)
    in_memory = (quark.config_in(model) or declared(model.config)) if is_transformers else {}
    return name_of(in_memory) or _name_of_layers(model) or (f"{dtype} from {name_of(stored)}" if stored else dtype)


def loaded_bytes(auto_class: Any, folder: Path, settings: Any, dtype: torch.dtype, device: torch.device) -> int:
    """The memory that the weights will take. transformers dequantizes those that it has no kernels for here."""
    if not declared(settings):
        return weights.parameter_count(folder) * dtype.itemsize
    if _stays_quantized(settings, device):
        return sum(_quantized_bytes(path, dtype) for path in weights.weight_paths(folder))
    model = empty_model(auto_class, settings, dtype)
    return int(sum(parameter.numel() for parameter in model.parameters()) * dtype.itemsize)


def empty_model(auto_class: Any, settings: Any, dtype: torch.dtype) -> Any:
    own_code = {"trust_remote_code": True} if type(settings).__module__.startswith("transformers_modules") else {}
    with torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(settings), dtype=dtype, **own_code)


def prepare(settings: Any, device: torch.device) -> None:
    """Refuse what transformers cannot load here, and have it dequantize what cannot run on this device."""
    if not (found := declared(settings)):
        return
    if device.type != "cuda" and found.get("quant_method") == "fp8":  # transformers checks only that a GPU exists
        settings.quantization_config = {**found, "dequantize": True}
    if _quantizer(settings, device) is None:
        raise LoadError(
            f"transformers cannot read weights that are quantized as {name_of(found)}. Choose another model."
        )


def require_scales_used(model: Any, unused: Iterable[str]) -> None:
    """transformers drops tensors that it has no place for, and takes the quantized numbers for weights."""
    plain = {name for name, each in model.named_modules() if type(each) in (torch.nn.Linear, torch.nn.Embedding)}
    for key in sorted(unused):
        layer = scale[1] if (scale := _SCALE.fullmatch(key)) else ""
        if plain & {layer, layer.removeprefix(f"{model.base_model_prefix}.")}:
            raise LoadError(
                f"These weights are quantized in a way that transformers cannot read: it would leave out {key}. "
                "Use the backend that they were made for, such as vllm or mlx, or the original model."
            )


def _quantizer(settings: Any, device: torch.device) -> Any:
    from transformers.quantizers.auto import get_hf_quantizer

    try:
        return get_hf_quantizer(copy.deepcopy(settings), None, {"": device}, True, {})[0]
    except (ImportError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise LoadError(
            f"This model is quantized as {name_of(declared(settings))}, which transformers cannot load here "
            f"({reason}). Install what it names, or choose another model."
        ) from None


def _stays_quantized(settings: Any, device: torch.device) -> bool:
    quantizer = _quantizer(settings, device)
    if declared(settings).get("quant_method") == "compressed-tensors":  # it dequantizes them at the first token
        return bool(getattr(quantizer, "use_fp8_kernel", False))
    return not getattr(quantizer.quantization_config, "dequantize", False)


def _quantized_bytes(path: Path, dtype: torch.dtype) -> int:
    """The file's size, with the tensors that are not quantized counted in `dtype`."""
    size = path.stat().st_size
    if path.suffix == ".safetensors":
        with safe_open(path, "numpy") as tensors:
            for tensor in map(tensors.get_slice, tensors.keys()):
                if (kind := tensor.get_dtype()) in _FLOATS:
                    size += math.prod(tensor.get_shape()) * (dtype.itemsize - int(kind[-2:]) // 8)
    return size


def _name_of_layers(model: Any) -> str | None:
    for module in model.modules():
        for part in (*module.parameters(recurse=False), module):
            for library in _LIBRARIES:
                if type(part).__module__.startswith(f"{library}."):
                    if library == "bitsandbytes":
                        return f"bitsandbytes {getattr(part, 'quant_type', 'int8')}"
                    return "int8" if library.startswith("torch.") else library.rpartition(".")[2]
    return None
