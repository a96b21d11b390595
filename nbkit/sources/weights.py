"""The files of a model in the hub's layout, and checks that they are whole."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from nbkit.core import machine
from nbkit.core.errors import LoadError
from nbkit.core.files import read_bytes

_TOKENIZERS = ("tokenizer.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")
# In the order that transformers looks for them.
_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARD = re.compile(r"(model|pytorch_model)-(\d+)-of-(\d+)\.(safetensors|bin)")


def weight_files(names: Iterable[str]) -> list[str]:
    """One set of weights, by their names. `consolidated` files repeat them in another layout."""
    top = sorted(name for name in names if "/" not in name and not re.match(r"consolidated|(\d+_)?adapter", name))
    safetensors = [name for name in top if name.endswith(".safetensors")]
    pickles = [name for name in top if name.startswith("pytorch_model") and name.endswith(".bin")]
    for files in (safetensors, pickles):
        if usual := [name for name in files if name in _CHECKPOINTS] or list(filter(_SHARD.fullmatch, files)):
            return usual
    return safetensors or pickles


def has_weights(names: Iterable[str]) -> bool:
    return bool(weight_files(names))


def checkpoint_files(names: Collection[str], folder: Path | None) -> list[str]:
    """The weights that transformers would load, after their index. Only the index, until that is downloaded."""
    named = read_settings(folder / "config.json").get("transformers_weights", "") if folder else ""
    first = next((name for name in (named, *_CHECKPOINTS) if name in names), None)
    if first is None:
        files = weight_files(names)
        if not (shard := _SHARD.fullmatch(files[0]) if files else None):
            return files
        parts = range(1, int(shard[3]) + 1) if int(shard[2]) else range(0)  # a few count from 0
        return sorted({*files, *(f"{shard[1]}-{part:0{len(shard[2])}}-of-{shard[3]}.{shard[4]}" for part in parts)})
    if folder is None or not first.endswith(".index.json"):
        return [first]
    shards = sorted(set(read_settings(folder / first).get("weight_map", {}).values()))
    others = [name for name in names if name.endswith(".safetensors") and _SHARD.fullmatch(name)]
    if shards and others and set(shards).isdisjoint(names):  # some converters copy the index that they began with
        return checkpoint_files(others, None)
    return [first, *shards]


def has_tokenizer(folder: Path) -> bool:
    byte_pairs = (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    return byte_pairs or any(path.exists() for pattern in _TOKENIZERS for path in folder.glob(pattern))


def check_weights(folder: Path) -> None:
    for path in weight_paths(folder):
        if not path.exists():
            raise LoadError(f"{folder} lacks {path.name}, which is part of its weights. Download the model again.")
        refuse_pointer(path)
    parameter_count(folder)


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise LoadError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in weight_paths(folder))


def parameter_count(folder: Path) -> int:
    from safetensors import SafetensorError, safe_open

    count = 0
    for path in weight_paths(folder):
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
        return dict(json.loads(read_bytes(path, "model")))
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


def weight_paths(folder: Path) -> list[Path]:
    names = checkpoint_files([entry.name for entry in folder.iterdir() if entry.exists()], folder)
    return [folder / name for name in names if not name.endswith(".index.json")]


def require_room(size: int, free: int) -> None:
    if size > free:
        raise LoadError(
            f"This model needs about {machine.size_text(size)}, and {machine.size_text(free)} is free. "
            "Unload another model. To try anyway, pass check_memory=False (--no-check-memory)."
        )
