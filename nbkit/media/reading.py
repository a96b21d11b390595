"""The bytes of a picture, sound or video: from a path, a URL, a file or bytes."""

from __future__ import annotations

import base64
import os
import re
import time
from typing import Any

import numpy as np

from nbkit.core.errors import InputError
from nbkit.core.files import user_path

MAX_BYTES = 200_000_000
_DOWNLOAD_S = 120
_STALL_S = 20
_HEADERS = {"User-Agent": "nbkit"}


def is_encoded(source: object) -> bool:
    """Whether it names or holds a file, as opposed to pixels or samples."""
    return isinstance(source, (str, os.PathLike, bytes, bytearray, memoryview)) or hasattr(source, "read")


def is_url(source: object) -> bool:
    return isinstance(source, str) and re.match("https?://|data:", source, re.IGNORECASE) is not None


def name_of(source: object, kind: str) -> str:
    """What an error calls the source. A URL's password and query are left out."""
    if not isinstance(source, (str, os.PathLike)) or str(source).lower().startswith("data:"):
        return f"the {kind}"
    return (re.sub(r"(?<=//)[^/]*@|[?#].*", "", str(source)) if is_url(source) else str(source))[:300]


def file_of(source: object) -> str | None:
    """The real path of the file that a path names, or that an open file or a PIL image was opened from."""
    for named in (source, getattr(source, "filename", None), getattr(source, "name", None)):
        if isinstance(named, (str, os.PathLike)) and os.path.isfile(path := user_path(named)):  # noqa: PTH113
            return os.path.realpath(path)
    return None


def as_array(source: Any) -> Any:
    """An array or a tensor as a NumPy array. A tensor may be on a GPU, or in bfloat16."""
    if hasattr(source, "detach"):
        source = source.detach().cpu()
        source = source.float() if source.is_floating_point() else source
    return np.asarray(source)


def read_media(source: Any, kind: str) -> bytes:
    name = name_of(source, kind)
    if isinstance(source, (bytes, bytearray, memoryview)):
        data = bytes(source)
    elif hasattr(source, "read"):
        data = _from_file(source, name)
    elif is_url(source):
        data = _from_data_url(source) if source.lower().startswith("data:") else _download(source, name)
    else:
        data = _from_path(source, name, kind)
    _check_size(len(data), name)
    if not data:
        raise InputError(f"There are no bytes in {name}. Save or download it again.")
    return data


def _from_file(file: Any, name: str) -> bytes:
    """Reads from the start, whatever the file's position, so that a cell can be run twice."""
    try:
        if getattr(file, "seekable", lambda: False)():
            file.seek(0)
        data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name} ({error}). Pass its path, or a file opened with 'rb'.") from None
    if not isinstance(data, bytes):
        raise InputError(f"The file of {name} is open as text. Open it with 'rb'.")
    return data


def _from_path(source: Any, name: str, kind: str) -> bytes:
    try:
        path = user_path(source)
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"{name} is not a file. Name one {kind} file.")
        _check_size(size, name)
        return path.read_bytes()
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the {kind} file {name}: {reason}. Check the path.") from None


def _from_data_url(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(";base64,")[2])
    except ValueError:
        raise InputError("That data: URL is not whole base64. Copy it again.") from None


def _download(url: str, name: str) -> bytes:
    import httpx

    data, deadline = bytearray(), time.monotonic() + _DOWNLOAD_S
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=_STALL_S, headers=_HEADERS) as response:
            if not response.is_success:
                raise InputError(f"{name} answered HTTP {response.status_code}. Check the address.")
            if (length := response.headers.get("content-length", "")).isdecimal():
                _check_size(int(length), name)
            for block in response.iter_bytes():
                data += block
                _check_size(len(data), name)
                if time.monotonic() > deadline:
                    raise InputError(f"{name} took over {_DOWNLOAD_S} s. Download it, and pass the file.")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise InputError(f"Cannot fetch {name} ({type(error).__name__}). Check the address and the network.") from None
    return bytes(data)


def _check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(f"The limit for a file is {MAX_BYTES // 10**6} MB, and {name} is larger. Make it smaller.")
