"""Keeping the home folder and URLs' credentials out of what is saved."""

from __future__ import annotations

import os
import re

_URL = re.compile(r"""(?<=\w://)[^\s<>"']+""")
_USER = re.compile(r"^[^/?#]*@")
_SECRET = re.compile(
    r"([?&;#][\w.-]{0,40}?(?:key|token|sig|secret|passw|pwd|credential|auth)[\w.-]{0,40}=)[^&#]+", re.I
)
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
    """As it is stored. `restored` puts the reader's home folder back."""
    return without_home(_MARK.sub(r"<home\\\1>", without_credentials(text)), "<home>")


def restored(text: str) -> str:
    return _MARK.sub(lambda mark: f"<home{mark[1][1:]}>" if mark[1] else _home(), text)


def is_location(text: str) -> bool:
    """Whether the whole text is a path or a URL."""
    return "\n" not in text and bool(re.match(r"[/\\]|<home|[A-Za-z]:[/\\]|\w+://\S+$", text))


def _home() -> str:
    return os.path.expanduser("~").rstrip("/\\")  # noqa: PTH111 (Path.home raises where there is none)
