"""Splitting and parsing a magic's line. Backslashes, dollar signs and braces mean nothing here."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbkit.core.errors import InputError, did_you_mean

# A quote opens at the start of an argument or after `--option=`, and closes where a space or the end follows.
_QUOTED = re.compile(r"""(--[\w-]+=)?(["'])(?:(.*?)\2(?=\s|$))?""", re.DOTALL)
_BARE = re.compile(r"\S+")


class Word(NamedTuple):
    text: str
    quoted: bool = False
    """A quoted word is always a value, even if it begins with a dash."""


@dataclass(frozen=True)
class Option:
    """`flags` ends with the long form. Without a `metavar` it sets `value`, unless one of `choices` follows."""

    flags: tuple[str, ...]
    help: str
    metavar: str | None = None
    parse: Callable[[str], object] = str
    choices: Sequence[str] = ()
    key: str = ""
    value: object = True
    repeats: bool = False
    pairs: bool = False
    """It repeats, and `parse` gives the keys and values of a dict."""
    many: bool = False
    """Takes every following word, up to the next option."""

    @property
    def name(self) -> str:
        return self.key or self.flags[-1].lstrip("-").replace("-", "_")


@dataclass(frozen=True)
class Command:
    name: str
    usage: str
    about: str
    options: Sequence[Option] = ()
    most_positionals: int = 1

    @property
    def flags(self) -> dict[str, Option]:
        return {flag: option for option in self.options for flag in option.flags}

    def parse(self, line: str) -> tuple[list[str], dict[str, Any]]:
        """The positional arguments, and the options that were given."""
        words = split(line)[::-1]
        positionals: list[str] = []
        values: dict[str, Any] = {}
        while words:
            word = words.pop()
            if not _is_flag(word):
                positionals.append(word.text)
                continue
            flag, attached = self._flag_and_value(word.text)
            option = self.flags[flag]
            if option.metavar is None:
                if attached is not None and not option.choices:
                    raise InputError(f"{flag} takes no value. Write just {flag}.")
                if attached is None and words and words[-1].text.lower() in option.choices:
                    attached = words.pop().text.lower()
                values[option.name] = option.value if attached is None else _parsed(flag, option, attached)
                continue
            given = [] if attached is None else [attached]
            while words and (option.many or not given) and not self._begins_option(words[-1]):
                given.append(words.pop().text)
            if not given:
                raise InputError(f"{flag} needs a value, as in {flag} {option.metavar}.")
            parsed = [_parsed(flag, option, text) for text in given]
            if option.pairs:
                values.setdefault(option.name, {}).update(parsed)
                continue
            values[option.name] = (
                [*values.get(option.name, []), *parsed] if option.repeats or option.many else parsed[0]
            )
        if len(positionals) > self.most_positionals:
            raise InputError(
                f"{self.name} did not expect {positionals[self.most_positionals]!r}. "
                f"Put quotes around a value with spaces. The form is: {self.name} {self.usage}"
            )
        return positionals, values

    def help(self) -> str:
        rows = [(", ".join(o.flags) + (f" {o.metavar}" if o.metavar else ""), o.help) for o in self.options]
        width = max((len(left) for left, _ in rows), default=0)
        table = [f"  {left:<{width}}  {right}" for left, right in rows]
        parts = [f"{self.name} {self.usage}", textwrap.dedent(self.about).strip()]
        return "\n\n".join([*parts, "\n".join(["Options:", *table])] if rows else parts)

    def _flag_and_value(self, text: str) -> tuple[str, str | None]:
        flag, equals, value = text.partition("=")
        flag = flag.replace("_", "-")
        if flag in self.flags:
            return flag, value if equals else None
        if text[:2] in self.flags and text[2] in "0123456789.":
            return text[:2], text[2:]
        hint = did_you_mean(flag, self.flags) or f" Run {self.name}? for the list."
        raise InputError(f"{self.name} has no option {flag}.{hint}")

    def _begins_option(self, word: Word) -> bool:
        return _is_flag(word) and (word.text.startswith("--") or word.text in self.flags)


def split(line: str) -> list[Word]:
    words, position = [], 0
    while bare := _BARE.search(line, position):
        if quoted := _QUOTED.match(line, bare.start()):
            option, quote, text = quoted.groups()
            if text is None:
                raise InputError(f"The quote that opens {bare[0][:40]} is never closed. End the value with {quote}.")
            words.append(Word(option + text) if option else Word(text, quoted=True))
        else:
            words.append(Word(bare[0]))
        position = (quoted or bare).end()
    return words


def _is_flag(word: Word) -> bool:
    return not word.quoted and re.match("--?[A-Za-z]", word.text) is not None


def _parsed(flag: str, option: Option, text: str) -> object:
    if option.choices and text not in option.choices:
        raise InputError(f"{flag} must be one of {', '.join(option.choices)}, not {text!r}.")
    try:
        return option.parse(text)
    except InputError:
        raise
    except ValueError:
        wanted = "a whole number" if option.parse is int else "a number"
        raise InputError(f"{flag} must be {wanted}, not {text[:40]!r}.") from None
