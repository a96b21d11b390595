"""Where a model is: on the hub, on disk, in memory or behind a URL."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nbkit.backends.hub import HubRepo
from nbkit.backends.weights import check_weights, files_to_load, has_weights
from nbkit.core import checks
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.core.files import user_path

GENAI_CONFIG = "genai_config.json"
_READY_MADE = {".gguf": "llama_cpp", GENAI_CONFIG: "onnx", ".sbs": "gemma_cpp"}
_HUB_ID = re.compile(r"(?P<repo>(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?::(?P<variant>[\w./-]+))?", re.ASCII)


@dataclass(frozen=True)
class Source:
    """One of `repo`, `path`, `url` and `model` is set. `variant` is what follows the colon in `repo:Q4_K_M`."""

    name: str
    repo: HubRepo | None = None
    path: Path | None = None
    url: str | None = None
    model: Any = None
    tokenizer: Any = None
    variant: str | None = None
    trust_remote_code: bool = False

    @property
    def revision(self) -> str | None:
        return self.repo.commit if self.repo else None

    def ready_made_for(self) -> str | None:
        """The backend whose own files this source holds, if it has no plain weights."""
        single = self.path is not None and self.path.is_file()
        for names in [[self.name]] if single else self.listings():
            if has_weights(names):
                break
            for ending, backend in _READY_MADE.items():
                if any(name.lower().endswith(ending) for name in names):
                    return backend
        return "llama_cpp" if single else None

    def listings(self) -> Iterator[list[str]]:
        """The files that are at hand, and then, only if the caller goes on, those on the hub."""
        if self.repo is not None:
            yield self.repo.cached_files()
            yield self.repo.files()
        elif self.path is not None and self.path.is_dir():
            nested = [entry for depth in ("*/", "*/*/") for entry in self.path.glob(depth + GENAI_CONFIG)]
            yield sorted(entry.relative_to(self.path).as_posix() for entry in [*self.path.iterdir(), *nested])

    def fetch(self, names: list[str]) -> Path:
        """The folder that holds these files."""
        if self.repo is not None:
            return self.repo.fetch(names)
        assert self.path is not None
        return self.path

    @cached_property
    def folder(self) -> Path:
        """A folder with the model's config, tokenizer and checked weights, downloaded if need be."""
        if self.url or (self.path is not None and self.path.is_file()):
            raise LoadError(f"{self.name} is not a model's folder, which this backend needs. Leave out backend.")
        folder = self.path if self.repo is None else self.repo.complete_snapshot(self.trust_remote_code)
        if folder is None:
            assert self.repo is not None
            names = self.repo.files()
            self._require_weights(names)
            folder = self.repo.fetch(files_to_load(names, self.trust_remote_code))
        self._require_weights([entry.name for entry in folder.iterdir()])
        check_weights(folder)
        return folder

    def _require_weights(self, names: list[str]) -> None:
        if "config.json" in names and has_weights(names):
            return
        if backend := self.ready_made_for():
            raise LoadError(f"{self.name} holds files that only the {backend} backend reads. Leave out backend.")
        missing = "weights (.safetensors)" if "config.json" in names else "config.json"
        raise LoadError(f"{self.name} has no {missing}. Name a model's own repository or folder.")


def find_source(given: object, tokenizer: object, config: ModelConfig) -> Source:
    if hasattr(given, "forward") and hasattr(given, "config"):
        if not any(hasattr(tokenizer, name) for name in ("convert_ids_to_tokens", "tokenizer", "preprocess")):
            checks.refuse("For a model in memory, tokenizer", "its transformers tokenizer or processor", tokenizer)
        name = getattr(given, "name_or_path", "") or type(given).__name__
        return Source(name, model=given, tokenizer=tokenizer)
    if not isinstance(given, (str, os.PathLike)) or not str(given).strip():
        checks.refuse("The source", "a hub id, a folder, a file, a URL or a transformers model", given)
    if tokenizer is not None:
        raise InputError("tokenizer goes with a model in memory. Leave it out, and the model's own is used.")
    name = os.fspath(given)
    if re.match("https?://", name, re.IGNORECASE):
        if re.search("[@?#]", name):  # not shown, since it may hold a secret
            raise InputError("The URL has a password or a query in it. Put a key in the environment: NBKIT_API_KEY.")
        return Source(name, url=name)
    folder, _, variant = name.rpartition(":")
    if os.path.exists(path := user_path(name)):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return _on_disk(name, path, None, config)
    if len(folder) > 1 and os.path.isdir(path := user_path(folder)):  # noqa: PTH112
        return _on_disk(name, path, variant, config)
    match = _HUB_ID.fullmatch(name) if isinstance(given, str) else None
    if match is None or match["repo"].lower().endswith((".gguf", ".safetensors", ".sbs")):
        raise LoadError(
            f"There is no file or folder {name[:300]}, and it is not a hub id like owner/model. Check the spelling."
        )
    repo = HubRepo(match["repo"], config.revision)
    return Source(name, repo=repo, variant=match["variant"], trust_remote_code=config.trust_remote_code)


def _on_disk(name: str, path: Path, variant: str | None, config: ModelConfig) -> Source:
    if config.revision is not None:
        raise InputError(f"revision is for hub models, and {name} is on disk. Leave it out.")
    if path.is_file() and path.suffix in (".safetensors", ".json"):
        raise LoadError(f"{name} is one part of a model. Name its folder instead.")
    return Source(name, path=path.absolute(), variant=variant, trust_remote_code=config.trust_remote_code)
