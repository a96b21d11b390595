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

from nbkit.backends.hf import state
from nbkit.backends.llamacpp.files import pick, projector_for
from nbkit.core import progress
from nbkit.core.chat_template import template_text
from nbkit.core.config import ModelConfig
from nbkit.core.files import user_path

_WEIGHTS = (".safetensors", ".bin", ".gguf", ".onnx", ".data", ".sbs", ".npz")
_ENDINGS = (*_WEIGHTS, "config.json", "tokenizer.json", "vocab.json", "merges.txt", ".jinja", ".model", ".spm")
_FURTHER = ("tokens.json", "tokens_map.json", "template.json", "tekken.json", "vocab.txt", ".tiktoken", ".onnx_data")
_BLOCK = 1 << 22
_Stamps = list[tuple[Path, int, int]]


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
        self._tokenizer = weakref.ref(tokenizer) if hasattr(tokenizer, "get_vocab") else None
        self._declared = state.generation_settings(source) if self._in_memory else None
        self.template = template or getattr(tokenizer, "chat_template", None)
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
    def in_memory(self) -> bool:
        return self._in_memory is not None

    @property
    def on_disk(self) -> bool:
        return self._path is not None

    def changed(self) -> bool:
        """Whether its files are no longer those that were loaded."""
        return self._stamp() != self._stamps

    def weights(self) -> list[str | None]:
        """Names the weights: those on disk or in memory by their content, and others by their address."""
        model = self._in_memory and self._in_memory()
        content = self._digests[0] if model is None else _tensors_digest(model)
        return [self._variant if self._path else self.source, content]

    def surroundings(self) -> dict[str, object]:
        """What else its answers depend on, by name. A model in memory is read as it is now."""
        facts: dict[str, object] = {"the chat template": self.template, "engine_args": self.config.engine_args}
        if (model := self._in_memory and self._in_memory()) is None:
            return {**facts, "the model's other files": self._digests[1]}
        tokenizer = self._tokenizer and self._tokenizer()
        return {**facts, **state.of(model, tokenizer), "the generation config": self._declared}

    def _stamp(self) -> tuple[_Stamps, _Stamps]:
        """Of the main files, and of the further ones."""
        main: _Stamps = []
        further: _Stamps = []
        for place in (Path(path) for path in (self._path, self.config.projector) if path):
            with suppress(OSError):
                main += _stamped(_files_in(place, _ENDINGS))
            with suppress(OSError):
                endings = (*_FURTHER, ".py") if self.config.trust_remote_code else _FURTHER
                further += _stamped(_files_in(place, endings) if place.is_dir() else _files_beside(place))
        return main, further

    @cached_property
    def _digests(self) -> list[str]:
        digests, done, total = [], 0, sum(size for stamps in self._stamps for _, size, _ in stamps)
        with suppress(OSError):
            for stamps in self._stamps:
                digest = hashlib.sha256()
                for path, _, _ in stamps:
                    with path.open("rb") as file:
                        while block := file.read(_BLOCK):
                            digest.update(block)
                            done += len(block)
                            progress.report(progress.Progress("Identifying the model", done, total, "bytes"))
                digests.append(digest.hexdigest())
            if not self.changed():
                return digests
        # Files that were replaced since say nothing of the model that is running.
        return [repr(stamps) for stamps in self._stamps]


def _stamped(files: list[Path]) -> _Stamps:
    return [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _files_beside(file: Path) -> list[Path]:
    """What an engine reads along with a file: its other shards, a projector, a tokenizer."""
    if file.suffix.lower() != ".gguf":
        return sorted(file.parent.glob("*.spm"))
    names = sorted(entry.name for entry in file.parent.iterdir())
    beside = [*pick(names, file.name.lower())[1:], projector_for(file.name, names)]
    return [file.with_name(name) for name in beside if name and name != file.name]


def _files_in(place: Path, endings: tuple[str, ...]) -> list[Path]:
    if not place.is_dir():
        return [place]
    nested = [entry.parent for depth in ("*/", "*/*/") for entry in place.glob(f"{depth}genai_config.json")]
    files = [file for folder in (place, *nested) for file in folder.iterdir()]
    return sorted(file for file in files if file.name.lower().endswith(endings) and file.is_file())


def _tensors_digest(model: Any) -> str:
    """Read anew each time, since training changes them in place."""
    digest = hashlib.sha256()
    tensors = [value for value in model.state_dict().values() if hasattr(value, "detach") and not value.is_meta]
    for done, tensor in enumerate(tensors):
        progress.report(progress.Progress("Identifying the model", done, len(tensors)))
        for block in tensor.detach().flatten().split(_BLOCK):
            digest.update(block.float().cpu().numpy().tobytes())
    return digest.hexdigest()
