"""An adapter as a GGUF file that is safe to apply. llama.cpp aborts on some, and ignores parts of others."""

from __future__ import annotations

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.core.errors import InputError, LoadError
from nbkit.engines.adapters import absent, misfit, unreachable
from nbkit.engines.converting import ConverterError
from nbkit.engines.llamacpp import inspection
from nbkit.engines.llamacpp.convert import convert_lora
from nbkit.engines.llamacpp.files import pick
from nbkit.engines.llamacpp.header import FLOATS, Q8_0, Header, read_header
from nbkit.engines.llamacpp.run_converter import query_scale
from nbkit.sources import adapter_base, conversions
from nbkit.sources.adapter_base import EMBEDDING, FINAL_NORM, SAMPLED, Identity
from nbkit.sources.adapters import AdapterFiles
from nbkit.sources.hub import HubRepo
from nbkit.sources.lora import read_lora
from nbkit.sources.weights import read_settings

_OF_MEDIA = re.compile(r"vis(ion|ual)|audio|image|connector|projector|merger")
_CONV1D = ("c_attn", "c_proj", "c_fc")  # GPT-2 stores these as (inputs, outputs)
_TABLE = "token_embd.weight"
# For these families, a GGUF file has all that the converter reads of config.json.
_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3": "Gemma3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
_SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
}


def adapter_gguf(files: AdapterFiles, model: Path, folder: Path | None, name: str) -> Path:
    """`model` is the base's GGUF file, and `folder` what it was converted from, if that is known."""
    base = read_header(model)
    for shard in pick([each.name for each in model.parent.iterdir()], model.name.lower())[1:]:
        base.tensors.update(read_header(model.with_name(shard)).tensors)
    try:
        path = files.weights if files.format == "gguf" else _converted(files, base, folder)
    except ConverterError as error:
        if unknown := re.search("Can not map tensor '(.*?)'", str(error)):
            raise absent(files.name, name, unknown[1], "llama_cpp") from None
        raise
    _check(files.name, read_header(path), base, name)
    if reason := inspection.adapter_failure(model, path):
        if re.search("file bounds|from file", reason):
            raise LoadError(f"{path} is truncated or damaged. Download it again.")
        if unknown := re.search("'(.*?)' does not exist", reason):
            raise absent(files.name, name, unknown[1], "llama_cpp")
        raise misfit(files.name, name, f"llama.cpp says: {reason}")
    return path


def named_base(files: AdapterFiles) -> str | None:
    """The converter copies it from the adapter's model card."""
    if files.format != "gguf":
        return files.base
    values = read_header(files.weights).values
    url = values.get("general.base_model.0.repo_url")
    return re.sub(r"^https?://[^/]+/", "", url) if isinstance(url, str) else None


def identity_of_gguf(path: Path, name: str, published: bool) -> Identity:
    header = read_header(path)
    starts = {EMBEDDING: header.start(_TABLE, SAMPLED), FINAL_NORM: header.start("output_norm.weight", SAMPLED)}
    names = [name, path.name, str(header.values.get("general.name", ""))]
    rounding = 1 / 127 if _TABLE in header.tensors and header.tensors[_TABLE].kind == Q8_0 else 0
    return Identity(names, published, {role: each for role, each in starts.items() if each is not None}, rounding)


def _converted(files: AdapterFiles, base: Header, folder: Path | None) -> Path:
    if what := files.beyond_low_rank():
        raise InputError(
            f"The adapter {files.name} has {what}, which llama.cpp cannot apply. "
            "Use the transformers or mlx backend, or merge it into the model."
        )
    settings = read_settings(folder / "config.json") if folder else _settings_for(files, base)
    key = hashlib.sha256(json.dumps([files.digest, settings, folder is None], sort_keys=True).encode()).hexdigest()

    def make(scratch: Path) -> Path:
        from safetensors.numpy import save_file

        save_file(_plain_tensors(files, settings, folder is not None), scratch / "adapter_model.safetensors")
        (scratch / "adapter_config.json").write_text('{"lora_alpha": 0}')  # llama.cpp then scales by nothing
        (scratch / "base").mkdir()
        (scratch / "base" / "config.json").write_text(json.dumps(settings))
        return convert_lora(scratch, scratch / "base", f"Converting the adapter {files.name} to GGUF")

    return conversions.cached("gguf", f"adapter-{key[:24]}.gguf", make)


def _plain_tensors(files: AdapterFiles, settings: dict[str, Any], own_conversion: bool) -> dict[str, Any]:
    """The converter knows one alpha, and neither rsLoRA nor Conv1D. So each pair is scaled, and laid out, for it."""
    tensors, family = {}, settings.get("model_type")
    for module, pair in read_lora(files, "llama_cpp").pairs.items():
        if pair.bias is not None or _OF_MEDIA.search(module):
            raise unreachable(files.name, f"the bias of {module}" if pair.bias is not None else module, "llama_cpp")
        down, up = pair.down, pair.up
        if family == "gpt2" and module.endswith(_CONV1D):
            down, up = up.T, down.T
        if family == "gemma2" and own_conversion and module.endswith("q_proj"):
            up = up * query_scale("GEMMA2", settings, settings["num_hidden_layers"])
        for side, values in (("A", down), ("B", up)):
            part = f"lora_embedding_{side}" if pair.embedding else f"lora_{side}.weight"
            tensors[f"base_model.model.{module}.{part}"] = np.ascontiguousarray(values)
    return tensors


def _settings_for(files: AdapterFiles, base: Header) -> dict[str, Any]:
    """config.json for a ready-made GGUF file: from its own metadata where that will do, or else the base's."""
    family = base.values.get("general.architecture")
    sizes = {key: base.values[stored] for key, name in _SIZES.items() if (stored := f"{family}.{name}") in base.values}
    if family in _ARCHITECTURES and not base.values.get(f"{family}.expert_count"):
        context = {"n_positions": base.values.get("gpt2.context_length")} if family == "gpt2" else {}
        return {"architectures": [_ARCHITECTURES[family]], "model_type": family, **sizes, **context}
    if source := adapter_base.locate(files.base, files):
        with suppress(LoadError):
            folder = Path(source) if Path(source).is_absolute() else HubRepo(source, None).fetch(["config.json"])
            return read_settings(folder / "config.json")
    raise LoadError(
        f"To convert the adapter {files.name}, llama.cpp needs the config.json of its base, {files.base}, which is "
        "not to be had. Set base_model_name_or_path in its adapter_config.json to a folder or hub id that has it."
    )


def _check(adapter: str, own: Header, base: Header, model: str) -> None:
    if own.values.get("general.type") != "adapter":
        raise LoadError(f"{own.path} is a whole model, not an adapter. Load it with nbkit.load.")
    if "adapter.alora.invocation_tokens" in own.values:
        raise LoadError(f"{adapter} is an activated LoRA, which is on for only a part of a text. Use llama-server.")
    if len(families := {str(each.values.get("general.architecture")): 0 for each in (own, base)}) > 1:
        raise misfit(adapter, model, "it is for a {} model, not a {}".format(*families))
    for name, stored in own.tensors.items():
        weight, _, side = name.rpartition(".")
        # llama.cpp skips norms. A tied head has the embedding's name, and so would get its pair, which aborts.
        tied = "output.weight" not in base.tensors
        if side not in ("lora_a", "lora_b") or (tied and weight in (_TABLE, "output.weight")):
            raise unreachable(adapter, name.removesuffix(".lora_a").removesuffix(".lora_b"), "llama_cpp")
        if stored.kind not in (*FLOATS, Q8_0) or not (stored.shape and all(stored.shape)):
            raise LoadError(f"{name} of {adapter} is empty, or neither floats nor Q8_0. Convert the adapter again.")
        if side == "lora_b" and (down := own.tensors.get(f"{weight}.lora_a")) and weight in base.tensors:
            experts, rank = base.tensors[weight].shape[:-2], down.shape[-1:] if weight == _TABLE else stored.shape[-1:]
            if (stored.shape[:-2], down.shape[:-2], stored.shape[-1:]) != (experts, experts, rank):
                raise misfit(adapter, model, f"its pair for {weight} has the shapes {down.shape} and {stored.shape}")
