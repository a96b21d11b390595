"""Where a model came from, as it was when it was loaded: enough to know it again, or to load it elsewhere."""

from __future__ import annotations

import hashlib
import os
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nbkit.core import progress
from nbkit.core.chat_template import template_text
from nbkit.core.config import ModelConfig
from nbkit.core.files import user_path

_WEIGHTS = (".safetensors", ".bin", ".gguf", ".onnx", ".data", ".sbs", ".npz")
_ENDINGS = (*_WEIGHTS, "config.json", "tokenizer.json", "vocab.json", "merges.txt", ".jinja", ".model", ".spm")
_BLOCK = 1 << 22


class Origin:
    """Making one reads no weights. `source` has its path made absolute, and is `None` for a model in memory."""

    def __init__(self, source: Any, tokenizer: Any, config: ModelConfig) -> None:
        template = template_text(config.chat_template) if config.chat_template else None
        projector = user_path(config.projector).absolute() if config.projector else None
        self.config = replace(config, chat_template=template, projector=projector)
        self.source: str | None = None
        self._path: Path | None = None
        self._variant = ""
        self._in_memory = weakref.ref(source) if hasattr(source, "state_dict") else None
        self._template = template or getattr(tokenizer, "chat_template", None)
        if isinstance(source, (str, os.PathLike)):
            self.source = name = os.fspath(source)
            folder, _, variant = name.rpartition(":")
            if os.path.exists(path := user_path(name)):  # noqa: PTH110 (Path.exists raises on a name that is too long)
                self._path = path.absolute()
            elif len(folder) > 1 and os.path.isdir(path := user_path(folder)):  # noqa: PTH112
                self._path, self._variant = path.absolute(), f":{variant}"
        if self._path:
            self.source = f"{self._path}{self._variant}"
        self._stamps = self._stamp()

    @property
    def on_disk(self) -> bool:
        return self._path is not None

    def changed(self) -> bool:
        """Whether its files are no longer those that were loaded."""
        return self._stamp() != self._stamps

    def fingerprint(self) -> list[object]:
        """Names the weights: those on disk or in memory by their content, and others by their address."""
        model = self._in_memory and self._in_memory()
        weights = self._files_digest if model is None else _tensors_digest(model)
        return [self._variant if self._path else self.source, weights, self._template, self.config.engine_args]

    def _stamp(self) -> list[tuple[Path, int, int]]:
        places = [Path(path) for path in (self._path, self.config.projector) if path]
        stamps = []
        for place in places:
            with suppress(OSError):
                stamps += [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in _files_in(place)]
        return stamps

    @cached_property
    def _files_digest(self) -> str:
        digest, done, total = hashlib.sha256(), 0, sum(size for _, size, _ in self._stamps)
        with suppress(OSError):
            for path, _, _ in self._stamps:
                with path.open("rb") as file:
                    while block := file.read(_BLOCK):
                        digest.update(block)
                        done += len(block)
                        progress.report(progress.Progress("Identifying the model", done, total, "bytes"))
        # Files that were replaced since say nothing of the model that is running.
        return repr(self._stamps) if done != total or self.changed() else digest.hexdigest()


def _files_in(place: Path) -> list[Path]:
    if not place.is_dir():
        return [place]
    nested = [entry.parent for depth in ("*/", "*/*/") for entry in place.glob(f"{depth}genai_config.json")]
    files = [file for folder in (place, *nested) for file in folder.iterdir()]
    return sorted(file for file in files if file.name.lower().endswith(_ENDINGS) and file.is_file())


def _tensors_digest(model: Any) -> str:
    """Read anew each time, since training changes them in place."""
    digest = hashlib.sha256()
    tensors = [value for value in model.state_dict().values() if hasattr(value, "detach") and not value.is_meta]
    for done, tensor in enumerate(tensors):
        progress.report(progress.Progress("Identifying the model", done, len(tensors)))
        for block in tensor.detach().flatten().split(_BLOCK):
            digest.update(block.float().cpu().numpy().tobytes())
    return digest.hexdigest()
