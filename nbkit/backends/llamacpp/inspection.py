"""Finding out what is in a GGUF file, in a child process that may crash in place of the kernel."""

from __future__ import annotations

import json
import re
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from nbkit.backends import children
from nbkit.backends.weights import refuse_pointer
from nbkit.core.errors import LoadError

TOOLS = [sys.executable, str(Path(__file__).with_name("tools.py"))]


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
    """A child opens it first, as with a model."""
    if not projector.is_file():
        raise LoadError(f"There is no projector file {projector}. Check the path.")
    refuse_pointer(projector)
    outcome = children.run([*TOOLS, "project", model, projector])
    _require_legal(outcome)
    if outcome.code != 0:
        raise LoadError(
            f"llama.cpp cannot use {projector} with {model.name} ({outcome.complaint()}). "
            "Pass the model's own mmproj file as projector, or download it again."
        )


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
    outcome = children.run([*TOOLS, "inspect", path])
    printed = next((line for line in reversed(outcome.lines) if line.startswith('{"tensor_types"')), None)
    if printed is None:
        _require_legal(outcome)
        log = "\n".join(outcome.lines)
        if re.search(r"file bounds|failed to read|gguf_init", log):
            raise LoadError(f"{path} is truncated or damaged. Download it again.")
        reason = re.search(r"error loading model: (.*)", log)
        raise LoadError(
            f"llama.cpp cannot load {path} ({reason[1] if reason else outcome.complaint()}). "
            "Download it again, or upgrade llama-cpp-python."
        )
    facts = json.loads(printed)
    types = facts.pop("tensor_types")
    if outcome.code != 0:
        _require_legal(children.run([*TOOLS, "decode", "plain", *types]))
    return GgufFacts(**facts, repacks=outcome.code == 0)


def _require_legal(outcome: children.Outcome) -> None:
    if outcome.signal == "SIGILL":
        raise LoadError(
            f"llama.cpp dies on this machine ({outcome.complaint()}). Build it here, for any recent processor, and "
            "restart the kernel: %pip install --force-reinstall --no-deps --no-cache-dir --no-binary llama-cpp-python "
            "-C cmake.args=-DGGML_NATIVE=OFF llama-cpp-python"
        )
