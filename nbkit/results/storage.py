"""Versioned files of strict JSON, in which infinities and NaN are spelt as strings."""

from __future__ import annotations

import base64
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from nbkit.core.errors import InputError
from nbkit.core.files import read_bytes, user_path, write_text
from nbkit.core.identity import ModelInfo
from nbkit.core.messages import Message, Part
from nbkit.core.tokens import Alternative, Token
from nbkit.media.images import open_image

_OTHER_FORMATS = re.compile(
    r"\.(x?html?|xml|svg|pdf|png|jpe?g|gif|webp|bmp|tiff?|wav|mp[34]|txt|text|md|rst|rtf|tex|log|[ct]sv|xlsx?|docx?|pptx?"
    r"|parquet|feather|arrow|h5|hdf5|db|sqlite3?|pkl|pickle|joblib|np[yz]|pth?|safetensors|ipynb|py|js|toml|ini|ya?ml"
    r"|zip|tar|t?gz|bz2|xz|zst)",
    re.IGNORECASE,
)


def save_document(path: str | os.PathLike[str], kind: str, version: int, body: Mapping[str, Any]) -> None:
    if _OTHER_FORMATS.fullmatch(suffix := user_path(path).suffix):
        others = " For a page, write heatmap().html; for a table, use to_frame()." if kind == "generation" else ""
        raise InputError(f"save writes JSON, which is not what {suffix} promises. End the name in .json.{others}")
    document = {"format": f"nbkit.{kind}", "version": version, **body}
    write_text(path, json.dumps(document, allow_nan=False) + "\n")


def load_document(path: str | os.PathLike[str], kind: str, version: int) -> dict[str, Any]:
    data = read_bytes(path, kind)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not whole JSON ({error}). Copy or save it again.") from None
    if not isinstance(document, dict) or document.get("format") != f"nbkit.{kind}":
        raise InputError(f"{path} is not a saved nbkit {kind}. Pass a file that save() wrote.")
    check_version(document.get("version"), version, str(path))
    return document


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """For a block that takes a loaded document apart. What it trips over is reported as damage to the file."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"{path} is damaged: {problem}. Copy or save it again.") from None


def check_version(found: object, newest: int, what: str) -> None:
    if type(found) is not int or found < 1:
        raise InputError(f"{what} has the format version {found!r}, which no nbkit writes. Copy or save it again.")
    if found > newest:
        raise InputError(f"{what} has format version {found!r}, and this nbkit reads up to {newest}. Upgrade nbkit.")


def model_from_json(data: Mapping[str, Any]) -> ModelInfo:
    if not isinstance(changes := data.get("changes", []), list):
        raise TypeError(f"{changes!r} is not a list of changes")
    return ModelInfo(**{**data, "changes": tuple(map(_string, changes))})


def images_from_json(stored: Iterable[str]) -> list[Any]:
    """They were within the limit when they were saved."""
    return [open_image(base64.b64decode(image), max_pixels=2**40) for image in stored]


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
            kind: _string(part[kind]) if kind == "text" else media[kind][part[kind]],
        }

    return stored and _with_parts([{**each, "role": _string(each["role"])} for each in stored], opened)


def _with_parts(messages: list[Message], change: Callable[[Part], Part]) -> list[Message]:
    return [
        {**each, "content": list(map(change, each["content"]))} if isinstance(each["content"], list) else each
        for each in messages
    ]


def token_to_json(token: Token) -> dict[str, Any]:
    return {
        "id": token.id,
        "text": token.text,
        "offset": token.offset,
        "logprob": spelt(token.logprob),
        "entropy": spelt(token.entropy),
        "rank": token.rank,
        "top": [{"id": top.id, "text": top.text, "logprob": spelt(top.logprob)} for top in token.top],
        "time_s": token.time_s,
        "forced": token.forced,
        "constrained_logprob": spelt(token.constrained_logprob),
    }


def token_from_json(data: Mapping[str, Any]) -> Token:
    return Token(
        id=data["id"],
        text=_string(data["text"]),
        offset=int(data["offset"]),
        logprob=_number(data["logprob"]),
        entropy=_number(data["entropy"]),
        rank=None if data["rank"] is None else int(data["rank"]),
        top=[Alternative(top["id"], _string(top["text"]), float(top["logprob"])) for top in data["top"]],
        time_s=_number(data["time_s"]),
        forced=bool(data.get("forced")),
        constrained_logprob=_number(data.get("constrained_logprob")),
    )


def spelt(number: float | None) -> float | str | None:
    return number if number is None or math.isfinite(number) else str(number)


def _number(value: float | str | None) -> float | None:
    return None if value is None else float(value)


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not text")
    return value
