"""What a saved result leaves out: the home folder and URLs' credentials, in nbkit's own texts."""

from __future__ import annotations

import dataclasses
import operator
import os
import re
from functools import singledispatch
from typing import Any

_OWN_TEXTS = ("source", "device", "changes", "name", "notes", "_remarks", "error", "limit", "reason")
"""Fields that nbkit fills, and that may name a file or a URL. Users' and models' data is never changed."""
_DATA = ("tokens", "key_values", "indices", "config")
_URL = re.compile(r"""(?<=\w://)[^\s<>"']+""")
_USER = re.compile(r"^[^/?#]*@")
_SECRET_NAME = r"(?:[\w.-]{0,40}[_.-]|api|access|auth|client)?(?:key|token|sig|signature|secret|passw(?:or)?d|pwd|auth)"
_SECRET = re.compile(rf"([?&;#](?:{_SECRET_NAME}|[\w-]{{0,40}}credentials?)=)[^&#]+", re.IGNORECASE)


def redacted(text: str) -> str:
    """The home folder becomes `~`. A URL loses its user, its password, and parameters named like secrets."""
    text = _URL.sub(lambda url: _SECRET.sub(r"\1…", _USER.sub("", url[0])), text)
    home = os.path.expanduser("~").rstrip("/\\")  # noqa: PTH111 (Path.home raises where there is none)
    return re.sub(rf"(?<![\w.~-]){re.escape(home)}(?![\w-]|\.\w)", "~", text) if len(home) > 3 else text


@singledispatch
def shareable(value: Any) -> Any:
    """A result or a part of one, as it is saved. What needs no change is not copied."""
    if type(value) in (list, tuple):
        items = list(map(shareable, value))
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    return with_shareable_fields(value) if dataclasses.is_dataclass(value) else value


def with_shareable_fields(record: Any) -> Any:
    changes = {}
    for name in (each.name for each in dataclasses.fields(record) if each.name not in _DATA):
        old = getattr(record, name)
        if name not in _OWN_TEXTS or old is None:
            if (new := shareable(old)) is not old:
                changes[name] = new
        elif (new := redacted(old) if isinstance(old, str) else tuple(map(redacted, old))) != old:
            changes[name] = new
    return dataclasses.replace(record, **changes) if changes else record
