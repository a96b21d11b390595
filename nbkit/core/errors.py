"""The errors nbkit raises on purpose. Each message names the cause and the cure."""

from __future__ import annotations

import difflib
import errno
import re
import traceback
from collections.abc import Iterable


class NbkitError(Exception):
    """The base of every error that nbkit raises on purpose. Its message names the cause and the cure.

    Examples:
        >>> try:
        ...     nbkit.open_image("missing.png")
        ... except nbkit.NbkitError as error:
        ...     print(error)
        Cannot read the image file missing.png: No such file or directory. Check the path.
    """


class InputError(NbkitError, ValueError):
    """An option, prompt or file that cannot be used as given."""


class LoadError(NbkitError):
    """A model that cannot be found, converted or loaded."""


class EngineError(NbkitError, RuntimeError):
    """An engine failed while it was running."""


class _EngineTracebackError(Exception):
    """An engine's traceback as text."""


def detached(error: BaseException, kind: type[NbkitError], doing: str, cure: str) -> NbkitError:
    """Restate `error` with no link to its frames, which would keep an engine's weights alive."""
    if isinstance(error, NbkitError):
        return type(error)(*error.args)
    reason = str(error).strip().partition("\n")[0][:400].rstrip(".")
    if is_disk_full(error):
        cure = "A disk is full. Free some space, or set TMPDIR or NBKIT_CACHE_DIR to a folder on another."
    restated = kind(f"{doing} ({type(error).__name__}: {reason}). {cure}")
    restated.__cause__ = _EngineTracebackError("\n" + "".join(traceback.format_exception(error)))
    return restated


def is_disk_full(error: object) -> bool:
    """Libraries wrap the system's error, and native ones and child processes pass on only its message."""
    causes = [error, getattr(error, "__cause__", None), getattr(error, "__context__", None)]
    if any(getattr(each, "errno", None) in (errno.ENOSPC, errno.EDQUOT) for each in causes):
        return True
    return bool(re.search("No space left on device|Disk quota exceeded|not enough space on the disk", str(error)))


def cannot_store(action: str, error: OSError) -> LoadError:
    """For a failure to write in nbkit's cache."""
    cure = "Free some space" if is_disk_full(error) else "Make that folder writable"
    return LoadError(f"Cannot {action} ({error.strerror or error}). {cure}, or set NBKIT_CACHE_DIR.")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the nearest known word; or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
