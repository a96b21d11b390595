"""Reading a call's values as JSON, as Python, or as Gemma writes them."""

from __future__ import annotations

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from nbkit.core.call_format import skip_space
from nbkit.core.filled import Span

_MAX_DEPTH = 100
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORD = re.compile(r"[A-Za-z]+")
_BARE_KEY = re.compile(r"""[^\s:=,{}()\[\]<'"](?:[^\n:=,{}()\[\]<'"]*[^\s:=,{}()\[\]<'"])?""")
_PYTHON_STRING = re.compile(r"'(?:\\.|[^'\\])*'" r'|"(?:\\.|[^"\\])*"', re.DOTALL)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_CONSTANTS = {**_JSON_CONSTANTS, "True": True, "False": False, "None": None}
_STRINGS = json.JSONDecoder(strict=False)  # models put real line breaks in strings


class MalformedError(Exception):
    """A call cannot be read past `at`."""

    def __init__(self, reason: str, at: int) -> None:
        super().__init__(reason)
        self.at = at


def expected(what: str, text: str, at: int) -> MalformedError:
    at = skip_space(text, at)
    found = f"found {text[at : at + 20]!r}" if at < len(text) else "the reply ends"
    return MalformedError(f"expected {what}, but {found}", at)


class Member(NamedTuple):
    key: str
    value: Any
    span: Span


class JsonReader:
    """A cursor in a text. It gives an object's members one by one, so those before a fault are kept."""

    constants = _JSON_CONSTANTS

    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at
        self._depth = 0

    def take(self, symbol: str) -> bool:
        if found := self.text.startswith(symbol, start := skip_space(self.text, self.at)):
            self.at = start + len(symbol)
        return found

    def require(self, symbol: str) -> None:
        if not self.take(symbol):
            raise expected(symbol, self.text, self.at)

    def keys(self, marks: str = "{:}") -> Iterator[str]:
        """The caller reads a value after each key. `marks` are the two brackets, with the sign between them."""
        seen = set()
        for _ in self._items(marks[0], marks[2]):
            if (key := self._key()) in seen:
                raise MalformedError(f"it has {key[:80]} twice", self.at)
            seen.add(key)
            self.require(marks[1])
            self.at = skip_space(self.text, self.at)
            yield key

    def members(self, marks: str = "{:}") -> Iterator[Member]:
        for key in self.keys(marks):
            start, value = self.at, self.value()
            if self.at < len(self.text) or not self.text[-1].isdigit():  # a number at the end may have been cut
                yield Member(key, value, (start, self.at))

    def value(self) -> Any:
        text, self.at = self.text, skip_space(self.text, self.at)
        if text.startswith("{", self.at):
            return {key: self.value() for key in self.keys()}
        if text.startswith("[", self.at):
            return [self.value() for _ in self._items("[", "]")]
        if (string := self._string()) is not None:
            return string
        if (word := _WORD.match(text, self.at)) and word[0] in self.constants:
            self.at = word.end()
            return self.constants[word[0]]
        if (number := _NUMBER.match(text, self.at)) and math.isfinite(float(number[0])):
            self.at = number.end()
            return float(number[0]) if any(number.groups()) else int(number[0])
        raise expected("a value", text, self.at)

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        self.require(opening)
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise MalformedError(f"it is nested over {_MAX_DEPTH} deep", self.at)
        more = not self.take(closing)
        while more:
            self.at = skip_space(self.text, self.at)
            yield
            if not (more := self.take(",")) and not self.take(closing):
                raise expected(f"a comma or {closing}", self.text, self.at)
        self._depth -= 1

    def _key(self) -> str:
        if (key := self._string()) is None:
            raise expected("a key in double quotes", self.text, self.at)
        return key

    def _string(self) -> str | None:
        if not self.text.startswith('"', self.at):
            return None
        try:
            string, end = _STRINGS.raw_decode(self.text, self.at)
        except json.JSONDecodeError as error:
            reason = "a string is never closed" if error.pos == self.at else "a string has a bad escape"
            raise MalformedError(reason, error.pos) from None
        return self._taken(string, end)

    def _taken(self, string: str, end: int) -> str:
        if _SURROGATE.search(string):  # no tokenizer would take it back
            raise MalformedError("a string has half a character (a lone surrogate)", self.at)
        self.at = end
        return string


class PythonReader(JsonReader):
    """It takes JSON too, since templates mix the two."""

    constants = _CONSTANTS

    def _key(self) -> str:
        if bare := _BARE_KEY.match(self.text, self.at):
            self.at = bare.end()
            return bare[0]
        if (key := self._string()) is None:
            raise expected("a key", self.text, self.at)
        return key

    def _string(self) -> str | None:
        with suppress(MalformedError):
            if (string := super()._string()) is not None:
                return string
        if not self.text.startswith(("'", '"'), self.at):
            return None
        if not (found := _PYTHON_STRING.match(self.text, self.at)):
            raise MalformedError("a string is never closed", self.at)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of an unknown escape
                string = ast.literal_eval(found[0].replace("\n", "\\n"))
        except (SyntaxError, ValueError):
            raise MalformedError("a string has a bad escape", self.at) from None
        return self._taken(string, found.end())


class QuotedReader(PythonReader):
    """A string has a token on both sides, and no escapes."""

    def __init__(self, text: str, at: int, quote: str) -> None:
        super().__init__(text, at)
        self._quote = quote

    def _string(self) -> str | None:
        if not self.text.startswith(self._quote, self.at):
            return super()._string()
        start = self.at + len(self._quote)
        if (end := self.text.find(self._quote, start)) < 0:
            raise MalformedError("a string is never closed", self.at)
        self.at = end + len(self._quote)
        return self.text[start:end]
