"""An adapter as what it does to each module, for the engines that peft does not run on."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbkit.core.errors import InputError, LoadError
from nbkit.sources.adapters import AdapterFiles, short_name
from nbkit.sources.tensors import Floats

_PART = re.compile(
    r"(?P<module>.+?)\.(?:base_layer\.)?"
    r"(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector|lora_[ab]|m|weight|bias)"
    r"(?:(?<=vector)\.weight)?"
)
_VARIANT = re.compile(r"use_\w+|\w+_config|target_parameters|trainable_token_indices")
_KNOWN = ("use_rslora", "use_dora", "eva_config", "loftq_config", "corda_config", "runtime_config")


@dataclass
class LowRank:
    """A module's weight, as (outputs, inputs), gains `up @ down`. An embedding's inputs are the tokens.

    `up` and `bias` include the adapter's own scaling. With experts, both matrices have a first axis for them.
    """

    down: Floats
    up: Floats
    embedding: bool = False
    bias: Floats | None = None
    magnitude: Floats | None = None
    """DoRA's length for each row of the sum."""


@dataclass
class Lora:
    """By the modules' names in the checkpoint. `replaced` has whole parameters, by module and then by name."""

    pairs: dict[str, LowRank] = field(default_factory=dict)
    replaced: dict[str, dict[str, Floats]] = field(default_factory=dict)


def read_lora(files: AdapterFiles, backend: str) -> Lora:
    """Pairs that change nothing are left out, as those of an image encoder are after training on text."""
    instead = f"which nbkit cannot apply on {backend}. Use the transformers backend"
    for key, value in files.settings.items() if files.format == "peft" else ():
        if value and _VARIANT.fullmatch(key) and key not in _KNOWN:
            raise InputError(f"{files.name} uses {key}, {instead}.")
    modules: dict[str, dict[str, Floats]] = {}
    tensors = files.tensors()
    for name in [*tensors.others, *tensors.shapes]:
        if name in tensors.others or not (match := _PART.fullmatch(short_name(name))):
            raise InputError(f"{files.name} has the tensor {short_name(name)}, {instead}.")
        modules.setdefault(match["module"], {})[match["part"]] = tensors.read(name)
    lora = Lora()
    for module, parts in modules.items():
        if own := parts.keys() & {"weight", "bias"}:
            lora.replaced[module] = {name: parts.pop(name) for name in sorted(own)}
        try:
            pair = _pair(module, parts, files.settings) if parts else None
        except (LookupError, TypeError, ValueError, ArithmeticError, re.error) as error:
            raise LoadError(
                f"The weights and the config of {files.name} do not make a LoRA for {module} ({error!r}). "
                "Save or download it again."
            ) from None
        if pair and (pair.up.any() or pair.bias is not None or pair.magnitude is not None):
            lora.pairs[module] = pair
    return lora


def _pair(module: str, parts: Mapping[str, Floats], settings: Mapping[str, Any]) -> LowRank:
    if parts.keys() & {"lora_a", "lora_b"}:  # mlx-lm's, which multiplies from the other side, but for experts
        down, up = (each.T if each.ndim == 2 else each for each in (parts["lora_a"], parts["lora_b"]))
        return LowRank(down, up * float(settings["lora_parameters"]["scale"]), magnitude=parts.get("m"))
    embedding = "lora_embedding_A" in parts
    down, up = (parts[f"lora_embedding_{side}" if embedding else f"lora_{side}.weight"] for side in "AB")
    rank = _for_module(settings.get("rank_pattern"), module, settings.get("r", 8))
    if (down.ndim, up.ndim) != (2, 2) or not len(down) == up.shape[1] == rank:
        raise ValueError(f"rank {rank}, and shapes {down.shape} and {up.shape}")
    alpha = _for_module(settings.get("alpha_pattern"), module, settings.get("lora_alpha", 8))
    scaling = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    bias = parts["lora_B.bias"] * scaling if "lora_B.bias" in parts else None
    magnitude = parts["lora_magnitude_vector"] if settings.get("use_dora") else None
    return LowRank(down, up * scaling, embedding, bias, magnitude)


def _for_module(patterns: Mapping[str, float] | None, module: str, default: float) -> float:
    """As in peft, the first pattern that matches the end of the name."""
    return next((value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module)), default)
