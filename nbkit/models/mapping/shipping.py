"""Bringing a model's files to another machine: which they are, their copy there, and how to load that."""

from __future__ import annotations

import glob
import hashlib
import os
import re
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError, cannot_store
from nbkit.core.files import cache_dir, read_text
from nbkit.decoding.context import Adapter, Context, adapters_of
from nbkit.engines import registry
from nbkit.engines.onnx.external_data import with_external_data
from nbkit.models.client import LLMClient
from nbkit.models.origin import Origin
from nbkit.sources import conversions, required_files
from nbkit.sources.hub import HubRepo
from nbkit.sources.private_copies import process_folder
from nbkit.sources.required_files import ADAPTER_CONFIG, GENAI_CONFIG

CHUNK_BYTES = 16 << 20


class File(NamedTuple):
    """A file as it was when it was looked at."""

    path: Path
    size: int
    time_ns: int

    @classmethod
    def at(cls, path: Path) -> File:
        stat = path.stat()
        return cls(path, stat.st_size, stat.st_mtime_ns)

    def require_unchanged(self) -> None:
        with suppress(OSError):
            if File.at(self.path) == self:
                return
        raise LoadError(f"{self.path} has changed during the run. Load the model again.")

    def chunks(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    yield chunk
        except OSError as error:
            raise LoadError(f"Cannot read {self.path} ({error.strerror}). Load the model again.") from None
        self.require_unchanged()

    def digest(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


class Conversion(NamedTuple):
    """An entry of the conversion cache. Its name is made from the model's path, so it has another one on a node."""

    path: Path
    quant: str
    ending: str


@dataclass(frozen=True)
class Shipment:
    """The files that a model was loaded from. `hub_cache` is set if it is from the hub."""

    files: list[File]
    conversions: list[Conversion]
    hub_cache: Path | None


def shipment_of(client: LLMClient) -> Shipment | None:
    """`None` if nbkit read no files for this model, as for a server's URL or a plugin's source."""
    origin = client.origin
    assert origin is not None
    source = origin.found
    root = HubRepo(source.repo.repo_id, client.info.revision).snapshot() if source.repo else source.path
    if root is None or not (source.is_file or source.used.folder or source.used.names):
        return None
    root = root.absolute()
    converted = [
        Conversion(path.absolute(), quant, path.name.removeprefix(name))
        for name, quant in source.used.conversions.items()
        for path in conversions.entries(name)
    ]
    try:
        paths = origin.files() if source.is_file else [root / name for name in _names_used(origin, root)]
        paths += [Path(origin.config.projector)] if origin.config.projector else []
        for adapter in adapters_of(client.context):
            paths += _adapter_files(adapter, origin.config.trust_remote_code)
        for path in (each.path for each in converted):
            paths += [path / name for name in _names_in(path, "**/*")] if path.is_dir() else [path]
        files = [File.at(path) for path in {os.path.normpath(path): path for path in paths}.values()]
    except OSError as error:
        raise InputError(
            f"Cannot send {error.filename} to the cluster ({error.strerror}). Load the model again."
        ) from None
    return Shipment(files, converted, _hub_cache() if source.repo else None)


def _names_used(origin: Origin, root: Path) -> list[str]:
    """Not the rest of its folder, which may hold other quants, an optimizer's state, keys, or anything else."""
    used, names = origin.found.used, []
    if used.folder:
        listed = _names_in(root, "*", "additional_chat_templates/*")
        needed, optional = required_files.model_files(listed, root, origin.config.trust_remote_code)
        naming = [root / name for name in needed if name.endswith((".py", "config.json"))]
        names += [*needed, *_named_by(naming, optional)]
    configs = [name for name in used.names if Path(name).name == GENAI_CONFIG]
    for name in configs or sorted(used.names):
        listed = _names_in(root, str(Path(glob.escape(name)).parent / ("**/*" if configs else "*")))
        needed, optional = required_files.with_companions([name], listed)
        if not configs:
            names += [*needed, *optional]
            continue
        named = _named_by([root / name], [*needed, *optional, *required_files.nested_onnx_files(root, name, listed)])
        data = with_external_data(root / each for each in named if each.endswith(".onnx"))
        names += [name, *named, *(os.path.relpath(path, root) for path in sorted(data))]
    return names


def _named_by(files: list[Path], names: list[str]) -> list[str]:
    """Those that are known by name, or that one of these files gives in quotes."""
    text = "\n".join(read_text(file, "model") for file in files)
    return [
        name
        for name in names
        if required_files.is_known_by_name(own := Path(name).name) or re.search(rf"[\"'/]{re.escape(own)}[\"']", text)
    ]


def _names_in(folder: Path, *patterns: str) -> list[str]:
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return sorted(path.relative_to(folder).as_posix() for path in found if path.is_file())


def _adapter_files(adapter: Adapter, with_code: bool) -> list[Path]:
    files = adapter.files
    if files.format == "gguf":
        return [files.weights]
    code = required_files.code_files(files.weights.parent) if with_code else []
    beside = [
        path
        for path in sorted(files.weights.parent.iterdir())
        if path.name == ADAPTER_CONFIG or required_files.is_tokenizer_file(path.name) or path.name in code
    ]
    return [files.weights, *beside, *[adapter.path] * adapter.path.exists()]


@dataclass(frozen=True)
class Delivery:
    """A shipment on a node, where each file is under `root` at its whole path. `linked` are the node's own files."""

    shipment: Shipment
    root: Path
    linked: list[File]

    def place_of(self, path: str | os.PathLike[str]) -> Path:
        return self.root.joinpath("files", *Path(os.path.normpath(path)).parts[1:])

    def adopt(self, source: str, config: ModelConfig, context: Context) -> tuple[str, ModelConfig, Context]:
        """What loads the model from here, with no network. It moves this process's caches, so it is for a worker."""
        from huggingface_hub import constants

        os.environ["NBKIT_CACHE_DIR"] = str(self.root / "cache")
        if self.shipment.hub_cache:
            constants.HF_HUB_CACHE = str(self.place_of(self.shipment.hub_cache))
        else:
            source = str(self.place_of(source))
        config = replace(config, projector=config.projector and self.place_of(config.projector))
        found = registry.source_for(source, None, None, config)
        if found.repo:
            found.repo.list_as_cached()
        for each in self.shipment.conversions:
            name = conversions.entry_name(found, each.quant) + each.ending
            (link := conversions.entry_path(each.path.parent.name, name)).parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # another worker has made it; or there are no links here, and it is converted anew
                link.symlink_to(self.place_of(each.path))
        return source, config, tuple(self._moved(each) if isinstance(each, Adapter) else each for each in context)

    def _moved(self, adapter: Adapter) -> Adapter:
        weights = self.place_of(adapter.files.weights)
        address = weights if adapter.files.format == "gguf" else weights.parent
        files = replace(adapter.files, address=str(address), revision=None, weights=weights)
        return replace(adapter, files=files, path=self.place_of(adapter.path))


class Mirror:
    """The node's end: a folder that fills with a shipment, and that `close` deletes. Files go by their numbers."""

    def __init__(self, shipment: Shipment) -> None:
        self._files, self._stack = shipment.files, ExitStack()
        with _storing():
            self._delivery = Delivery(shipment, self._stack.enter_context(process_folder()), [])
            for file in self._files:
                self._delivery.place_of(file.path).parent.mkdir(parents=True, exist_ok=True)
        self._own: dict[int, File] = {}

    def candidates(self) -> dict[int, str]:
        """The digest of each file that this node seems to have: at the same path, or in its own cache of the hub."""
        digests, hub = {}, self._delivery.shipment.hub_cache
        for number, file in enumerate(self._files):
            cached = [_hub_cache() / file.path.relative_to(hub)] if hub and file.path.is_relative_to(hub) else []
            for path in (file.path, *cached):
                with suppress(OSError, LoadError):
                    if number not in digests and (own := File.at(path)).size == file.size:
                        digests[number], self._own[number] = own.digest(), own
        return digests

    def link(self, same: Collection[int]) -> list[int]:
        """Use these of the candidates. Returns the files that are still to be sent."""
        left = dict(enumerate(self._files))
        for number in same:
            with suppress(OSError):  # most users of Windows may make no links
                self._delivery.place_of(left[number].path).symlink_to(self._own[number].path)
                self._delivery.linked.append(self._own[number])
                del left[number]
        size, free = sum(file.size for file in left.values()), shutil.disk_usage(self._delivery.root).free
        if size > free:
            raise LoadError(
                f"The model's files take {machine.size_text(size)}, and {cache_dir()} has {machine.size_text(free)} "
                "free. Free some space there, or set NBKIT_CACHE_DIR before Ray starts on that node."
            )
        return list(left)

    def append(self, number: int, chunk: bytes) -> None:
        with _storing(), self._delivery.place_of(self._files[number].path).open("ab") as file:
            file.write(chunk)

    def delivery(self) -> Delivery:
        return self._delivery

    def close(self) -> None:
        self._stack.close()


class Sender:
    """The caller's end. Several threads may each fill a mirror, and each holds one chunk at a time."""

    def __init__(self, shipment: Shipment) -> None:
        self._files, self._hashing = shipment.files, threading.Lock()
        self._digests: dict[int, str] = {}

    def fill(self, mirror: Mirror, on_progress: Callable[[int, int], None]) -> Delivery:
        """`on_progress` gets the bytes that have been sent, and those to send in all."""
        left = mirror.link([number for number, digest in mirror.candidates().items() if digest == self._digest(number)])
        done, total = 0, sum(self._files[number].size for number in left)
        for number in left:
            chunks: Iterable[bytes] = self._files[number].chunks() if self._files[number].size else [b""]
            for chunk in chunks:
                mirror.append(number, chunk)
                on_progress(done := done + len(chunk), total)
        return mirror.delivery()

    def _digest(self, number: int) -> str:
        with self._hashing:
            if number not in self._digests:
                self._digests[number] = self._files[number].digest()
            return self._digests[number]


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_store(f"store the model's files in {cache_dir()}", error) from None


def _hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()
