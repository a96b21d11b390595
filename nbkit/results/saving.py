"""`save`, which every result has, and the table from a stored format to its reader."""

from __future__ import annotations

import os
import platform
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any, NamedTuple, TypeVar

from nbkit.core.errors import InputError
from nbkit.core.files import user_path, write_text
from nbkit.results.codec import FAULTS, from_json, problem_of, to_json
from nbkit.results.display import Displayed, draw
from nbkit.results.redaction import shareable
from nbkit.results.storage import Document, load_document, reading, save_document

_R = TypeVar("_R", bound="Result")
_PAGES = (".html", ".htm")
_HEADER = ("format", "version", "saved_with")
_PACKAGES = {
    "transformers": ("transformers", "torch"),
    "llama_cpp": ("llama-cpp-python",),
    "mlx": ("mlx", "mlx-lm"),
    "onnx": ("onnxruntime-genai", "onnxruntime"),
    "rapidocr": ("rapidocr", "onnxruntime"),
}


class Format(NamedTuple):
    """`read` takes a document's keys, less its header."""

    name: str
    version: int
    read: Callable[[dict[str, Any]], Any]


FORMATS: dict[type, Format] = {}
_versions: dict[int, dict[str, str]] = {}
"""What each reopened result's file recorded, by the result's id. Results are frozen, and some cannot be hashed."""


class Result(Displayed):
    """The base of every result. `class Lens(Result, format="lens")` stores its fields by their annotations.

    After a release, any change to those fields needs a higher `version`.
    """

    def __init_subclass__(cls, *, format: str | None = None, version: int = 1) -> None:
        super().__init_subclass__()
        if format:
            FORMATS[cls] = Format(format, version, lambda body: from_json(body, cls))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this result as data that `nbkit.open_result` reopens, or as a page to send.

        Sources, notes and errors lose the home folder and URLs' credentials. A failure leaves an existing file alone.

        Args:
            path: The file to write or replace. `.json` is versioned JSON with the whole result. `.html` is one
                self-contained page with its view, prompt, settings, model and versions. A suffix of another format,
                such as `.csv`, is refused.

        Examples:
            >>> gen = llm.generate("One, two, three,", raw=True, max_tokens=3, temperature=0)
            >>> gen.save("answer.html")
            >>> gen.save("answer.json")
            >>> nbkit.open_result("answer.json") == gen
            True
        """
        versions = _versions.get(id(self)) or _installed(self)
        if user_path(path).suffix.lower() in _PAGES:
            return write_text(path, draw(shareable(self), "page", versions=versions))
        kind = next((each for each in type(self).__mro__ if each in FORMATS), None)
        if kind is None:
            raise InputError(f"{type(self).__name__} has no stored format. Save it as .html.")

        def body() -> dict[str, Any]:
            try:
                return {"saved_with": versions, **to_json(shareable(self), kind)}
            except (*FAULTS, RecursionError) as error:
                raise InputError(f"Cannot save this {kind.__name__}: {problem_of(error)}.") from None

        return save_document(path, FORMATS[kind].name, FORMATS[kind].version, body)


def load_as(kind: type[_R], path: str | os.PathLike[str]) -> _R:
    form = FORMATS[next(each for each in kind.__mro__ if each in FORMATS)]
    result: _R = result_in(load_document(path, form.name, form.version), form)
    return result


def result_in(document: Document, form: Format, max_bytes: int | None = None) -> Any:
    data = document.data
    with reading(document, older=data["version"] < form.version, max_bytes=max_bytes):
        result = form.read({key: value for key, value in data.items() if key not in _HEADER})
        if versions := from_json(data.get("saved_with", {}), dict[str, str]):
            _versions[id(result)] = versions
            weakref.finalize(result, _versions.pop, id(result), None)
    return result


def _installed(result: Result) -> dict[str, str]:
    """nbkit, Python and the libraries of the result's engines."""
    versions = {"nbkit": sys.modules["nbkit"].__version__, "python": platform.python_version()}
    for backend in dict.fromkeys(setup.model.backend for setup in draw(result, "setups") if setup.model):
        for package in _PACKAGES.get(backend, ()):
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
    return versions
