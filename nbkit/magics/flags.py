"""The flags that several magics share, and those that derive from a config class's options."""

from __future__ import annotations

import json
import keyword
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from nbkit.core.config import EFFORTS, PROMPT_OPTIONS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.options import Option, Options, options_of
from nbkit.magics.arguments import Flag
from nbkit.views.scales import SCALES

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def variable_name(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise InputError(f"{name!r} cannot be a variable's name. Use letters, digits and underscores.")
    return name


def _pair(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    try:
        return key, json.loads(_PYTHON_WORDS.get(value, value)) if equals else True
    except ValueError:
        return key, value


def _unescaped(text: str) -> str:
    return re.sub(r"\\([ntr\\])", lambda match: _ESCAPES[match[1]], text)


# The fields of `Flag` for the options that are typed as more than one plain value.
_SYNTAX: dict[str, dict[str, Any]] = {
    "stop": {
        "help": r"Stop at this text. Repeatable; `\n` is a newline.",
        "parse": _unescaped,
        "repeats": True,
        "variable": True,
    },
    "think": {
        "form": "--think",
        "help": "Think first, even before a constraint. An effort may follow: `--think low`.",
        "choices": EFFORTS,
    },
    "choices": {"form": "--choices A B ...", "many": True, "variable": True},
    "system": {"variable": True},
    "regex": {"variable": True},
}


def flags_of(kind: type[Options], only: Collection[str] | None = None) -> list[Flag]:
    """A flag for each of a config class's options, or for `only` some."""
    return [_flag(each) for name, each in options_of(kind).items() if each.flag and (only is None or name in only)]


def _flag(option: Option) -> Flag:
    name = option.name.replace("_", "-")
    if option.kind is bool and option.default:
        return Flag(f"--no-{name}", f"Do not {option.help[0].lower()}{option.help[1:]}", key=option.name, value=False)
    if option.kind is bool:
        return Flag(f"--{name}", option.help)
    if option.annotation.startswith("Mapping"):
        form = f"--{name.removesuffix('s')} KEY=VALUE"
        return Flag(form, f"{option.help} Repeatable.", _pair, key=option.name, pairs=True)
    metavar = "FILE" if "PathLike" in option.annotation else {int: "N", float: "X"}.get(option.kind or str, "TEXT")
    form = f"{option.short or ''} --{name} {option.metavar or metavar}".strip()
    remark = " It may be a variable." * ("constraint" in option.tags)
    flag = Flag(form, option.described() + remark, option.kind or str, option.one_of)
    return replace(flag, **_SYNTAX.get(option.name, {}))


def output_flag(result: str) -> Flag:
    return Flag("-o --output NAME", f"Store the `{result}` in this variable.", variable_name)


LITERAL = Flag("--literal", "Fill nothing in: send `{{name}}` as typed.")
PROMPT_FLAGS = [
    *flags_of(GenerationConfig, PROMPT_OPTIONS),
    Flag("--no-think", "Switch thinking off.", key="think", value=False),
    Flag("--image IMAGE", "An image or video: a variable, file or URL. Repeatable.", key="images", repeats=True),
    LITERAL,
]
BY = Flag("--by WHAT", "Tint by `probability` (the default), `entropy` or `rank`.", choices=tuple(SCALES))
PROFILE_FLAGS = [
    Flag("--profile", "Chart where the time went."),
    Flag("--no-profile", "Leave the chart out, whatever `%config` says.", key="profile", value=False),
]
