"""Where a model is: on the hub, on disk, in memory or behind a URL."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from nbkit.core import checks
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError, cannot_store
from nbkit.core.files import cache_dir, user_path
from nbkit.core.identity import ModelInfo
from nbkit.sources import required_files
from nbkit.sources.hub import HubRepo
from nbkit.sources.required_files import ADAPTER_CONFIG, GENAI_CONFIG
from nbkit.sources.task import task_in, task_named
from nbkit.sources.weights import check_weights, checkpoint_files, has_weights, read_settings

SourceKind = Literal["files", "url", "memory"]
_SECRET_IN_URL = "The URL has a password or a query in it. Pass a key by api_key_env instead."
_HUB_ID = re.compile(r"(?P<repo>(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?::(?P<variant>[\w./-]+))?", re.ASCII)


class HoldsAdapterError(LoadError):
    """The source is an adapter, which `load` then applies to its base. With `has_model`, that lies beside it."""

    def __init__(self, message: str, has_model: bool = False) -> None:
        super().__init__(message)
        self.has_model = has_model


@dataclass
class Used:
    """What an engine has taken of a source, and so what another machine needs of it."""

    folder: bool = False
    names: set[str] = field(default_factory=set)
    conversions: dict[str, str] = field(default_factory=dict)
    """The name of each entry in the conversion cache, and its quant."""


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
    template_given: bool = False
    ready_made: Mapping[str, str] = field(default_factory=dict, hash=False)
    """How the names of engines' own model files end, and the engine that reads each."""
    without_adapter: bool = False
    """It means the model that lies beside an adapter."""
    used: Used = field(default_factory=Used, compare=False, repr=False)

    @property
    def kind(self) -> SourceKind:
        return "url" if self.url else "files" if self.model is None else "memory"

    @property
    def is_file(self) -> bool:
        return self.path is not None and self.path.is_file()

    @property
    def revision(self) -> str | None:
        return self.repo.commit if self.repo else None

    def info(self, backend: str, precision: str | None, device: str, n_ctx: int | None = None) -> ModelInfo:
        """The identity of this model, once an engine has loaded it."""
        return ModelInfo(
            source=self.name, backend=backend, precision=precision, device=device, n_ctx=n_ctx, revision=self.revision
        )

    def ready_made_for(self) -> str | None:
        """The backend whose own files this source holds, if it has no plain weights."""
        for names in [[self.name]] if self.is_file else self.listings():
            if has_weights(names):
                break
            for ending, backend in self.ready_made.items():
                if any(name.lower().endswith(ending) for name in names):
                    return backend
            if ADAPTER_CONFIG in names:
                break
        return None

    def settings(self) -> dict[str, Any]:
        """The values of its config.json, or of the config of a model in memory."""
        if self.model is None:
            return read_settings(self.folder / "config.json")
        return {**self.model.config.to_dict(), "architectures": [type(self.model).__name__]}

    def task(self) -> str:
        """What a transformers model is for, by its own files."""
        return "embed" if self.model is None and (self.folder / "modules.json").exists() else task_in(self.settings())

    def listings(self) -> Iterator[list[str]]:
        """The names of its files: first those on disk or cached, and then, if the caller goes on, those on the hub."""
        if self.repo is not None:
            yield (cached := self.repo.cached_files())
            ready_made = any(name.lower().endswith((*self.ready_made, ".onnx", ".spm")) for name in cached)
            yield self.repo.files(() if ready_made else self._missing(self.repo))
            with suppress(LoadError):
                yield self.repo.newest_files()
        elif self.path is not None and self.path.is_dir():
            nested = [entry for depth in ("*/", "*/*/") for entry in self.path.glob(depth + GENAI_CONFIG)]
            yield sorted(entry.relative_to(self.path).as_posix() for entry in [*self.path.iterdir(), *nested])

    def all_files(self) -> list[str]:
        """The hub's listing, or the local files if the hub cannot be asked."""
        return (self.repo and self.repo.files_if_known()) or next(self.listings(), [])

    def fetch(self, names: list[str], optional: Sequence[str] = ()) -> Path:
        """The folder with these files and their companions, downloaded if need be. `optional` ones may fail."""
        self.used.names.update(names)
        genai = next((name for name in names if name.rpartition("/")[2] == GENAI_CONFIG), None)
        if self.repo is not None:
            listed = self.repo.files_if_known()
            if listed is None and genai and (snapshot := self.repo.snapshot()):
                names = [*names, *required_files.usual_onnx_files(snapshot, genai, self.template_given)]
            needed, others = required_files.with_companions(
                names, sorted({*names, *(listed or self.repo.cached_files())})
            )
            folder = self.repo.fetch(needed, [*optional, *others])
            nested = required_files.nested_onnx_files(folder, genai, listed) if genai and listed else None
            return folder if nested is None else self.repo.fetch(nested)
        assert self.path is not None
        if missing := [name for name in names if not (self.path / name).exists()]:
            raise LoadError(f"{self.path} lacks {missing[0]}, which is part of the model. Download it again.")
        if genai:
            self._check_template((self.path / genai).parent)
        return self.path

    @cached_property
    def folder(self) -> Path:
        """A folder with the model's config, tokenizer and one checked set of weights, downloaded if need be."""
        if self.url or self.is_file:
            raise LoadError(f"{self.name} is not a model's folder, which this backend needs. Leave out backend.")
        if self.repo is not None:
            folder = self._whole_snapshot(self.repo)
        else:
            assert self.path is not None
            folder = self.path
            self.refuse_adapter(names := [entry.name for entry in folder.iterdir()])
            required_files.check_folder(folder)
            self._require_weights(names)
            self._check_template(folder)
        check_weights(folder)
        self.used.folder = True
        return _without_other_weights(folder)

    def _whole_snapshot(self, repo: HubRepo) -> Path:
        cached = repo.cached_files()
        listed = repo.files_if_known() if cached else None
        if listed is None:
            lacking = self._missing(repo)
            if (snapshot := repo.snapshot()) and not lacking:
                return self._offline_snapshot(repo, snapshot)
            listed = repo.files(lacking)
        self.refuse_adapter(listed)
        self._require_weights(listed)
        folder, fetched = repo.snapshot(), None
        while (wanted := required_files.model_files(listed, folder, self.trust_remote_code)) != fetched:
            if unlisted := [name for name in wanted[0] if name not in listed]:
                raise LoadError(
                    f"{self.name} lacks {unlisted[0]}, which its own files name as a part of it. "
                    "Try another revision, or tell its authors."
                )
            folder, fetched = repo.fetch(*wanted), wanted
        assert folder is not None
        return folder

    def _missing(self, repo: HubRepo) -> list[str]:
        snapshot, cached = repo.snapshot(), repo.cached_files()
        if snapshot is None or (required_files.is_adapter(cached) and not self.without_adapter):
            return []
        code = required_files.missing_code(snapshot) if self.trust_remote_code else []
        return self._needed(required_files.missing_offline(snapshot, cached, repo.repo_id, repo.is_absent) + code)

    def _needed(self, names: list[str]) -> list[str]:
        return [name for name in names if not (self.template_given and name == "chat_template.jinja")]

    def _offline_snapshot(self, repo: HubRepo, snapshot: Path) -> Path:
        """A snapshot that looks whole, though the hub cannot be asked to confirm it."""
        self.refuse_adapter(repo.cached_files())
        if doubtful := self._needed(required_files.probably_missing(snapshot, repo.is_absent)):
            raise LoadError(
                f"The cache has no {' or '.join(doubtful)} of {repo.repo_id}, and the hub cannot be asked whether the "
                "model has. Load it once with the network, which fetches whatever is missing. "
                f"If nothing is, name the folder {snapshot}."
            )
        return snapshot

    def _check_template(self, folder: Path) -> None:
        if self.template_given or not required_files.lacks_template(folder):
            return
        settings = "" if (folder / "tokenizer_config.json").exists() else "tokenizer_config.json and any "
        raise LoadError(
            f"{self.name} ends its turns like a chat model, but has no chat template. "
            f"Copy {settings}chat_template.jinja from the model's repository, or pass chat_template. "
            "If it is a base model, '{{ messages[0].content }}' is one that continues the text."
        )

    def refuse_adapter(self, names: list[str]) -> None:
        if required_files.is_adapter(names) and not self.without_adapter:
            message = f"{self.name} holds an adapter, not a whole model. Load it with nbkit.load, or merge it first."
            raise HoldsAdapterError(message, has_model="config.json" in names and has_weights(names))

    def _require_weights(self, names: list[str]) -> None:
        if "config.json" in names and has_weights(names):
            return
        if backend := self.ready_made_for():
            raise LoadError(f"{self.name} holds files that only the {backend} backend reads. Leave out backend.")
        missing = "weights (.safetensors)" if "config.json" in names else "config.json"
        raise LoadError(f"{self.name} has no {missing}. Name a model's own repository or folder.")


def _without_other_weights(folder: Path) -> Path:
    """MLX and the converters read every `model*.safetensors`, so of several sets they are shown links to one."""
    names = sorted(entry.name for entry in folder.iterdir() if entry.exists())
    own = checkpoint_files(names, folder)
    read_too = rf"model.*\.safetensors(\.index\.json)?|{ADAPTER_CONFIG}"
    if own[0].startswith("pytorch_model"):
        read_too += r"|pytorch_model.*\.bin"
    kept = [name for name in names if name in own or not re.fullmatch(read_too, name)]
    if kept == names:
        return folder
    view = cache_dir() / "links" / hashlib.sha256(repr((folder, kept)).encode()).hexdigest()[:12] / folder.name
    try:
        view.mkdir(parents=True, exist_ok=True)
        for name in kept:
            _link(view / name, folder.absolute() / name)
    except OSError as error:
        raise cannot_store(f"link to one of the sets of weights in {folder} from {view}", error) from None
    return view


def _link(link: Path, target: Path) -> None:
    with suppress(FileExistsError):
        if sys.platform != "win32":
            link.symlink_to(target)
        elif target.is_file():  # most users there may make only hard links, which go stale when a file is replaced
            link.unlink(missing_ok=True)
            link.hardlink_to(target.resolve())


def find_source(
    given: object, tokenizer: object, config: ModelConfig, ready_made: Mapping[str, str] | None = None
) -> Source:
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
            raise InputError(_SECRET_IN_URL)
        return Source(name, url=name)
    needs_no_template = config.chat_template is not None or task_named(config.task or "generate") == "embed"
    source = Source(
        name, trust_remote_code=config.trust_remote_code, template_given=needs_no_template, ready_made=ready_made or {}
    )
    path, variant = on_disk(name)
    if path is not None:
        if config.revision is not None:
            raise InputError(f"revision is for hub models, and {name} is on disk. Leave it out.")
        if path.is_file() and path.suffix in (".safetensors", ".json"):
            raise LoadError(f"{name} is one part of a model. Name its folder instead.")
        return replace(source, path=path, variant=variant)
    if "@" in name[2:].partition(":")[2] or re.search(r"\?\w+=", name):  # a mistyped URL
        raise InputError(_SECRET_IN_URL)
    match = _HUB_ID.fullmatch(name) if isinstance(given, str) else None
    if match is None or match["repo"].lower().endswith((".gguf", ".safetensors", ".sbs")):
        raise LoadError(
            f"There is no file or folder {name[:300]}, and it is not a hub id like owner/model. Check the spelling."
        )
    return replace(source, repo=HubRepo(match["repo"], config.revision), variant=match["variant"])


def on_disk(name: str) -> tuple[Path | None, str | None]:
    """The absolute path that `name` is, if it exists, and the variant if it is `folder:variant`."""
    folder, _, variant = name.rpartition(":")
    if os.path.exists(path := user_path(name)):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return path.absolute(), None
    if len(folder) > 1 and os.path.isdir(path := user_path(folder)):  # noqa: PTH112
        return path.absolute(), variant
    return None, None
