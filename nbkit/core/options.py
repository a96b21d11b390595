"""Declaring an option once, as a field of a frozen dataclass.

Its checks, its keyword and docstring entry, its flag, its `%config` trait and its slider all derive from that field.
"""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, replace
from typing import Any, TypeVar

from nbkit.core import checks
from nbkit.core.errors import InputError, did_you_mean

_TYPES: dict[str, type] = {"int": int, "float": float, "bool": bool, "str": str}
_CHECKS: dict[type, Callable[..., Any]] = {int: checks.whole, float: checks.real, bool: checks.flag, str: checks.text}
_WRAPPING: dict[str, Any] = {"subsequent_indent": " " * 8, "break_on_hyphens": False, "break_long_words": False}
_DECLARED: dict[type, dict[str, Option]] = {}


@dataclass(frozen=True)
class Option:
    """All that is known of one option. `option` takes these as arguments, but for the last two.

    Attributes:
        default: Its value when it is not passed.
        help: Whole sentences in Markdown, without the bounds or the default. They must suit a flag and a keyword.
        bounds: A number's lowest and highest value. A whole number may have only a lowest.
        one_of: The strings that it may be.
        check: Takes the name and a value, and returns the value to keep. It replaces the check of the type.
        tags: What other code selects it by, through `tagged`.
        off: The value at which it has no effect, if that is not the default.
        slider: The highest value and the step of a widget's slider.
        flag: False if no magic has a flag for it.
        short: A flag of one letter, such as `-t`.
        metavar: The word for its value in a magic's help.
        name: The field's name.
        annotation: The field's type, as written.
    """

    default: Any
    help: str
    bounds: tuple[float, ...] = ()
    one_of: Sequence[str] = ()
    check: Callable[[str, Any], Any] | None = None
    tags: Collection[str] = ()
    off: Any = None
    slider: tuple[float, float] | None = None
    flag: bool = True
    short: str | None = None
    metavar: str | None = None
    name: str = ""
    annotation: str = ""

    @property
    def kind(self) -> type | None:
        """`int`, `float`, `bool` or `str`, if the annotation is just one of these, with or without `None`."""
        return _TYPES.get(self.annotation.removesuffix(" | None"))

    @property
    def optional(self) -> bool:
        """Whether it may be `None`."""
        return self.default is None or self.annotation.endswith(" | None")

    def checked(self, value: object) -> Any:
        if (value is None and self.optional) or (type(value) is type(self.default) and value == self.default):
            return value
        if self.check:
            return self.check(self.name, value)
        if self.one_of and not (isinstance(value, str) and value in self.one_of):
            checks.refuse(self.name, f"{', '.join(self.one_of[:-1])} or {self.one_of[-1]}", value)
        return _CHECKS[self.kind](self.name, value, *self.bounds) if self.kind else value

    def described(self) -> str:
        """The help, followed by the bounds and the default."""
        facts = []
        if self.bounds:
            low, *high = (f"{bound:,}" for bound in self.bounds)
            facts.append(f"From {low} to {high[0]}." if high else f"At least {low}.")
        if self.default is not None and self.default is not MISSING:
            facts.append(f"Default: `{self.default!r}`.")
        return " ".join([self.help, *facts])


def option(default: Any, help: str, *, hash: bool | None = None, **facts: Any) -> Any:
    """A dataclass field that declares an option. `Option` explains the arguments; `default` may be `MISSING`."""
    declared = Option(default, help, **{"off": default, **facts})
    return field(default=default, hash=hash, metadata={"option": declared})


class Options:
    """The base of a frozen dataclass whose fields are made by `option`. It adds them to the docstring."""

    def __init_subclass__(cls) -> None:
        declared = {name: each for base in cls.__bases__ for name, each in _DECLARED.get(base, {}).items()}
        for name, annotation in inspect.get_annotations(cls).items():
            written = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
            if isinstance(member := vars(cls).get(name), Field) and "option" in member.metadata:
                declared[name] = replace(member.metadata["option"], name=name, annotation=written)
        _DECLARED[cls] = declared
        cls.__doc__ = documented(cls.__doc__, "Attributes", declared.values())

    def __post_init__(self, names: Collection[str] | None = None) -> None:
        """Check the options with these `names`, or else all of them, and then the rules between options."""
        for name, declared in options_of(type(self)).items():
            if names is None or name in names:
                vars(self)[name] = declared.checked(getattr(self, name))
        self._check_together()

    def _check_together(self) -> None:
        """Refuse values that are each valid, but do not go together."""

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """A pickle from before an option existed gets its default."""
        vars(self).update(_defaults(type(self)), **state)


Config = TypeVar("Config", bound=Options)


def options_of(kind: type[Options]) -> Mapping[str, Option]:
    """A config class's options by name, in the order of its fields."""
    return _DECLARED[kind]


def tagged(kind: type[Options], *tags: str) -> tuple[str, ...]:
    """The names of the options that have any of these tags."""
    return tuple(name for name, declared in options_of(kind).items() if any(tag in declared.tags for tag in tags))


def build(kind: type[Config], base: object, options: Mapping[str, Any]) -> Config:
    """A user's `options` laid over `base` (a config or `None`). What is in `base` is not checked again."""
    names = list(options_of(kind))
    for name in options:
        if name not in names:
            hint = did_you_mean(name, names) or f" The options are {', '.join(names)}."
            raise InputError(f"There is no option called {name}.{hint}")
    if base is not None and not (isinstance(base, Options) and issubclass(kind, type(base))):
        checks.refuse("config", f"a {kind.__name__}", base)
    config = object.__new__(kind)
    vars(config).update({**_defaults(kind), **(vars(base) if base else {}), **options})
    config.__post_init__(options)
    return config


def derive(config: Config, **changes: Any) -> Config:
    """`dataclasses.replace` without any check, for nbkit's own values. They must be in their checked form."""
    derived = object.__new__(type(config))
    vars(derived).update(vars(config), **changes)
    return derived


def documented(docstring: str | None, section: str, options: Iterable[Option]) -> str:
    """A Google-style docstring with these options at the end of its `section`, in place of any `**options` entry."""
    text = re.sub(r"\n    \*\*\w+:.*(\n {5,}.*)*", "", inspect.cleandoc(docstring or ""))
    entries = "".join(
        "\n" + textwrap.fill(f"{each.name}: {each.described()}", 100, initial_indent=" " * 4, **_WRAPPING)
        for each in options
    )
    if present := re.search(rf"^{section}:(\n+ .*)*", text, re.MULTILINE):
        return text[: present.end()] + entries + text[present.end() :]
    at = later.start() if (later := re.search(r"\n\n(Returns|Yields|Raises|Examples):\n", text)) else len(text)
    return f"{text[:at]}\n\n{section}:{entries}{text[at:]}" if entries else text


def _defaults(kind: type[Options]) -> dict[str, Any]:
    return {name: each.default for name, each in options_of(kind).items() if each.default is not MISSING}
