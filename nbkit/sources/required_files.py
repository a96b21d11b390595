"""Which of a repository's files a model needs, and what a folder shows to be missing."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any

from nbkit.core.errors import LoadError
from nbkit.core.files import read_bytes, read_text
from nbkit.sources import weights
from nbkit.sources.weights import read_settings

GENAI_CONFIG = "genai_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")  # the last is mlx-lm's
_PREPROCESSORS = ("preprocessor_config.json", "processor_config.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_SETTINGS = re.compile(
    r"(config|(generation|tokenizer|processor|(video_)?preprocessor|audio_tokenizer|hf_quant|quantize|quant)_config"
    r"|tokenizer(\.[\d.]+)?|modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
# tokenizer.json repeats these, but some converters and tokenizer classes read them.
_VOCABULARY = re.compile(
    r"(vocab|special_tokens_map|added_tokens|normalizer|tekken|emoji|entity_vocab|word_shape|word_pronunciation)\.json"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|[^/]+\.(model|tiktoken)"
)
_DATA = re.compile(r"[^/]+\.(py|json|txt|jinja)")
_NOT_FOR_ONNX = re.compile(
    r".*\.(md|txt|json|py|ipynb|pdf|png|jpe?g|gif|safetensors|gguf)|\..*|licen[cs]e.*|notice.*", re.IGNORECASE
)
_ENDS_A_TURN = ("<|im_end|>", "<|eot_id|>", "<|eot|>", "<end_of_turn>", "<turn|>", "<|end|>", "<|return|>")


def model_files(listed: list[str], folder: Path | None, with_code: bool) -> tuple[list[str], list[str]]:
    """The files that a model needs, weights last, and optional ones that it can do without.

    Some files name others, so the answer grows as `folder` fills.
    """
    needed = [name for name in listed if _SETTINGS.fullmatch(name)]
    vocabulary = [name for name in listed if _VOCABULARY.fullmatch(name)]
    optional = vocabulary if {"tokenizer.json", "tokenizer_config.json"} <= set(listed) else []
    needed += [name for name in vocabulary if name not in optional]
    if folder is not None:
        needed += _module_files(folder, listed)
        if with_code and (code := code_files(folder)):
            needed += [name for name in code if name in listed]
            optional += [name for name in listed if _DATA.fullmatch(name) and name not in needed]
    return needed + weights.checkpoint_files(listed, folder), optional


def with_companions(names: list[str], listed: list[str]) -> tuple[list[str], list[str]]:
    """The needed and the optional files for `names`. An ONNX model is a folder, and gemma.cpp's has a tokenizer."""
    if any(name.endswith(".sbs") for name in names):
        tokenizers = [name for name in listed if name.endswith((".spm", "tokenizer.model"))]
        beside = [name for name in tokenizers if _parent(name) == _parent(names[-1])]
        return [*beside, *(name for name in names if name.endswith(".sbs"))], []
    config = next((name for name in names if PurePosixPath(name).name == GENAI_CONFIG), None)
    if config is None:
        return names, []
    paths = {PurePosixPath(name).name: name for name in listed if _parent(name) == _parent(config)}
    needed, optional = model_files([name for name in paths if not re.search(r"safetensors|\.bin", name)], None, False)
    needed += [name for name in paths if name.endswith(("_processor.json", "_extractor.json", "rai_config.json"))]
    needed += [name for name in paths if not _NOT_FOR_ONNX.fullmatch(name) and name not in (*needed, *optional)]
    return [*(paths[name] for name in needed), config], [paths[name] for name in optional]


def is_known_by_name(name: str) -> bool:
    """Whether it is a model's settings or vocabulary, which a loader may read though no other file names it."""
    return bool(_SETTINGS.fullmatch(name) or _VOCABULARY.fullmatch(name))


def usual_onnx_files(root: Path, config: str, template_given: bool) -> list[str]:
    """What the ONNX model of this config must have beside it, judged without the hub's listing."""
    names = [*_graphs(root / config), "tokenizer.json", "tokenizer_config.json"]
    names += ["chat_template.jinja"] * (not template_given and lacks_template((root / config).parent))
    return [str(PurePosixPath(config).parent / name) for name in names]


def nested_onnx_files(root: Path, config: str, listed: list[str]) -> list[str]:
    """The graphs that a config names in folders below its own, with their external data."""
    graphs = tuple(str(PurePosixPath(config).parent / name) for name in _graphs(root / config) if "/" in name)
    return [name for name in listed if name.startswith(graphs)]


def _graphs(config: Path) -> list[str]:
    parts = read_settings(config).get("model", {}).values()
    return [part["filename"] for part in parts if isinstance(part, dict) and part.get("filename")]


def is_adapter(names: Collection[str]) -> bool:
    """A merged model often keeps its adapter's config, but not its weights."""
    has_adapter = any(name in ADAPTER_WEIGHTS for name in names)
    return ADAPTER_CONFIG in names and (has_adapter or not weights.has_weights(names))


def is_tokenizer_file(name: str) -> bool:
    return name in ("tokenizer.json", "tokenizer_config.json", *_TEMPLATES) or bool(_VOCABULARY.fullmatch(name))


def missing_offline(folder: Path, names: Collection[str], repo_id: str, absent: Callable[[str], bool]) -> list[str]:
    """What a snapshot lacks, judged without the hub's listing. `absent` names files that the hub is known to lack."""
    settings = read_settings(folder / "config.json")
    wanted = ["config.json", *_dangling(folder)]
    head = _architecture(settings)
    has_preprocessor = any(name in names for name in _PREPROCESSORS)
    only_sees = "vision_config" in settings and head.endswith(("Model", "Classification"))
    reads_text = bool(settings.keys() & {"vocab_size", "text_config"}) and not only_sees
    has_media = settings.keys() & {"vision_config", "audio_config", "num_channels", "backbone_config", "num_mel_bins"}
    if has_media and not has_preprocessor:
        wanted.append("preprocessor_config.json")
    if reads_text:
        wanted += ["tokenizer_config.json"] + ["tokenizer.json"] * (not weights.has_tokenizer(folder))
        wanted += ["chat_template.jinja"] * ("tokenizer_config.json" in names and lacks_template(folder))
        wanted += ["generation_config.json"] * ("num_mel_bins" in settings)
    # Nearly every text model that is published without a head is a sentence-transformers model.
    headless = reads_text and head.endswith("Model") and not head.endswith("LMHeadModel")
    if repo_id.startswith("sentence-transformers/"):
        wanted += ["modules.json", "sentence_bert_config.json"]
    elif headless or _has_recipe(folder):
        wanted.append("modules.json")
    wanted += _module_files(folder, None)
    wanted += weights.checkpoint_files(names, folder) or ["model.safetensors"]
    if not (folder / "model.safetensors.index.json").exists() and any("-of-0" in name for name in wanted):
        wanted.append("model.safetensors.index.json")
    gaps = [name for name in dict.fromkeys(wanted) if name not in names and not absent(name)]
    return gaps if weights.has_weights(names) else gaps or ["its weights"]


def probably_missing(folder: Path, absent: Callable[[str], bool]) -> list[str]:
    """Files that transformers saves with most language models, and that this snapshot lacks."""
    if (folder / ".gitattributes").exists():  # no loader reads it, so the whole repository was fetched
        return []
    settings = read_settings(folder / "config.json")
    saved_by = tuple(map(int, re.findall(r"\d+", str(settings.get("transformers_version")))[:2]))
    usual = ["generation_config.json"] * (saved_by >= (4, 26) and "quantization" not in settings)
    usual += ["chat_template.jinja"] * (saved_by >= (4, 52) and not _has_template(folder))
    return [name for name in usual if _generates(folder) and not (folder / name).exists() and not absent(name)]


def check_folder(folder: Path) -> None:
    """Refuses an incomplete copy that would load, but give other results than the original."""
    cure = "Copy it from the model's repository, or download the model again."
    if links := _dangling(folder):
        raise LoadError(f"{folder / links[0]} is a link to a file that is not there. {cure}")
    missing = ["modules.json"] if _has_recipe(folder) else []
    for name in [*missing, *_module_files(folder, None)]:
        if not (folder / name).exists():
            raise LoadError(f"{folder} lacks {name}, which says how its vectors are made. {cure}")


def lacks_template(folder: Path) -> bool:
    """Whether this is a chat model, by its end token, that has no chat template."""
    if not (_generates(folder) or (folder / GENAI_CONFIG).exists()) or _has_template(folder):
        return False
    if end := read_settings(folder / "tokenizer_config.json").get("eos_token"):
        return (end.get("content") if isinstance(end, dict) else end) in _ENDS_A_TURN
    ids = weights.declared_end_ids(weights.text_settings(folder).get("eos_token_id"))
    added = read_settings(folder / "tokenizer.json").get("added_tokens") or []
    return any(token.get("id") in ids and token.get("content") in _ENDS_A_TURN for token in added)


def missing_code(folder: Path) -> list[str]:
    return [name for name in code_files(folder) if not (folder / name).exists()]


def _architecture(settings: dict[str, Any]) -> str:
    return str((settings.get("architectures") or [""])[0])


def _parent(name: str) -> str:
    return name.rpartition("/")[0]


def _generates(folder: Path) -> bool:
    settings = read_settings(folder / "config.json")
    causal = _architecture(settings).endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
    return causal and not settings.get("is_encoder_decoder") and not (folder / "modules.json").exists()


def _has_template(folder: Path) -> bool:
    files = (*_TEMPLATES, "additional_chat_templates")
    inside = (read_settings(folder / name) for name in ("tokenizer_config.json", "processor_config.json"))
    return any((folder / name).exists() for name in files) or any(each.get("chat_template") for each in inside)


def _has_recipe(folder: Path) -> bool:
    return (folder / "sentence_bert_config.json").exists() or any(folder.glob("[0-9]*_Pooling/config.json"))


def _dangling(folder: Path) -> list[str]:
    gone = [entry.name for entry in folder.iterdir() if not entry.exists()]
    return sorted(name for name in gone if _SETTINGS.fullmatch(name) or weights.has_weights([name]))


def _module_files(folder: Path, listed: list[str] | None) -> list[str]:
    """The files of the sentence-transformers modules that nbkit runs."""
    if not (folder / "modules.json").is_file():
        return []
    names = []
    for kind, path in modules(folder):
        if kind in ("Pooling", "Dense"):
            names.append(f"{path.name}/config.json")
        if kind == "Dense":
            safe, pickled = f"{path.name}/model.safetensors", f"{path.name}/pytorch_model.bin"
            offered = [name for name in (safe, pickled) if name in (listed or ()) or (folder / name).exists()]
            names.append(offered[0] if offered else safe)
    return names


def modules(folder: Path) -> list[tuple[str, Path]]:
    """The kind and the folder of each module of a sentence-transformers model."""
    try:
        listed = json.loads(read_bytes(folder / "modules.json", "model"))
        return [(module["type"].rpartition(".")[2], folder / Path(module["path"]).name) for module in listed]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise LoadError(f"{folder / 'modules.json'} is damaged. Download it again.") from None


def code_files(folder: Path) -> list[str]:
    """The Python files that a model's settings name, and those that they import."""
    settings = [read_settings(folder / name) for name in ("config.json", "tokenizer_config.json", *_PREPROCESSORS)]
    classes = json.dumps([each.get("auto_map") for each in settings])
    names = [f"{module}.py" for module in dict.fromkeys(re.findall(r'"(\w+)\.\w+"', classes))]
    names += filter(None, [settings[0].get("model_file")])  # MLX's way
    for name in names:
        if (folder / name).is_file():
            imported = re.findall(r"^\s*from\s+\.(\w+)\s+import", read_text(folder / name, "model"), re.MULTILINE)
            names += [file for module in dict.fromkeys(imported) if (file := f"{module}.py") not in names]
    return names
