"""Keeping data apart from control tokens.

A text is first tokenized as it is. If that gives a control token whose spelling overlaps data, the text is cut inside
that spelling, and the pieces are tokenized one by one. So ordinary text keeps its ids, and any tokenizer will do.
"""

from __future__ import annotations

import itertools
import re
import secrets
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from nbkit.core.errors import InputError
from nbkit.core.filled import Span, as_data, spans_of, with_spans
from nbkit.core.messages import Message, Prompt, text_of
from nbkit.core.thinking import TAG, ReplyFormat, find_closing

# Digits pass unchanged through whatever a template does to a text, such as tojson or upper.
MARK = str(10**17 + secrets.randbelow(9 * 10**17))
# Tokens of these shapes delimit turns, even where a tokenizer does not call them special.
TURN = re.compile(
    r"<[|｜][^<>\s]{1,60}>|<[^<>\s]{1,60}[|｜]>|\[\|\w{1,40}\|\]|〈\|\w{1,40}\|〉|<(?:start|end)_of_\w{1,40}>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|gMASK)\]|\]~!?b[\[\]]|\[e~\["
    r"|<(?:seed:)?[be]os>|<[BE]OS_TOKEN>|<sop>|<SPECIAL_\d{1,4}>"
)
_USUAL = re.compile(rf"{TURN.pattern}|</?s>")
_BRACKETED = re.compile(r"[^\w\s].*\w.*[^\w\s]")
_LAST_WORD = re.compile(r".*[^\W_](?=.)", re.DOTALL)


class ControlTokens:
    """One tokenizer's control tokens. `in_turns` says whether the chat template writes a text between turns."""

    def __init__(
        self,
        encode: Callable[[str], list[int]],
        spelling: Callable[[int], str],
        is_special: Callable[[int], bool],
        in_turns: Callable[[str], bool],
    ) -> None:
        self._encode, self._spelling, self._is_special, self._in_turns = encode, spelling, is_special, in_turns
        self._known: dict[int, str | None] = {}

    def among(self, ids: Iterable[int]) -> set[str]:
        """The spellings of those that are control tokens."""
        return set(filter(None, map(self._control, set(ids))))

    def cut(
        self, text: str, ids: list[int], encode_cut: Callable[[str], list[int]], markers: Collection[str] = ()
    ) -> tuple[str, list[int]]:
        """`text`, whose ids as it stands are `ids`, with a `MARK` at each cut; and its ids after the cuts."""
        cut, spellings = text, set[str]()
        while spans_of(text) and (new := {*markers, *self.among(ids)} - spellings):  # one may have hidden another
            spellings |= new
            if (again := _with_cuts(text, spellings)) != cut:
                cut, ids = again, encode_cut(again)
        if spans_of(text):
            self.require_spelt(cut, ids)
        return cut, ids

    def require_spelt(self, text: str, ids: Sequence[int]) -> None:
        """A tokenizer that folds letter case or width may find a control token that the text does not spell."""
        for token, count in Counter(ids).items():
            if (spelling := self._control(token)) and "unk" not in spelling.lower() and text.count(spelling) < count:
                raise InputError(
                    f"This tokenizer reads a look-alike of {spelling} in the text as that control token. Take it out."
                )

    def _control(self, token: int) -> str | None:
        if token not in self._known:
            spelling = self._spelling(token).strip()
            ordinary = len(spelling) < 2 and spelling.isascii()  # some pad with "!", or end with a line break
            delimits = is_bracketed(spelling) and (TURN.fullmatch(spelling) or self._in_turns(spelling))
            control = delimits or (not ordinary and self._is_special(token))
            self._known[token] = spelling if control and token in self._encode(spelling) else None
        return self._known[token]


class DataMarker:
    """Puts a `MARK` wherever one of the `spellings` may begin in data, to find the place again after the template."""

    def __init__(self, spellings: Collection[str], known: ReplyFormat) -> None:
        # The rest of a spelling may follow in the next message, or after a switch such as /think that is taken out.
        starts = {rf"{re.escape(each[0])}(?={re.escape(each[1:2])}|/|\s*\Z)" for each in spellings}
        self._start = re.compile("|".join(sorted(starts)) or "(?!)")
        self._known = known
        self.count = 0

    def message(self, message: Message) -> Message:
        marked: Message = self.value(message)
        if message["role"] == "assistant" and isinstance(content := message["content"], str):
            spans, pieces, at = spans_of(as_reply(content, self._known)), [], 0
            for start, end in spans:
                pieces += [content[at:start], self.value(content[start:end])]
                at = end
            return {**marked, "content": "".join(pieces) + content[at:]}
        return marked

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            marked, count = self._start.subn(rf"\g<0>{MARK}", value)
            self.count += count
            return marked
        if isinstance(value, Mapping):
            return {self.value(key): self.value(each) for key, each in value.items()}
        return list(map(self.value, value)) if isinstance(value, (list, tuple)) else value


def unmarked(text: str, spellings: Collection[str]) -> str | None:
    """A rendered text with a span in place of each mark; or `None` if no mark is inside one of the `spellings`."""
    pieces = text.split(MARK)
    whole = with_spans("".join(pieces), ((at, at) for at in itertools.accumulate(map(len, pieces[:-1]))))
    forged = list(_forged(whole, spellings))
    return with_spans(whole, forged) if forged else None


def as_reply(text: str, known: ReplyFormat) -> str:
    """A model's reply as data, but for the markers around its thought and in its calls."""
    reply = _around_thought(text, known)
    if spans_of(text) or not known.calls or (start := known.calls.find(text)) is None:
        return reply
    tags = {tag for marker in known.calls.markers for tag in TAG.findall(marker)}
    edges = [at for found in TAG.finditer(text, start) if found[0] in tags for at in found.span()]
    in_calls = zip([start, *edges[1::2]], [*edges[::2], len(text)], strict=True)
    return with_spans(text, [*((begin, min(end, start)) for begin, end in spans_of(reply) if begin < start), *in_calls])


def _around_thought(text: str, known: ReplyFormat) -> str:
    if spans_of(text) or not known.closing:
        return as_data(text)
    thought, answer, _ = known.split(text)
    if thought is None and not (answer and answer.start):
        # Where the template opens a thought, a reply only closes it.
        closed = find_closing(known, text) if not known.begins else None
        return with_spans(text, [(0, closed.start()), (closed.end(), len(text))]) if closed else as_data(text)
    return with_spans(text, [(part.start, part.stop) for part in (thought, answer) if part] or [(0, 0)])


def is_bracketed(spelling: str) -> bool:
    """Tokenizers split letters from punctuation, so such a token is nearly always one that was added."""
    ends = spelling[:1] + spelling[-1:]  # to `re`, the vowel signs of Hindi and Thai are not parts of words
    return bool(_BRACKETED.fullmatch(spelling)) and all(unicodedata.category(each)[0] in "PS" for each in ends)


def usual_spellings(text: str) -> list[str]:
    """For a tokenizer that cannot be asked: whatever in `text` is a control token of a known family."""
    return _USUAL.findall(text)


def refuse_forged(prompt: Prompt | None, raw: bool, spellings_in: Callable[[str], Iterable[str]], reader: str) -> None:
    """For a `reader` that takes only text, and would find control tokens in the data."""
    typed = raw and isinstance(prompt, str)
    for text in [str(prompt)] if typed else map(as_data, _strings(prompt)):
        for start, end in _forged(text, set(spellings_in(text))):
            raise InputError(
                f"The text holds {text[start:end]}, which {reader} may read as a control token, and not as text. "
                "Take it out, or use an in-process backend, which keeps it as text."
            )


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        if isinstance(value, Mapping) and "role" in value and isinstance(value.get("content"), list):
            yield text_of(value["content"])
        for each in [*value, *value.values()] if isinstance(value, Mapping) else value:
            yield from _strings(each)


def _forged(text: str, spellings: Collection[str]) -> Iterator[Span]:
    """Where spellings overlap the data, in order."""
    spans = iter(spans_of(text))
    span = next(spans, None)
    for start, end in sorted(place for each in spellings for place in _places(each, text)):
        while span and span[1] <= start:
            span = next(spans, None)
        if span and span[0] < end:
            yield start, end


def _places(spelling: str, text: str) -> Iterator[Span]:
    start = -1
    while (start := text.find(spelling, start + 1)) >= 0:
        yield start, start + len(spelling)


def _with_cuts(text: str, spellings: Collection[str]) -> str:
    """Each is cut after its last word, where a tokenizer would split it anyway."""
    cuts = set()
    for start, end in _forged(text, spellings):
        if end - start == 1:
            raise InputError(f"This tokenizer reads {text[start]} only as a control token. Take it out of the text.")
        word = _LAST_WORD.match(text[start:end])
        cuts.add(start + (word.end() if word else 1))
    return MARK.join(text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)]))
