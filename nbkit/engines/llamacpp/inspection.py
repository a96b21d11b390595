"""Finding out what is in a GGUF file, in a child process that may crash in place of the kernel."""

from __future__ import annotations

import importlib.metadata
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from nbkit.core.errors import LoadError
from nbkit.processes.child import Child, ChildError, run
from nbkit.sources.weights import refuse_pointer

TOOLS = Path(__file__).with_name("tools.py")
PREBUILT = (
    "That compiles it for some minutes. To skip that, take one of its makers' prebuilt wheels: "
    "https://llama-cpp-python.readthedocs.io/en/latest/#installation"
)
_OLDEST = "0.3.38"


@dataclass(frozen=True)
class GgufFacts:
    weight_bytes: int
    cache_values: int
    """Keys and values that one token adds to the cache."""
    trained_context: int
    quant: str | None
    generates: bool
    recurrent: bool
    layers: int
    repacks: bool
    """Whether this build survives the CPU kernels for repacked weights. Those for AMX die if gcc 12 compiled them."""


def check_projector(model: Path, projector: Path) -> None:
    """Open it in a child before the kernel does, as with a model."""
    if not projector.is_file():
        raise LoadError(f"There is no projector file {projector}. Check the path.")
    refuse_pointer(projector)
    if error := _failure("open_projector", model, projector):
        raise LoadError(
            f"llama.cpp cannot use {projector} with {model.name} ({error.cause()}). "
            "Pass the model's own mmproj file as projector, or download it again."
        )


def adapter_failure(model: Path, adapter: Path) -> str | None:
    """Why llama.cpp cannot open this adapter for this model, if it cannot."""
    if (error := _failure("open_adapter", model, adapter)) is None:
        return None
    reason = re.search(r"failed to apply lora adapter: (.*?)( \(hint.*)?$", "\n".join(error.log), re.MULTILINE)
    return reason[1] if reason else error.cause()


def inspect(path: Path) -> GgufFacts:
    try:
        refuse_pointer(path)
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
    if magic != b"GGUF":
        raise LoadError(f"{path} is not a GGUF file. Name a .gguf file, a model's folder or a hub id.")
    return _inspected(path, path.stat().st_size, path.stat().st_ctime_ns)


@lru_cache(maxsize=16)
def _inspected(path: Path, *_stamp: int) -> GgufFacts:
    facts, repacks = None, True
    try:
        with Child(TOOLS, "inspect", path) as child:
            facts = child.receive()
            child.receive()
    except ChildError as error:
        if facts is None:
            _raise_if_illegal_instruction(error)
            raise _unreadable(path, error) from None
        repacks = False
    types = facts.pop("tensor_types")
    if not repacks:
        _failure("try_decoding", types, False)
    return GgufFacts(**facts, repacks=repacks)


def _failure(function: str, *arguments: object) -> ChildError | None:
    """Call a tool, and return how it failed. A build that cannot run on this machine raises `LoadError`."""
    try:
        run(TOOLS, function, *arguments)
    except ChildError as error:
        _raise_if_illegal_instruction(error)
        return error
    return None


def _unreadable(path: Path, error: ChildError) -> LoadError:
    log = "\n".join(error.log)
    if version := _version_if_too_old():
        return LoadError(
            f"llama-cpp-python {version} is too old: nbkit needs {_OLDEST}. "
            f"Run this, and restart the kernel: %pip install --upgrade llama-cpp-python\n{PREBUILT}"
        )
    if re.search(r"file bounds|failed to read|gguf_init", log):
        return LoadError(f"{path} is truncated or damaged. Download it again.")
    if re.search(r"general\.type +str += adapter", log):
        return LoadError(f"{path} is an adapter, not a model. Use nbkit.load(BASE).with_adapter({path.name!r}).")
    reason = re.search(r"error loading model: (.*)", log)
    return LoadError(
        f"llama.cpp cannot load {path} ({reason[1] if reason else error.cause()}). "
        "Download it again, or upgrade llama-cpp-python."
    )


def _version_if_too_old() -> str | None:
    try:
        version = importlib.metadata.version("llama-cpp-python")
    except importlib.metadata.PackageNotFoundError:  # a build under another name
        return None
    return version if _numbers(version) < _numbers(_OLDEST) else None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _raise_if_illegal_instruction(error: ChildError) -> None:
    if error.signal == "SIGILL":
        raise LoadError(
            f"llama.cpp dies on this machine ({error.cause()}). Build it here, for any recent processor, and "
            "restart the kernel: %pip install --force-reinstall --no-deps --no-cache-dir --no-binary llama-cpp-python "
            "-C cmake.args=-DGGML_NATIVE=OFF llama-cpp-python"
        ) from None
