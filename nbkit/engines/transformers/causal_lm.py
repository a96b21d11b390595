"""What loading a language model adds to the loader: its class, its context and its tokenizer."""

from __future__ import annotations

from typing import Any

import transformers

from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError
from nbkit.engines.settings import context_length
from nbkit.engines.transformers.loader import LoadedModel, read_config
from nbkit.engines.transformers.processor import placeholder_ids
from nbkit.engines.transformers.tokenizer import load_tokenizer
from nbkit.sources.source import Source


def load_causal_lm(source: Source, config: ModelConfig) -> tuple[LoadedModel, Any]:
    """The model and its tokenizer. For a model in memory that takes media, that is its processor."""
    settings = read_config(source, config)
    if source.model is not None:
        _require_causal(source.model)
        return LoadedModel(source, config, settings, None, n_ctx=_context(settings, config)), source.tokenizer
    auto_class, n_ctx = _auto_class(settings, config), _context(settings, config)
    tokenizer = load_tokenizer(source.folder, config.trust_remote_code)
    cure = "Name a checkpoint that was trained to generate text."
    return LoadedModel(source, config, settings, auto_class, n_ctx=n_ctx, cure=cure), tokenizer


def _context(settings: Any, config: ModelConfig) -> int:
    text = settings.get_text_config()
    trained = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return context_length(config, trained if isinstance(trained, int) and trained > 0 else None)


def _auto_class(settings: Any, config: ModelConfig) -> Any:
    heads = settings.architectures or ["ForCausalLM"]
    causal = any(head.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration")) for head in heads)
    if causal and not getattr(settings, "is_encoder_decoder", False):
        if placeholder_ids(settings.to_dict()) and type(settings) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
            return transformers.AutoModelForMultimodalLM
        own_code = hasattr(settings, "auto_map") and config.trust_remote_code
        if own_code or type(settings) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
    raise LoadError(f"This is a {heads[0]}, not a causal language model. Choose one that continues text.")


def _require_causal(model: Any) -> None:
    if getattr(model.config, "is_encoder_decoder", False) or not model.can_generate():
        raise LoadError(f"{type(model).__name__} is not a causal language model. Use AutoModelForCausalLM.")
    # Some PEFT methods take each call for a whole text, so with a KV cache they give wrong numbers.
    for adapter in getattr(model, "peft_config", {}).values():
        method = str(getattr(adapter.peft_type, "value", adapter.peft_type)).lower().replace("_", " ")
        if getattr(adapter, "alora_invocation_tokens", None):
            method = "activated LoRA"
        if adapter.is_prompt_learning or method in ("activated LoRA", "xlora", "lily", "shadow"):
            raise LoadError(
                f"This PEFT model uses {method}, which cannot be fed a few tokens at a time, as nbkit does. "
                "Use its own generate, or an adapter that only changes weights, such as LoRA."
            )
