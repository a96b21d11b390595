"""Versioned files of strict JSON, in which infinities and NaN are spelt as strings."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from nbkit.core import constraints
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.files import read_bytes, user_path, write_text
from nbkit.core.messages import Message, Part
from nbkit.core.options import derive
from nbkit.results.allowance import TooLargeError, allowing, usual_allowance
from nbkit.results.codec import FAULTS, fills_gaps, from_json, problem_of, stored_by
from nbkit.results.stored_arrays import exactly

_OTHER_FORMATS = re.compile(
    r"\.(x?html?|xml|svg|pdf|png|jpe?g|gif|webp|bmp|tiff?|wav|mp[34]|txt|text|md|rst|rtf|tex|log|srt|vtt|[ct]sv|xlsx?|docx?|pptx?"
    r"|parquet|feather|arrow|h5|hdf5|db|sqlite3?|pkl|pickle|joblib|np[yz]|pth?|safetensors|ipynb|py|js|toml|ini|ya?ml"
    r"|zip|tar|t?gz|bz2|xz|zst)",
    re.IGNORECASE,
)
_HEAD = 200  # bytes, within which a file names its format


class Document(NamedTuple):
    """A file's JSON, and its size in bytes."""

    path: str | os.PathLike[str]
    data: dict[str, Any]
    size: int


def save_document(path: str | os.PathLike[str], kind: str, version: int, body: Callable[[], Mapping[str, Any]]) -> None:
    if _OTHER_FORMATS.fullmatch(suffix := user_path(path).suffix):
        others = "" if kind.endswith("config") else " For a page, end it in .html; for a table, use to_frame()."
        raise InputError(f"save writes JSON, which is not what {suffix} promises. End the name in .json.{others}")
    document = {"format": f"nbkit.{kind}", "version": version, **body()}
    write_text(path, json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n")


def load_document(path: str | os.PathLike[str], kind: str, version: int) -> Document:
    content = read_bytes(path, kind)
    if not isinstance(data := parsed(content, path), dict) or data.get("format") != f"nbkit.{kind}":
        raise InputError(f"{path} is not a saved nbkit {kind}. Pass a file that save() wrote, or use open_result.")
    check_version(data.get("version"), version, str(path))
    return Document(path, data, len(content))


def parsed(content: bytes, path: str | os.PathLike[str]) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        if b"nbkit." not in content[:_HEAD].replace(b"\0", b""):  # UTF-16 has zeros between the letters
            raise InputError(
                f"{path} is not whole JSON ({error}), and does not begin as nbkit's files do. "
                "Pass a .json file that save() wrote."
            ) from None
        raise InputError(f"{path} is damaged: it is not whole JSON ({error}). Copy or save it again.") from None


@contextmanager
def reading(document: Document, *, older: bool = False, max_bytes: int | None = None) -> Iterator[None]:
    """For a block that takes a document apart. What it trips over is reported as damage to the file."""
    allowed, token = max_bytes or usual_allowance(document.size), fills_gaps.set(older)
    try:
        with allowing(allowed):
            yield
    except TooLargeError:
        raise InputError(
            f"{document.path} has {document.size:,} bytes, and would unpack to more than {allowed:,}. "
            "If you trust it, pass a larger max_bytes to nbkit.open_result."
        ) from None
    except (*FAULTS, RecursionError) as error:
        raise InputError(f"{document.path} is damaged: {problem_of(error)}. Copy or save it again.") from None
    finally:
        fills_gaps.reset(token)


def check_version(found: object, newest: int, what: str) -> None:
    if type(found) is not int or found < 1:
        raise InputError(f"{what} has the format version {found!r:.40}, which no nbkit writes. Copy or save it again.")
    if found > newest:
        raise InputError(f"{what} has format version {found!r}, and this nbkit reads up to {newest}. Upgrade nbkit.")


def _config_to_json(config: GenerationConfig) -> dict[str, Any]:
    return {name: value for name, value in vars(config).items() if name != "accept"}


def _config_from_json(data: object) -> GenerationConfig:
    """An earlier release took schemas that are now refused, and a single choice."""
    stored = exactly(dict, data)
    schema, choices, grammar = stored.get("schema"), stored.get("choices"), stored.get("grammar")
    from_json(stored.get("tools"), list[dict[str, Any]] | None)  # as text, these and a grammar could name a file
    single = isinstance(choices, list) and len(choices) == 1
    schema = None if schema is None else constraints.Schema(exactly(dict, schema))
    config = GenerationConfig(**{**stored, "schema": schema, "choices": None if single else choices, "grammar": None})
    config = derive(config, grammar=from_json(grammar, str | None))
    return derive(config, choices=from_json(choices, tuple[str, ...])) if single else config


stored_by(GenerationConfig, _config_to_json, _config_from_json)


def messages_to_json(messages: list[Message] | None) -> list[Message] | None:
    """An image or a sound is its number among those of its kind. Messages that JSON cannot hold give `None`."""
    numbers = {"image": itertools.count(), "audio": itertools.count()}

    def numbered(part: Part) -> Part:
        return {"type": kind, kind: next(numbers[kind])} if (kind := part["type"]) in numbers else part

    try:
        return messages and list(json.loads(json.dumps(_with_parts(messages, numbered), allow_nan=False)))
    except (TypeError, ValueError):
        return None


def messages_from_json(stored: list[Message] | None, media: Mapping[str, Sequence[Any]]) -> list[Message] | None:
    def opened(part: Part) -> Part:
        return {
            "type": (kind := part["type"]),
            kind: exactly(str, part[kind]) if kind == "text" else media[kind][part[kind]],
        }

    return stored and _with_parts([{**each, "role": exactly(str, each["role"])} for each in stored], opened)


def _with_parts(messages: list[Message], change: Callable[[Part], Part]) -> list[Message]:
    return [
        {**each, "content": list(map(change, each["content"]))} if isinstance(each["content"], list) else each
        for each in messages
    ]
