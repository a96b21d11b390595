"""An adapter's files: finding them, knowing them by their content, and refusing the kinds that nbkit cannot run."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from nbkit.core import checks, progress
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.sources import required_files
from nbkit.sources.required_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from nbkit.sources.source import Source, find_source, on_disk
from nbkit.sources.tensors import TensorFile, Unpickle
from nbkit.sources.weights import read_settings

Format = Literal["peft", "mlx", "gguf"]
MERGE = "Merge it with peft's merge_and_unload(), save that and the tokenizer in a new folder, and load that."
TABLE = re.compile(r"(^|\.)(embed_tokens|embed_in|embed_out|embeddings|word_embeddings|wte|lm_head)\.")
"""In the name of a tensor of the embedding or the unembedding."""
_LOW_RANK = re.compile(r"\.lora_([AB]\.weight|embedding_[AB]|[ab])$")
_SPARE = re.compile(r"\.(original_module|modules_to_save)\.")
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # values of init_lora_weights
_UNSUPPORTED = {
    "alora_invocation_tokens": "activated LoRA, which is on for only a part of a text",
    "layer_replication": "layer_replication, which adds blocks to the model",
    "arrow_config": "Arrow, which routes between several adapters",
    "kasa_config": "KaSA, which changes the base's own weights",
}
_BLOCK = 1 << 22


@dataclass(frozen=True, eq=False)
class AdapterFiles:
    """`address` and `revision` find it again, from any folder. A GGUF file has no `settings`."""

    name: str
    address: str
    revision: str | None
    format: Format
    weights: Path
    settings: dict[str, Any]
    unpickle: Unpickle | None = None

    def tensors(self) -> TensorFile:
        """Not kept, since that of a pickle holds all of its weights."""
        stored = TensorFile(self.weights, self.unpickle)
        # After a resize, peft saves an embedding in `modules_to_save` under two more names, and reads neither.
        for name in list(stored.shapes):
            if (plain := _SPARE.sub(".", name)) != name and plain in stored.shapes:
                del stored.shapes[name]
        return stored

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Raises if the file is whole, but has no weights."""
        if self.format == "gguf":
            return {}
        shapes = self.tensors().shapes
        if not shapes or any(0 in shape for shape in shapes.values()):
            raise LoadError(
                f"The adapter {self.name} was saved without its weights, as happens when DeepSpeed or FSDP has split "
                "them over processes. Gather them and save it again, as Trainer.save_model does."
            )
        return shapes

    @cached_property
    def digest(self) -> str:
        """Of all that decides its answers: its weights, its settings, and any tokenizer and template."""
        beside = [] if self.format == "gguf" else [ADAPTER_CONFIG, *_text_files(_names_in(self.weights.parent))]
        files = [self.weights, *(self.weights.with_name(name) for name in beside)]
        digest, done, total = hashlib.sha256(), 0, sum(path.stat().st_size for path in files)
        for path in files:
            with path.open("rb") as file:
                while block := file.read(_BLOCK):
                    digest.update(block)
                    if (done := done + len(block)) > 16 * _BLOCK:
                        progress.report(progress.Progress(f"Reading {self.name}", done, total, "bytes"))
        return digest.hexdigest()

    @property
    def base(self) -> str | None:
        """The hub id or path that it was trained on, as its folder records it."""
        named = self.settings.get("model" if self.format == "mlx" else "base_model_name_or_path")
        return named.strip() or None if isinstance(named, str) else None

    def is_copy(self, name: str) -> bool:
        """Whether this tensor is one of the base's own. peft saves the embeddings that it has adapted."""
        return name.endswith(".base_layer.weight") and bool(TABLE.search(name))

    def beyond_low_rank(self) -> str | None:
        """What it has besides pairs of matrices, in words. That can be neither scaled nor added up."""
        for name in self.shapes:
            if not (_LOW_RANK.search(name) or self.is_copy(name) or name.endswith(".lora_B.bias")):
                dora = "lora_magnitude_vector" in name or name.endswith(".m")
                return "DoRA's magnitudes" if dora else f"weights that replace the base's ({short_name(name)})"
        return None

    def table_rows(self) -> int | None:
        """The tokens that its own embedding or unembedding has rows for, if it has one."""
        own = (
            shape for name, shape in self.shapes.items() if TABLE.search(name) and not re.search("lora_|_delta", name)
        )
        return max((shape[0] for shape in own if len(shape) == 2), default=None)


def short_name(tensor: str) -> str:
    return tensor.removeprefix("base_model.model.")


def find_adapter(given: object, revision: str | None = None) -> AdapterFiles:
    """From a folder, a GGUF file, a hub id, or a folder or hub id with a file or subfolder after a colon."""
    if not isinstance(given, (str, os.PathLike)) or not str(given).strip():
        checks.refuse("The adapter", "a LoRA's folder, hub id or GGUF file (use save_pretrained first)", given)
    path = on_disk(os.fspath(given))[0]
    if path is not None and path.is_file() and path.name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS):
        given = path.parent
    source = find_source(given, None, ModelConfig(revision=revision))
    if source.url:
        raise InputError("An adapter is a folder, a hub id or a GGUF file, not a URL. Download it, and name that.")
    try:
        return _files_of(source)
    except OSError as error:
        raise LoadError(f"Cannot read the adapter {source.name}: {error.strerror}. Check its files.") from None


def require_lora(name: str, settings: dict[str, Any]) -> None:
    """Refuse, by its config alone, an adapter that no engine runs."""
    if _is_mlx(settings):
        if settings.get("fine_tune_type", "lora") not in ("lora", "dora"):
            raise LoadError(f"{name} is a full fine-tune, not a LoRA. Run mlx_lm.fuse, and load what it saves.")
        return
    if (kind := str(settings.get("peft_type") or "unknown")) != "LORA":
        prompts = "num_virtual_tokens" in settings or "TUNING" in kind or "PROMPT" in kind
        cure = "It adds tokens of its own, so it cannot be merged: run it with the peft library." if prompts else MERGE
        raise LoadError(f"{name} holds a PEFT adapter ({kind}), and nbkit applies only LoRA. {cure}")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise LoadError(f"{name} was trained for {settings['task_type']}, not to generate text. {MERGE}")
    for key, what in _UNSUPPORTED.items():
        if settings.get(key):
            raise LoadError(f"{name} uses {what}. nbkit cannot apply that: run it with the peft library.")
    if (start := settings.get("init_lora_weights")) not in _KEEP_THE_BASE:
        raise LoadError(
            f"{name} was initialized with {start}, which changes the base's own weights. Save it as a plain LoRA, with "
            f"save_pretrained(path_initial_model_for_weight_conversion=...). Or: {MERGE}"
        )


def _files_of(source: Source) -> AdapterFiles:
    if source.path is not None and source.is_file:
        return AdapterFiles(source.path.stem, str(source.path), None, "gguf", source.path, {})
    inner = (source.variant or "").strip("/")
    if source.path is not None and inner:
        return _files_of(Source(source.name, path=source.path / inner))
    if repo := source.repo:
        listed = repo.files_if_known() or repo.cached_files() or repo.files()
    else:
        listed = _names_in(source.path or Path())
    prefix = f"{inner}/" * bool(inner)
    names = [name.removeprefix(prefix) for name in listed if name.startswith(prefix)]
    address = str(source.path or source.name)
    if ADAPTER_CONFIG not in names:
        path = source.fetch([chosen := _only_gguf(source, listed, inner)]) / chosen
        return AdapterFiles(path.stem, address, source.revision, "gguf", path, {})
    settings = read_settings(source.fetch([prefix + ADAPTER_CONFIG]) / inner / ADAPTER_CONFIG)
    require_lora(source.name, settings)
    wanted = ADAPTER_WEIGHTS[2:] if _is_mlx(settings) else ADAPTER_WEIGHTS[:2]
    if (weights := next((name for name in wanted if name in names), None)) is None:
        raise LoadError(f"{source.name} has {ADAPTER_CONFIG}, but no {wanted[0]}. Save or download the adapter again.")
    folder = source.fetch([prefix + name for name in (*_text_files(names), weights)]) / inner
    name = Path(os.path.normpath(address)).name
    return AdapterFiles(
        name, address, source.revision, "mlx" if _is_mlx(settings) else "peft", folder / weights, settings
    )


def _only_gguf(source: Source, listed: list[str], wanted: str) -> str:
    files = [name for name in listed if name.lower().endswith(".gguf")]
    chosen = [wanted] if wanted in files else [name for name in files if wanted.lower() in name.lower()]
    if len(chosen) == 1:
        return chosen[0]
    below = [name.rpartition("/")[0] for name in listed if name.endswith(f"/{ADAPTER_CONFIG}")]
    below += sorted(each.parent.name for each in source.path.glob(f"*/{ADAPTER_CONFIG}")) if source.path else []
    if choices := [*below, *files]:
        raise LoadError(f"{source.name} is not one adapter. After a colon, name one of: {', '.join(choices[:12])}.")
    raise LoadError(
        f"{source.name} has no {ADAPTER_CONFIG} and no GGUF file, so it is not an adapter. "
        "Name the folder that save_pretrained wrote; or, for a whole model, use nbkit.load."
    )


def _is_mlx(settings: dict[str, Any]) -> bool:
    return "peft_type" not in settings and bool(settings.keys() & {"lora_parameters", "fine_tune_type"})


def _names_in(folder: Path) -> list[str]:
    return sorted(entry.name for entry in folder.iterdir())


def _text_files(names: list[str]) -> list[str]:
    return sorted(name for name in names if "/" not in name and required_files.is_tokenizer_file(name))
