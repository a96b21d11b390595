"""Tiny random-weight models of today's architectures, each with the features of its released checkpoints."""

import copy

import torch
import transformers

from tests.support.reference import SMOL
from tests.support.tiny import sentencepiece_tokenizer

WINDOW = 24
SHORT_CONTEXT = 40
"""Where LongRoPE changes to its long factors."""

_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_HEADS = {"head_dim": 32}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ROUTED = {**_EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.5}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def _rope(kind="default", theta=500.0, **more):
    """No engine has this base as its default."""
    return {"rope_type": kind, "rope_theta": theta, **more}


def yarn(**more):
    return _rope("yarn", factor=2.0, original_max_position_embeddings=256, beta_fast=32.0, beta_slow=1.0) | more


def _by_layer(full, local=100.0):
    return {"full_attention": full, "sliding_attention": _rope(theta=local)}


_GEMMA3 = {
    **_HEADS,
    "hidden_size": 96,  # its root, which scales the embeddings, is no round number
    "num_hidden_layers": 6,
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": 32,
    "rope_parameters": _by_layer(_rope("linear", factor=8.0)),
}
_GEMMA4 = {
    **_HEADS,
    **_ALTERNATING,
    "global_head_dim": 64,
    "final_logit_softcapping": 30.0,
    "rope_parameters": _by_layer(_rope("proportional", partial_rotary_factor=0.25)),
}

# The model type, and its settings.
FAMILIES = {
    "llama3": (
        "llama",
        {
            "rope_parameters": _rope(
                "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
            )
        },
    ),
    "dynamic_ntk": ("llama", {"rope_parameters": _rope("dynamic", factor=4.0)}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "ministral3": (
        "ministral3",
        {**_HEADS, "rope_parameters": yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)},
    ),
    "qwen2": ("qwen2", {"rope_parameters": yarn()}),
    "qwen3": ("qwen3", _HEADS),
    "qwen3_moe": ("qwen3_moe", {**_HEADS, **_EXPERTS, "num_experts": 4, "norm_topk_prob": True}),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "head_dim": 64,
            "num_hidden_layers": 4,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "rope_parameters": _rope(partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True),
        },
    ),
    "gemma2": ("gemma2", {**_HEADS, **_ALTERNATING, "query_pre_attn_scalar": 24}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3_vision": ("gemma3_text", {**_GEMMA3, **_ALTERNATING, "num_hidden_layers": 2, "query_pre_attn_scalar": 20}),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": _ALTERNATING["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 16,
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        {
            **_GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 4,  # llama.cpp's GELU is a table, whose error would decide close picks
            "moe_intermediate_size": 32,
        },
    ),
    "phi3": ("phi3", {"sliding_window": WINDOW, "original_max_position_embeddings": 512}),
    "phi3_longrope": (
        "phi3",
        {
            "num_attention_heads": 2,
            "sliding_window": 262_144,  # as Phi-4-mini has: past the end of its context
            "original_max_position_embeddings": SHORT_CONTEXT,
            "rope_parameters": _rope(
                "longrope",
                partial_rotary_factor=0.5,
                short_factor=[1 + step / 8 for step in range(8)],
                long_factor=[2.0 + step for step in range(8)],
            ),
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            **_HEADS,
            **_ALTERNATING,
            "intermediate_size": 64,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "rope_parameters": yarn(truncate=False),
        },
    ),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    ),
    "olmo3": (
        "olmo3",
        {"num_hidden_layers": 4, "sliding_window": WINDOW, "rope_parameters": _by_layer(yarn(), local=500.0)},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "glm4_moe": (
        "glm4_moe",
        {
            **_HEADS,
            **_ROUTED,
            "attention_bias": True,
            "use_qk_norm": True,
            "rope_parameters": _rope(partial_rotary_factor=0.5),
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **_ROUTED,
            "num_key_value_heads": 4,
            "first_k_dense_replace": 1,
            "kv_lora_rank": 32,
            "q_lora_rank": 32,
            "qk_rope_head_dim": 16,
            "qk_nope_head_dim": 32,
            "v_head_dim": 32,
            "rope_parameters": yarn(mscale=1.0, mscale_all_dim=1.0),
        },
    ),
    "granite_hybrid": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"],
            "position_embedding_type": "nope",
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 32,
            "attention_multiplier": 0.2,
            "mamba_n_heads": 4,
            "mamba_d_state": 32,
            "mamba_chunk_size": 16,
        },
    ),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}),
    "nemotron_h": (
        "nemotron_h",
        {
            **_HEADS,
            "num_hidden_layers": None,
            "rope_parameters": None,
            "layers_block_type": ["mamba", "attention", "mlp"],
            "mamba_num_heads": 4,
            "mamba_head_dim": 32,
            "ssm_state_size": 32,
            "n_groups": 2,
            "chunk_size": 16,
        },
    ),
}
# Those that are released as the language part of a larger model: its type, and its image encoder.
_WRAPPED = {
    "ministral3": (
        "mistral3",
        {**_VISION, "model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14},
    ),
    "qwen3_5": (
        "qwen3_5",
        {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64},
    ),
    "gemma3_vision": ("gemma3", {**_VISION, "image_size": 256}),
    "gemma4": ("gemma4", None),
    "gemma4_moe": ("gemma4", None),
}
# llama.cpp's converter reads SentencePiece for these. For the others it wants a BPE tokenizer that it knows.
_SENTENCEPIECE = ("llama", "mistral", "ministral3", "qwen2", "qwen3", "phi3", "granite")


def auto_class(family):
    return transformers.AutoModelForImageTextToText if family in _WRAPPED else transformers.AutoModelForCausalLM


def save(family, folder, *, for_llama_cpp=False, **changes):
    kind, own = FAMILIES[family]
    if for_llama_cpp and not (kind in _SENTENCEPIECE or kind.startswith("gemma")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    else:
        tokenizer = sentencepiece_tokenizer(folder)
    if kind == "glm4_moe":
        tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"], special_tokens=True)
    settings = {**_SHAPE, "rope_parameters": _rope(), **own, **changes, "vocab_size": len(tokenizer)}
    settings |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    if "hidden_size_per_layer_input" in settings:
        settings["vocab_size_per_layer_input"] = len(tokenizer)
    given = copy.deepcopy({name: value for name, value in settings.items() if value is not None})
    config = transformers.AutoConfig.for_model(kind, **given)
    if family in _WRAPPED:
        whole, vision = _WRAPPED[family]
        parts = {"text_config": config, "vision_config": copy.copy(vision)}
        config = transformers.AutoConfig.for_model(whole, **parts, tie_word_embeddings=config.tie_word_embeddings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = auto_class(family).from_config(config)
        shake(model)
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return folder


@torch.no_grad()
def shake(model):
    """As initialized, attention is nearly flat, and norms and biases do nothing, so mistakes would not show."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.add_(torch.randn_like(weight), alpha=0.1)
        else:
            weight.normal_(std=0.12)
