"""Getting a transformers model onto its device, after checking that it will fit."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers

from nbkit.backends import weights
from nbkit.backends.hf import quantized
from nbkit.backends.hf.layout import arrange
from nbkit.backends.hf.pretrained import muted, pretrained, require_whole
from nbkit.backends.hf.running import free_memory
from nbkit.backends.processor import placeholder_ids
from nbkit.backends.settings import context_length
from nbkit.backends.sources import Source
from nbkit.backends.tokenizer import load_tokenizer
from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError


def load(folder: Path, config: ModelConfig, dtype_name: str | None) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    device = torch_device(config.device)
    settings = _model_settings(folder, config)
    # 16-bit arithmetic is slow on most CPUs, and moves logprobs by tenths.
    stored = settings.dtype if isinstance(settings.dtype, torch.dtype) else torch.float32
    dtype = getattr(torch, dtype_name) if dtype_name else torch.float32 if device.type == "cpu" else stored
    n_ctx = context_length(config, trained_context(settings))
    kind = _auto_class(settings)
    quantized.prepare(settings, device)
    if getattr(settings.get_text_config(), "attn_logit_softcapping", None):
        settings._attn_implementation = "eager"  # the default leaves out the cap
    if config.check_memory:
        size = quantized.loaded_bytes(kind, folder, settings, dtype, device)
        cache = n_ctx * (config.n_seq_max or 1) * token_bytes(settings, dtype)
        machine.require_memory(size, cache, free_memory(device), "use dtype bfloat16 or a quant such as q4_k_m")
    tokenizer = load_tokenizer(folder, config.trust_remote_code)
    model, missing = pretrained(kind, folder, settings, dtype, device, config)
    require_whole(missing, "Name a checkpoint that was trained to generate text.")
    if device.type == "cpu" and dtype == torch.float32 and not getattr(model, "is_quantized", False):
        arrange(model, stored)
    return model, tokenizer


def adopt(source: Source, config: ModelConfig, dtype_name: str | None) -> tuple[Any, Any]:
    """The caller's own model, which is used as it is."""
    model = source.model
    if getattr(model.config, "is_encoder_decoder", False) or not model.can_generate():
        raise LoadError(f"{type(model).__name__} is not a causal language model. Use AutoModelForCausalLM.")
    for adapter in getattr(model, "peft_config", {}).values():
        _require_stepwise(adapter)
    require_as_it_is(model, config, dtype_name)
    return model, source.tokenizer


def _require_stepwise(adapter: Any) -> None:
    """Some PEFT methods take each call for a whole text, so with a cache they give wrong numbers."""
    method = str(getattr(adapter.peft_type, "value", adapter.peft_type)).lower().replace("_", " ")
    if getattr(adapter, "alora_invocation_tokens", None):
        method = "activated LoRA"
    elif not (adapter.is_prompt_learning or method in ("xlora", "lily", "shadow")):
        return
    raise LoadError(
        f"This PEFT model uses {method}, which cannot be fed a few tokens at a time, as nbkit does. "
        "Use its own generate, or an adapter that only changes weights, such as LoRA."
    )


def require_as_it_is(model: Any, config: ModelConfig, dtype_name: str | None) -> None:
    other_dtype = dtype_name and getattr(torch, dtype_name) != model.dtype
    if other_dtype or (config.device and torch_device(config.device).type != model.device.type):
        raise InputError("A model in memory is used as it is. Change it with model.to(...), not dtype or device.")


def trained_context(settings: Any) -> int | None:
    text = settings.get_text_config()
    length = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return length if isinstance(length, int) and length > 0 else None


def token_bytes(settings: Any, dtype: torch.dtype) -> int:
    """What one token adds to the cache."""
    return weights.cache_values_per_token(settings.get_text_config().to_dict()) * dtype.itemsize


def _takes_media(settings: Any) -> bool:
    return bool(placeholder_ids(settings.to_dict())) and type(settings) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING


def _auto_class(settings: Any) -> Any:
    return transformers.AutoModelForMultimodalLM if _takes_media(settings) else transformers.AutoModelForCausalLM


def _model_settings(folder: Path, config: ModelConfig) -> Any:
    raw = weights.read_settings(folder / "config.json")
    own_code = "auto_map" in raw and config.trust_remote_code
    if raw.get("model_type") not in transformers.CONFIG_MAPPING and not own_code:
        if "auto_map" in raw:
            raise weights.refuse_remote_code("This model")
        raise LoadError(f"transformers does not know the model type {raw.get('model_type')}. Upgrade transformers.")
    with muted():  # some releases warn about the token ids of SmolVLM, to no purpose
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    heads = settings.architectures or ["ForCausalLM"]
    causal = any(head.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration")) for head in heads)
    supported = own_code or _takes_media(settings) or type(settings) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if getattr(settings, "is_encoder_decoder", False) or not (causal and supported):
        raise LoadError(f"This is a {heads[0]}, not a causal language model. Choose one that continues text.")
    return settings


def torch_device(name: str | None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    here = [kind for kind, present in available.items() if present]
    if name in (None, "auto"):
        return torch.device(here[0])
    kind, _, index = str(name).partition(":")
    if kind not in here or (
        index and not (kind == "cuda" and index.isdigit() and int(index) < torch.cuda.device_count())
    ):
        raise InputError(f"torch has no device {name} here. Use {' or '.join(here)}.")
    return torch.device(str(name))
