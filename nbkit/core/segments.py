"""Where a text's sentences, words, lines and paragraphs are."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator

from nbkit.core.filled import Span

_CLOSERS = r"""["'”’»)\]*_」』）]{0,4}"""
_CITATIONS = r"(?:\[[\w ,–^-]{1,20}\]){0,9}"
_SENTENCE_END = re.compile(rf"[.!?…]{_CLOSERS}{_CITATIONS}(?=\s)|[。！？।؟](?![。！？]){_CLOSERS}|\n")
_NEVER_LAST = re.compile(r"(?<!\w)(?:Mr|Mrs|Ms|Dr|Prof|Mt|Fig|Eq|Vol|vs|cf|approx|e\.g|i\.e)\.\Z")
_INITIALS = re.compile(r"(?<![\w'’])(?:St|Jr|Sr|[A-Z]|(?:[A-Za-z]\.)+[A-Za-z])\.\Z")
# These often end a sentence too, so they do unless a small letter or a digit follows.
_MAYBE_LAST = re.compile(
    r"(?:(?<!\w)(?:etc|al|Inc|Ltd|Co|No|pp?|Jan|Feb|Aug|Sept?|Oct|Nov|Dec|[ap]\.m)\.|\.\.\.|…|[.!?][\"'”’»)])\Z"
)
_LIST_NUMBER = re.compile(r"\s*(?:#+ )?[*_]{0,2}(?:\d{1,3}|[A-Za-z])\.[*_]{0,2}")
_GOES_ON = re.compile(r"[ \t]*[a-z\d]")
_NEW_SENTENCE = re.compile(r"\s+(?:The|It|This|That|They|He|She|We|There|What|Which|Who|How|Why|Is|In|Then)\b")
_WRAPPED = re.compile(r"[^\n]{39}[\w,;][ \r]{0,2}\n[ \t]*[a-z](?![.)]|\w*\s*[:=(])")
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf" ?(?:[{_IDEOGRAPHS}]|[^\s{_IDEOGRAPHS}]+)")


def sentences(text: str) -> list[Span]:
    """A line's end is also a sentence's, unless the line looks like prose that was wrapped."""
    ends = [0]
    for found in _SENTENCE_END.finditer(text):
        if _ends_sentence(text, ends[-1], found):
            ends.append(found.end())
    return list(_between(text, ends))


def words(text: str) -> list[Span]:
    """Each has the space before it, as a token does. In Chinese and Japanese, each character is one."""
    return [found.span() for found in _WORD.finditer(text)]


def lines(text: str) -> list[Span]:
    return list(_between(text, [0, *(found.end() for found in re.finditer(r"\n", text))]))


def paragraphs(text: str) -> list[Span]:
    return list(_between(text, [0, *(found.end() for found in re.finditer(r"\n[^\S\n]*\n", text))]))


SPLITTERS: dict[str, Callable[[str], list[Span]]] = {
    each.__name__: each for each in (sentences, words, lines, paragraphs)
}


def _ends_sentence(text: str, start: int, found: re.Match[str]) -> bool:
    end = found.end()
    if found[0] == "\n":
        return not any(_WRAPPED.match(text, at) for at in range(max(0, end - 43), end - 40))
    recent = max(start, end - 16)
    if _NEVER_LAST.search(text, recent, end) or (recent == start and _LIST_NUMBER.fullmatch(text, start, end)):
        return False
    if _MAYBE_LAST.search(text, recent, end):
        return not _GOES_ON.match(text, end)
    return not _INITIALS.search(text, recent, end) or bool(_NEW_SENTENCE.match(text, end))


def _between(text: str, cuts: Iterable[int]) -> Iterator[Span]:
    """The stretches from each cut to the next, without the whitespace around them."""
    starts = list(cuts)
    for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
        if kept := (piece := text[start:end]).strip():
            first = start + len(piece) - len(piece.lstrip())
            yield first, first + len(kept)
