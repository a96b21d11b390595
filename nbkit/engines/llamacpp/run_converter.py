"""A script for `Child`: llama.cpp's converter, patched for what transformers writes today.

Older checkpoints hold buffers that transformers now computes, and ignores on loading. The converter stops at them.
"""

from __future__ import annotations

import importlib
import json
import re
import runpy
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

_CONTROL, _USER_DEFINED, _UNUSED = 3, 4, 5  # kinds of token in a GGUF file
_GEMMAS = {"GEMMA2": 46, "GEMMA3": 62}  # and the layers of each one's 27B model
_NEMOTRON_BLOCKS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-"}
_STALE = re.compile(
    r"(\bh\.\d+\.(attn|attn\.attention|crossattention)\.(bias|masked_bias|causal_mask)"
    r"|embeddings\.(position_ids|token_type_ids)|rotary_emb\.(inv_freq|cos_cached|sin_cached))$"
)


def convert(_: object, llama_cpp_folder: object, *arguments: object) -> None:
    _patched(llama_cpp_folder, arguments).main()


def convert_lora(_: object, llama_cpp_folder: object, *arguments: object) -> None:
    _patched(llama_cpp_folder, arguments)
    runpy.run_module("convert_lora_to_gguf", run_name="__main__")


def _patched(llama_cpp_folder: object, arguments: Sequence[object]) -> Any:
    sys.path.insert(0, str(llama_cpp_folder))
    sys.argv[1:] = map(str, arguments)
    converter = importlib.import_module("convert_hf_to_gguf")
    base = converter.ModelBase
    all_tensors, stored_settings = base.get_tensors, base.load_hparams
    text = importlib.import_module("conversion.base").TextModel
    sentencepiece, metadata = text._create_vocab_sentencepiece, text.prepare_metadata  # noqa: SLF001

    def tensors(model: Any) -> Iterator[tuple[str, Any]]:
        kept = (pair for pair in all_tensors(model) if not _STALE.search(pair[0]))
        return ((name, _with_query_scale(model, name, tensor)) for name, tensor in kept)

    def settings(*args: Any, **options: Any) -> Any:
        found = stored_settings(*args, **options)
        if found.get("model_type") == "gpt2":  # transformers no longer writes n_ctx, and never read it
            found["n_ctx"] = found["n_positions"]
        if found.get("model_type") == "deepseek_v3":  # transformers knows no other, so it need not say
            found.setdefault("scoring_func", "sigmoid")
        if found.get("model_type") == "nemotron_h" and "mlp" in (blocks := found.get("layers_block_type", ())):
            # transformers adds settings for experts, and the converter would then look for some.
            found = {key: value for key, value in found.items() if not re.search("expert|_group$", key)}
            found["hybrid_override_pattern"] = "".join(_NEMOTRON_BLOCKS[block] for block in blocks)
        return found

    def with_gemma_settings(model: Any, **options: Any) -> None:
        """llama.cpp reads these, but the converter leaves it to assume those of Google's models."""
        metadata(model, **options)
        if model.model_arch.name in _GEMMAS and (kinds := model.hparams.get("layer_types")):
            model.gguf_writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in kinds])
        if model.model_arch.name == "GEMMA2" and (theta := model.rope_parameters.get("rope_theta")):
            model.gguf_writer.add_rope_freq_base(theta)

    def vocabulary(model: Any) -> Any:
        """transformers 5 saves added tokens only in tokenizer.json, which the converter leaves unread for these."""
        tokens, scores, kinds = sentencepiece(model)
        path = model.dir_model / "tokenizer.json"
        for added in json.loads(path.read_bytes()).get("added_tokens", ()) if path.exists() else ():
            if (at := added["id"]) < len(tokens) and kinds[at] == _UNUSED:
                tokens[at], scores[at] = added["content"].encode(), -1000.0
                kinds[at] = _CONTROL if added["special"] else _USER_DEFINED
        return tokens, scores, kinds

    text._create_vocab_sentencepiece, text.prepare_metadata = vocabulary, with_gemma_settings  # noqa: SLF001
    base.no_mtp = True  # layers that predict further tokens: nbkit runs none, and transformers saves none
    base.get_tensors, base.load_hparams = tensors, staticmethod(settings)
    # With mistral-common installed, AutoTokenizer would give a kind of tokenizer that the converter cannot read.
    auto = importlib.import_module("transformers").AutoTokenizer
    auto.from_pretrained = partial(auto.from_pretrained, mistral_format=False)
    return converter


def _with_query_scale(model: Any, name: str, tensor: Any) -> Any:
    """llama.cpp infers the scale of Gemma's queries from the model's size. Any other scale goes into their weights."""
    family, stated = model.model_arch.name, model.hparams
    if family not in _GEMMAS or not name.endswith("q_proj.weight" if family == "GEMMA2" else "q_norm.weight"):
        return tensor
    factor = query_scale(family, stated, model.block_count)
    offset = int(family == "GEMMA3")  # a norm multiplies by 1 + its weight
    return tensor if factor == 1 else (tensor.float() + offset) * factor - offset


def query_scale(family: str, stated: Mapping[str, Any], blocks: int) -> float:
    largest = blocks == _GEMMAS[family]
    assumed = stated["hidden_size"] // stated["num_attention_heads"] if largest else stated.get("head_dim", 256)
    return float((assumed / stated.get("query_pre_attn_scalar", assumed)) ** 0.5)
