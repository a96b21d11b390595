"""Parsing a magic's line."""

from __future__ import annotations

import difflib
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from nbkit.core.errors import InputError
from nbkit.magics.words import Word, begins_option, split

_MAY_HOLD_SPACES = {"TEXT", "PATTERN", "SCHEMA", "GRAMMAR", "TEMPLATE", "IMAGE", "FILE", "KEY=VALUE"}
_PLAIN_VALUE = re.compile(r"[-+]?[\d.,-]*\d|true|false|yes|no|on|off|none", re.IGNORECASE)


class Bare(str):
    """An option's value that had no quotes, and so may be a variable's name."""


class Stray(str):
    """A positional argument that may belong to a flag. If it names no model, `mistake` is the error to give."""

    mistake: str


@dataclass(frozen=True)
class Flag:
    """One flag of a magic.

    Attributes:
        form: As its help shows it: the spellings, the long one last, and any metavar. Such as `-o --output NAME`.
        help: What it does.
        parse: Converts one typed value.
        choices: The values that it takes. If it has no metavar, one of them may follow it.
        key: Its name among the parsed options, if that is not its long spelling.
        value: What it sets when no value follows.
        repeats: It may be given again, and gives a list.
        pairs: It may be given again, and `parse` gives a key and a value for a dict.
        many: It takes a list, up to the next flag.
        optional: If it has no metavar, the pattern of a value that may follow it.
        variable: A value without quotes is a `Bare`.
    """

    form: str
    help: str
    parse: Callable[[str], object] = str
    choices: Sequence[str] = ()
    key: str = ""
    value: object = True
    repeats: bool = False
    pairs: bool = False
    many: bool = False
    optional: str | None = None
    variable: bool = False

    @property
    def spellings(self) -> list[str]:
        return [word for word in self.form.split() if word.startswith("-")]

    @property
    def metavar(self) -> str | None:
        return " ".join(self.form.split()[len(self.spellings) :]) or None

    @property
    def name(self) -> str:
        return self.key or self.spellings[-1].lstrip("-").replace("-", "_")


@dataclass(frozen=True)
class Command:
    """The syntax of a magic's line. Its parsing, help and Tab completion all come from this."""

    name: str
    usage: str
    options: Sequence[Flag] = ()
    most_positionals: int = 1

    @cached_property
    def flags(self) -> dict[str, Flag]:
        return {spelling: option for option in self.options for spelling in option.spellings}

    def parse(self, line: str) -> tuple[list[str], dict[str, Any]]:
        """The positional arguments, and the options that were given."""
        flags = self.flags
        words = split(line, [flag for flag in flags if flags[flag].many], flags)[::-1]
        positionals: list[str] = []
        values: dict[str, Any] = {}
        mistake = None
        while words:
            word = words.pop()
            if not word.is_flag:
                positionals.append(_positional(word, mistake or self._keyword_mistake(word)))
                continue
            flag, given = self._flag_and_values(word.text, words)
            option = flags[flag]
            parsed = [_parsed(flag, option, each) for each in given]
            if option.pairs:
                values.setdefault(option.name, {}).update(parsed)
            elif option.repeats or option.many:
                values.setdefault(option.name, []).extend(parsed)
            else:
                values[option.name] = parsed[0] if parsed else option.value
            following = list(takewhile(lambda each: not each.is_flag, reversed(words)))
            mistake = _mistake(flag, option, given, following) if following else None
        if len(positionals) > self.most_positionals:
            raise InputError(self._too_many(positionals))
        return positionals, values

    def help(self, about: str) -> str:
        width = max((len(option.form) for option in self.options), default=0) + 2
        rows = [f"  {option.form:<{width}}{option.help.replace('`', '')}" for option in self.options]
        table = "\n".join(textwrap.fill(row, 120, subsequent_indent=" " * (width + 2)) for row in rows)
        return f"{self.name} {self.usage}\n\n{about}" + (f"\n\nOptions:\n{table}" if rows else "")

    def _flag_and_values(self, text: str, words: list[Word]) -> tuple[str, list[Word]]:
        """Takes the values off `words`, whose last is the next one."""
        flags, flag = self.flags, text.removesuffix("=").replace("_", "-")
        if flag not in flags:
            if text[:2] in flags and flags[text[:2]].metavar and text[2] in "0123456789.":
                return text[:2], [Word(text[2:])]
            raise InputError(f"{self.name} has no option {flag}. {self._instead_of(flag)}")
        option, given = flags[flag], [words.pop()] if text.endswith("=") else []
        if option.metavar is None:
            if given and not (option.choices or option.optional):
                raise InputError(f"{flag} takes no value. Write just {flag}.")
            own = option.optional or "|".join(option.choices)
            if own and words and not given and re.fullmatch(own, words[-1].text.lower()):
                given.append(words.pop() if _is_variable(option, words[-1]) else Word(words.pop().text.lower()))
            return flag, given
        while words and (option.many or not given) and not begins_option(words[-1], flags):
            given.append(words.pop())
        if not given:
            raise InputError(f"{flag} needs a value, as in {flag} {option.metavar}.")
        return flag, given

    def _instead_of(self, flag: str) -> str:
        typed = re.sub(r"^\W+", "", flag).lower()
        names = [each[2:] for each in self.flags if each.startswith("--")]
        near = (
            [name for name in names if name.startswith(typed) or typed.startswith(f"{name}-")]
            or difflib.get_close_matches(typed, names, n=1, cutoff=0.75)
            or [name for name in names if typed in name.split("-")]
        )
        if near:
            return f"Did you mean {' or '.join(f'--{name}' for name in near[:3])}?"
        return f"The form is: {self.name} {self.usage}. Run {self.name}? for the list."

    def _keyword_mistake(self, word: Word) -> str | None:
        key, equals, value = word.text.partition("=")
        flag = f"--{key.replace('_', '-')}"
        return f"An option begins with dashes. Write {flag} {value[:40]}" if equals and flag in self.flags else None

    def _too_many(self, positionals: list[str]) -> str:
        if stray := next((each for each in positionals if isinstance(each, Stray)), None):
            return stray.mistake
        body = " The cell's text goes under this line." if self.name.startswith("%%") else ""
        return (
            f"{self.name} did not expect {positionals[self.most_positionals][:40]!r}. "
            f"Put quotes around a value with spaces.{body} The form is: {self.name} {self.usage}"
        )


def _positional(word: Word, mistake: str | None) -> str:
    if mistake is None:
        return word.text
    stray = Stray(word.text)
    stray.mistake = mistake
    return stray


def _mistake(flag: str, option: Flag, given: list[Word], following: list[Word]) -> str | None:
    """The error to give if the words after a flag turn out to have been meant as its value."""
    after, first = following[0].text[:40], " A model's name goes before the options."
    if option.metavar in _MAY_HOLD_SPACES and not given[0].quoted:
        whole = textwrap.shorten(" ".join(word.text for word in [*given, *following]), 80, placeholder=" ...")
        quote, again = "'" if '"' in whole else '"', f", or repeat {flag} for each" * (option.repeats or option.pairs)
        return (
            f"{flag} took only {given[0].text[:40]!r}, and {after!r} is left over. "
            f"Put quotes around a value with spaces{again}: {flag} {quote}{whole}{quote}"
        )
    if option.repeats or option.pairs:
        return f"{flag} takes one value, and {after!r} is left over. Repeat {flag} for each.{first}"
    if option.choices and not given:
        return f"{flag} takes one of {', '.join(option.choices)}, or nothing, not {after!r}.{first}"
    if _PLAIN_VALUE.fullmatch(after):
        return f"{flag} takes {'one' if given else 'no'} value, and {after!r} is left over. Leave it out."
    return None


def _is_variable(option: Flag, word: Word) -> bool:
    return option.variable and word.text.startswith("{{")


def _parsed(flag: str, option: Flag, word: Word) -> object:
    if option.choices and word.text not in option.choices and not _is_variable(option, word):
        raise InputError(f"{flag} must be one of {', '.join(option.choices)}, not {word.text!r}.")
    try:
        value = option.parse(word.text)
    except InputError:
        raise
    except ValueError:
        wanted = "a whole number" if option.parse is int else "a number"
        raise InputError(f"{flag} must be {wanted}, not {word.text[:40]!r}.") from None
    return Bare(value) if option.variable and not word.quoted else value
