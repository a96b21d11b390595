"""Reading users' text files, writing files whole, and where the cache is."""

from __future__ import annotations

import codecs
import os
import secrets
from pathlib import Path

import platformdirs

from nbkit.core import checks
from nbkit.core.errors import InputError

_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def cache_dir() -> Path:
    return Path(os.environ.get("NBKIT_CACHE_DIR") or platformdirs.user_cache_dir("nbkit")).expanduser()


def user_path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        checks.refuse("The path", "a string or a Path", path)
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """A text file's content, whichever byte-order mark and line endings it was saved with."""
    try:
        data = user_path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the {what} file {path}: {error.strerror}. Check the path.") from None
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(
            f"The {what} file {path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    """Write a file whole or not at all, so that a failure leaves an older file as it was."""
    target = user_path(path).resolve()
    draft = target.parent / f".nbkit-{secrets.token_hex(6)}.part"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def _encoding(data: bytes) -> str:
    for bom, encoding in _BOMS:
        if data.startswith(bom):
            return encoding
    if b"\0" in data[:2]:
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8-sig"
