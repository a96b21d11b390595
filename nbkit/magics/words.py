"""Splitting a magic's line into words. Backslashes, dollar signs and single braces mean nothing here."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from nbkit.core.errors import InputError

_PLACEHOLDER = r"\{\{ ?\w[\w.]*(?:\[[^\[\]]*\][\w.]*)* ?\}\}"
_BARE = re.compile(rf"(?:{_PLACEHOLDER}|\S)+")
# A quote opens at the start of an argument or after `--option=`, and closes where a space or the end follows.
_QUOTED = re.compile(r"""(--[\w-]+=)?(["'])(?:(.*?)\2(?=\s|$))?""", re.DOTALL)
_FLAG = re.compile(r"(?:--?|[\N{EN DASH}\N{EM DASH}])[A-Za-z]")
# In a list, a comma ends a word too.
_ITEM = re.compile(
    rf"""(?P<gap>[\s,]*)(?:(?P<quote>["'])(?:(?P<quoted>.*?)(?P=quote)(?=[\s,]|$))?|(?:{_PLACEHOLDER}|[^\s,])+)""",
    re.DOTALL,
)
_BRACKETED = re.compile(r"\s*(?!.\s+[\])}])(\[[^\[\]]*\]|\([^()]*\)|\{[^{}]*\})(?=\s*$|\s+--?[A-Za-z])")


class Word(NamedTuple):
    text: str
    quoted: bool = False
    """A quoted word is always a value, even if it begins with a dash."""

    @property
    def is_flag(self) -> bool:
        return not self.quoted and _FLAG.match(self.text) is not None


def split(line: str, lists: Collection[str] = (), flags: Collection[str] = ()) -> list[Word]:
    """`--option=value` is two words, the first of which ends in `=`.

    Each of `lists` is followed by a list, which ends at a long option or at one of `flags`.
    """
    words: list[Word] = []
    position = 0
    while bare := _BARE.search(line, position):
        flag, equals, _ = bare[0].partition("=")
        if flag.replace("_", "-") in lists:
            items, position = _list(flag, line, bare.start() + len(flag + equals), flags)
            words += [Word(flag), *items]
        elif quoted := _QUOTED.match(line, bare.start()):
            if quoted[3] is None and any(word.text.startswith('{"') and not word.quoted for word in words):
                raise InputError("""JSON with spaces needs single quotes around it, as in '{"type": "object"}'.""")
            if quoted[3] is None:
                raise _never_closed(bare[0], quoted[2])
            words += [*([Word(quoted[1])] if quoted[1] else []), Word(quoted[3], quoted=True)]
            position = quoted.end()
        else:
            attached = equals and begins_option(Word(flag), flags)
            words += [Word(flag + equals), Word(bare[0][len(flag) + 1 :])] if attached else [Word(bare[0])]
            position = bare.end()
    return words


def begins_option(word: Word, flags: Collection[str]) -> bool:
    return word.is_flag and (word.text.startswith("--") or word.text.partition("=")[0] in flags)


def _list(flag: str, line: str, position: int, flags: Collection[str]) -> tuple[list[Word], int]:
    """The items, which either spaces or commas part, and where they end."""
    if bracketed := _BRACKETED.match(line, position):
        return _list(flag, bracketed[1][1:-1], 0, ())[0], bracketed.end()
    items: list[Word] = []
    gaps: list[str] = []
    while item := _ITEM.match(line, position):
        if item["quote"] and item["quoted"] is None:
            raise _never_closed(line[item.start("quote") :].split()[0], item["quote"])
        word = Word(item["quoted"], quoted=True) if item["quote"] else Word(line[item.end("gap") : item.end()])
        if begins_option(word, flags):
            break
        items.append(word)
        gaps.append(item["gap"])
        position = item.end()
    last_comma = line.startswith(",", position)
    if re.match(r"\s*,", line[position + last_comma :]) or (items and _is_unclear(items, gaps, last_comma)):
        raise InputError(
            f"It is unclear where the values of {flag} part. Put quotes around each one that holds a space or "
            f'punctuation, as in: {flag} "not sure" "1,000" yes'
        )
    return items, position + last_comma


def _is_unclear(items: list[Word], gaps: list[str], last_comma: bool) -> bool:
    first, *between = gaps
    commas = [gap for gap in between if "," in gap]
    if "," in first or any(not re.fullmatch(r",\s*", gap) for gap in commas):
        return True
    if (commas or last_comma) and len(commas) < len(between):
        return True
    bare = ["" if item.quoted else item.text for item in items]
    for before, gap, after in zip(bare, between, bare[1:], strict=False):
        thousands = gap == "," and before[-1:].isdigit() and re.match(r"\d{3}\b", after)
        if thousands and (after[0] == "0" or set(between) != {","}):
            return True
    joined = len(bare) % 2 == 1 and set(bare[1::2]) in ({"|"}, {"/"}, {"or"})
    return joined or any(re.fullmatch(r"[\u201c\u2018].+|.*\w;", text) for text in bare)


def _never_closed(word: str, quote: str) -> InputError:
    return InputError(f"The quote that opens {word[:40]} is never closed. End the value with {quote}.")
