"""The files of a model in the hub's layout, and checks that they are whole."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nbkit.core import machine
from nbkit.core.errors import LoadError
from nbkit.core.files import read_text

_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
# The modules of a sentence-transformers model, such as 1_Pooling.
_MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
_PREPROCESSORS = ("preprocessor_config.json", "processor_config.json")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.txt", "vocab.json", "spiece.model", "tiktoken.model")


def weight_files(names: Iterable[str]) -> list[str]:
    """Safetensors if there are any. `consolidated` files repeat the same weights in another layout."""
    top = sorted(name for name in names if "/" not in name)
    safetensors = [name for name in top if name.endswith(".safetensors") and not name.startswith("consolidated")]
    return safetensors or [name for name in top if name.startswith("pytorch_model") and name.endswith(".bin")]


def has_weights(names: Iterable[str]) -> bool:
    return bool(weight_files(names))


def files_to_load(names: list[str], with_code: bool) -> list[str]:
    """Weights come last, so a snapshot that has them all has the rest too."""
    endings = (*_SMALL_FILES, ".py") if with_code else _SMALL_FILES
    small = [name for name in names if "/" not in name and name.endswith(endings)]
    return small + [name for name in names if _MODULE_FILE.fullmatch(name)] + weight_files(names)


def is_complete(folder: Path, with_code: bool) -> bool:
    names = {entry.name for entry in folder.iterdir() if entry.exists()}
    if with_code and not any(name.endswith(".py") for name in names):
        return False
    if "config.json" not in names or not has_weights(names) or _missing_shards(folder):
        return False
    if "modules.json" in names and not any(folder.glob("*_Pooling/config.json")):
        return False
    settings = read_settings(folder / "config.json")
    if "architecture" in settings:  # timm keeps everything in config.json
        return True
    reads_text = "vocab_size" in settings or "text_config" in settings or not names.intersection(_PREPROCESSORS)
    if "vision_config" in settings and not names.intersection(_PREPROCESSORS):
        return False
    return has_tokenizer(folder) or not reads_text


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZERS)


def check_weights(folder: Path) -> None:
    if missing := _missing_shards(folder):
        raise LoadError(f"{folder} lacks {missing[0]}, which is part of its weights. Download the model again.")
    for path in _weight_paths(folder):
        refuse_pointer(path)
    parameter_count(folder)


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise LoadError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in _weight_paths(folder))


def parameter_count(folder: Path) -> int:
    from safetensors import SafetensorError, safe_open

    count = 0
    for path in _weight_paths(folder):
        if path.suffix != ".safetensors":
            count += path.stat().st_size // 2  # a pickle does not say; 16 bits is the usual case
            continue
        try:
            with safe_open(path, "numpy") as tensors:
                count += sum(math.prod(tensors.get_slice(key).get_shape()) for key in tensors.keys())  # noqa: SIM118
        except SafetensorError as error:
            raise LoadError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    return count


def cache_values_per_token(settings: Mapping[str, Any]) -> int:
    """An estimate of the keys and values that one token adds to the cache, from a model's config."""

    def setting(*names: str) -> int:
        return next((value for name in names if isinstance(value := settings.get(name), int)), 0)

    heads = setting("num_attention_heads", "n_head")
    width = setting("head_dim") or setting("hidden_size", "n_embd") // max(heads, 1)
    return 2 * setting("num_hidden_layers", "n_layer") * (setting("num_key_value_heads") or heads) * width


def read_settings(path: Path) -> dict[str, Any]:
    """One of a model's JSON files; empty if it has none of that name."""
    if not path.exists():
        return {}
    try:
        return dict(json.loads(read_text(path, "model")))
    except (TypeError, ValueError) as error:
        raise LoadError(f"{path} is not valid JSON ({error}). Download it again.") from None


def text_settings(folder: Path) -> dict[str, Any]:
    """config.json, with the settings of a multimodal model's language part laid over it."""
    settings = read_settings(folder / "config.json")
    return {**settings, **(settings.get("text_config") or {})}


def declared_end_ids(*declared: int | Iterable[int] | None) -> frozenset[int]:
    """Each `eos_token_id` may be one id, a list or nothing."""
    listed = ([ids] if isinstance(ids, int) else ids or [] for ids in declared)
    return frozenset(token for ids in listed for token in ids if token >= 0)


def folder_end_ids(folder: Path) -> frozenset[int]:
    names = ("config.json", "generation_config.json")
    declared = declared_end_ids(*(read_settings(folder / name).get("eos_token_id") for name in names))
    tokenizer = read_settings(folder / "tokenizer_config.json")
    added = tokenizer.get("added_tokens_decoder", {}).items()
    return declared | {int(token) for token, entry in added if entry.get("content") == tokenizer.get("eos_token")}


def refuse_remote_code(name: str) -> LoadError:
    return LoadError(
        f"{name} comes with Python code of its own, which would run on this machine. "
        "If you trust its authors, pass trust_remote_code=True (--trust-remote-code)."
    )


def _weight_paths(folder: Path) -> list[Path]:
    return [folder / name for name in weight_files(entry.name for entry in folder.iterdir())]


def _missing_shards(folder: Path) -> list[str]:
    paths = _weight_paths(folder)
    index = "model.safetensors.index.json" if paths and paths[0].suffix != ".bin" else "pytorch_model.bin.index.json"
    if (folder / "model.safetensors").exists():
        return []
    shards = set(read_settings(folder / index).get("weight_map", {}).values())
    return sorted(shard for shard in shards if not (folder / shard).exists())


def require_room(size: int, free: int) -> None:
    if size > free:
        raise LoadError(
            f"This model needs about {machine.size_text(size)}, and {machine.size_text(free)} is free. "
            "Unload another model. To try anyway, pass check_memory=False (--no-check-memory)."
        )
