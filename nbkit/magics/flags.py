"""The flags that several magics share, and those that derive from a config class's options."""

from __future__ import annotations

import json
import keyword
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from nbkit.core import checks
from nbkit.core.config import EFFORTS, PROMPT_OPTIONS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.options import Option, Options, options_of
from nbkit.magics.arguments import Flag
from nbkit.models.inside.steering import MAX_STRENGTH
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


def _strength(text: str) -> float:
    return checks.real("--strength", float(text), -MAX_STRENGTH, MAX_STRENGTH)


def _layers(text: str) -> range:
    ends = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text)
    if not (layers := ends and range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
        checks.refuse("--layers", "numbers from 0 up, or rising ranges of them, as in 0,5,10-12", text)
    return layers


def _token(text: str) -> str:
    """A token may be pasted as the views spell it."""
    return _unescaped(text).translate(str.maketrans("␣↵⇥", " \n\t"))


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
    "early_stopping": {
        "form": "--early-stopping",
        "help": "With `--beams`: end once N answers have finished. With `never`, go on while any beam may win.",
        "choices": ("never",),
    },
    "choices": {"form": "--choices A B ...", "many": True, "variable": True},
    "tools": {
        "form": "--tools A B ...",
        "help": "Tools that the model may call: functions, schemas or lists in variables, or JSON files. None is run.",
        "many": True,
        "variable": True,
    },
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
STEER_FLAGS = [
    Flag("--steer DIRECTION", "Steer the model with the `Direction` in this variable.", repeats=True, variable=True),
    Flag("--strength X", "With `--steer`: multiply it by this. Below 0 steers away. Default: 1.", _strength),
]
LENS_FLAGS = [
    Flag(
        "--track TOKEN",
        "Follow this token through the lens. A bare word gets its leading space; one in quotes is taken as typed.",
        _token,
        variable=True,
    ),
    Flag("--layers N ...", "Look at these layers only, as in `0,5,10-12`.", _layers, many=True),
]
BY = Flag("--by WHAT", "Tint by `probability` (the default), `entropy` or `rank`.", choices=tuple(SCALES))
PROFILE_FLAGS = [
    Flag("--profile", "Chart where the time went."),
    Flag("--no-profile", "Leave the chart out, whatever `%config` says.", key="profile", value=False),
]
