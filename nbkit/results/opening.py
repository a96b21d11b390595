"""Opening whatever nbkit saved."""

from __future__ import annotations

import os
import reprlib
from typing import Any

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.files import read_file
from nbkit.results.checkpoint_frame import VERSION, checkpoint_frame, header_of
from nbkit.results.saving import FORMATS, result_in
from nbkit.results.storage import Document, check_version, parsed

_OTHER_FILES = {
    b"\x80": "is a pickle, which can run any code. If you trust it, open it with pickle.load and save it as .json",
    b"<": "is a page, which is only for reading. Save the result as .json to reopen it",
    b"\x89PNG": "is a picture. Open it with nbkit.open_image",
    b"\xff\xd8": "is a picture. Open it with nbkit.open_image",
    b"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull`",
}


def open_result(path: str | os.PathLike[str], *, max_bytes: int | None = None) -> Any:
    """Reopen a result that was saved as JSON, in this release or an earlier one, or read a checkpoint.

    It needs no model, runs nothing that is in the file, and never changes the file. One that is damaged, or from a
    later release, is refused with the cause.

    Args:
        path: A file that a result's `save` wrote, or the `checkpoint` of `map` or `evaluate`, even one in use.
        max_bytes: The most memory that its pictures and compressed arrays may unpack to. By default, 400 MB and a
            hundred times the size of the file.

    Returns:
        The result, of the class that was saved. For a checkpoint, a DataFrame with a row for each finished answer.

    Examples:
        >>> llm.score("The cat sat.").save("scores.json")
        >>> nbkit.open_result("scores.json").text
        'The cat sat.'
    """
    max_bytes = None if max_bytes is None else checks.whole("max_bytes", max_bytes, 1)
    if not (content := read_file(path, "result")).strip():
        raise InputError(f"{path} is empty. Copy or save it again.")
    for start, what in _OTHER_FILES.items():
        if content.startswith(start):
            raise InputError(f"{path} {what}.")
    if header := header_of(content):
        check_version(header.get("version"), VERSION, str(path))
        return checkpoint_frame(content, str(path))
    data = parsed(content, path)
    if not isinstance(data, dict) or not isinstance(name := data.get("format"), str) or not name.startswith("nbkit."):
        raise InputError(f"{path} is JSON, but not a saved nbkit result. Pass a file that save() wrote.")
    form = next((each for each in FORMATS.values() if name == f"nbkit.{each.name}"), None)
    if form is None:
        raise InputError(f"{path} has the format {reprlib.repr(name)}, which this nbkit does not know. Upgrade nbkit.")
    check_version(data.get("version"), form.version, str(path))
    return result_in(Document(path, data, len(content)), form, max_bytes)
