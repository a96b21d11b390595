"""Keeping the home folder and URLs' credentials out of what is saved."""

from __future__ import annotations

import os
import re

_URL = re.compile(r"""(?<=\w://)[^\s<>"']+""")
_USER = re.compile(r"^[^/?#]*@")
_SECRET_NAME = r"(?:[\w.-]{0,40}[_.-]|api|access|auth|client)?(?:key|token|sig|signature|secret|passw(?:or)?d|pwd|auth)"
_SECRET = re.compile(rf"([?&;#](?:{_SECRET_NAME}|[\w-]{{0,40}}credentials?)=)[^&#]+", re.IGNORECASE)
# A text that has the mark already gets one more backslash in it, so that the two are told apart.
_MARK = re.compile(r"<home(\\*)>")


def without_credentials(text: str) -> str:
    """URLs lose their user and password, and the value of any parameter that is named like a secret."""
    if "://" not in text:
        return text
    return _URL.sub(lambda url: _SECRET.sub(r"\1…", _USER.sub("", url[0])), text)


def without_home(text: str, mark: str) -> str:
    if len(home := _home()) < 4 or home not in text:
        return text
    return re.sub(rf"(?<![\w.~-]){re.escape(home)}(?![\w-]|\.\w)", lambda _: mark, text)


def redacted(text: str) -> str:
    """One of nbkit's own texts, as it is stored. `restored` puts the reader's home folder back."""
    return _marked(without_credentials(text))


def redacted_cell(text: str) -> str:
    """A user's text. A URL within it may be an answer's own, so only one that is the whole text is changed."""
    return redacted(text) if "://" in text and re.fullmatch(r"\w[\w+]*://\S+", text) else _marked(text)


def restored(text: str) -> str:
    return _MARK.sub(lambda mark: f"<home{mark[1][1:]}>" if mark[1] else _home(), text) if "<" in text else text


def _marked(text: str) -> str:
    return without_home(_MARK.sub(r"<home\\\1>", text) if "<" in text else text, "<home>")


def _home() -> str:
    return os.path.expanduser("~").rstrip("/\\")  # noqa: PTH111 (Path.home raises where there is none)
