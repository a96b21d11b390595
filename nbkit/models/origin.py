"""Where a model came from, as it was when it was loaded: enough to know it again, or to load it elsewhere."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nbkit.core import progress
from nbkit.core.config import ModelConfig
from nbkit.core.files import user_path
from nbkit.core.options import derive
from nbkit.core.templates.chat_template import template_text
from nbkit.engines import registry
from nbkit.engines.spec import EngineSpec
from nbkit.sources.source import Source, on_disk

_WEIGHTS = (".safetensors", ".bin", ".onnx", ".data", ".npz")
_ENDINGS = (*_WEIGHTS, "config.json", "tokenizer.json", "vocab.json", "merges.txt", ".jinja", ".model", ".spm")
_FURTHER = ("tokens.json", "tokens_map.json", "template.json", "tekken.json", "vocab.txt", ".tiktoken", ".onnx_data")
_IN_MEMORY = object()
_BLOCK = 1 << 22
_Stamps = list[tuple[Path, int, int]]


def self_contained(config: ModelConfig) -> ModelConfig:
    """`config` with its template's text and its projector's absolute path, so that it means the same later.

    It has no draft model, which changes no answer, and is of no use to the batches of Ray's workers.
    """
    template = template_text(config.chat_template) if config.chat_template else None
    projector = user_path(config.projector).absolute() if config.projector else None
    return derive(config, chat_template=template, projector=projector, draft_model=None)


class Origin:
    """Making one reads no weights. `config` must be `self_contained`.

    `source` has its path made absolute, and is `None` for a model in memory.
    """

    def __init__(self, given: object, source: Source, spec: EngineSpec, config: ModelConfig) -> None:
        self.config, self.spec = config, spec
        self.found = replace(source, model=None if source.model is None else _IN_MEMORY, tokenizer=None)
        """The source, without its hold on a model in memory."""
        self.template = config.chat_template or getattr(source.tokenizer, "chat_template", None)
        self._model = spec.in_memory(source) if spec.in_memory and source.kind == "memory" else None
        name = os.fspath(given) if isinstance(given, (str, os.PathLike)) else None
        self._path, variant = (None, None) if name is None else on_disk(name)
        self._variant = "" if variant is None else f":{variant}"
        self.source = f"{self._path}{self._variant}" if self._path else name
        self.in_memory, self.on_disk = self._model is not None, self._path is not None
        self._stamps = self._stamp()

    def changed(self) -> bool:
        """Whether its files are no longer those that were loaded."""
        return self._stamp() != self._stamps

    def files(self) -> list[Path]:
        """The files on disk that it is known by."""
        return [path for stamps in self._stamps for path, _, _ in stamps]

    def weights(self) -> list[str | None]:
        """Names the weights: those on disk or in memory by their content, and others by their address."""
        content = (self._model and self._model.weights()) or self._digests[0]
        return [self._variant if self._path else self.source, content]

    def surroundings(self) -> dict[str, object]:
        """What else its answers depend on, by name. A model in memory is read as it is now."""
        own = (self._model and self._model.settings()) or {"the model's other files": self._digests[1]}
        return {"the chat template": self.template, "engine_args": self.config.engine_args, **own}

    def _stamp(self) -> tuple[_Stamps, _Stamps]:
        """The path, size and time of each file: those in `_ENDINGS`, and those in `_FURTHER`."""
        main: _Stamps = []
        further: _Stamps = []
        for place in (Path(path) for path in (self._path, self.config.projector) if path):
            with suppress(OSError):
                main += _stamped(_files_in(place, (*_ENDINGS, *registry.ready_made())))
            with suppress(OSError):
                endings = (*_FURTHER, ".py") if self.config.trust_remote_code else _FURTHER
                readers = (spec for spec in registry.ENGINES if place.name.lower().endswith(spec.ready_made))
                reader = next(readers, self.spec)
                further += _stamped(_files_in(place, endings) if place.is_dir() else reader.files_beside(place))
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


def _files_in(place: Path, endings: tuple[str, ...]) -> list[Path]:
    if not place.is_dir():
        return [place]
    nested = [entry.parent for depth in ("*/", "*/*/") for entry in place.glob(f"{depth}genai_config.json")]
    files = [file for folder in (place, *nested) for file in folder.iterdir()]
    return sorted(file for file in files if file.name.lower().endswith(endings) and file.is_file())
