"""Turning token bytes into whole characters, and holding back what may become a stop string."""

from __future__ import annotations

import codecs
import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace

from nbkit.core.thinking import ReplyFormat, detect_format, has_closing_tag, tagged
from nbkit.core.tokens import Alternative, Token
from nbkit.decoding.thoughts import ThoughtEnd


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """A token as a backend yields it: its bytes, and whatever is known of the model's raw distribution there.

    Attributes:
        piece: The token's bytes. They need not be whole characters; nbkit joins and decodes them.
        id: Its id in the vocabulary, if the backend has ids.
        logprob: Its natural log probability, before temperature, penalties and constraints.
        entropy: The entropy of the whole distribution, in nats.
        rank: Its place among all tokens, from 1 for the likeliest.
        top: The likeliest tokens at this position, likeliest first.
        straddles: In a scored text, whether the token also holds the end of the prompt.
        forced: Whether something other than the model chose it, such as a constraint.
        constrained_logprob: Its log probability among the tokens that a constraint allowed.

    Examples:
        >>> from nbkit.plugin import Step
        >>> steps = [Step(piece=b"caf\\xc3", logprob=-0.5), Step(piece=b"\\xa9", logprob=-0.1)]
        >>> b"".join(step.piece for step in steps).decode()
        'café'
    """

    piece: bytes
    id: int | None = None
    logprob: float | None = None
    entropy: float | None = None
    rank: int | None = None
    top: list[Alternative] = field(default_factory=list)
    straddles: bool = False
    forced: bool = False
    constrained_logprob: float | None = None

    def token(self, text: str, offset: int, time_s: float | None) -> Token:
        """This step's numbers as a `Token`. nbkit calls this itself, for each step that a backend yields.

        Args:
            text: The characters that the step completes.
            offset: Where they start in the whole text.
            time_s: Seconds from the start of the request, if known.

        Examples:
            >>> from nbkit.plugin import Step
            >>> token = Step(piece=b"Hi", id=7, logprob=-0.5).token("Hi", 0, None)
            >>> token.id, token.text, token.logprob
            (7, 'Hi', -0.5)
        """
        numbers = self.logprob, self.entropy, self.rank, self.top
        return Token(self.id, text, offset, *numbers, time_s, self.straddles, self.forced, self.constrained_logprob)


def step_of(token: Token, piece: bytes) -> Step:
    return Step(piece=piece, **{each.name: getattr(token, each.name) for each in fields(Step)[1:]})


class Detokenizer:
    """`tokens` holds what is safe to show. Stop strings are looked for in the answer, after the first `min_tokens`."""

    def __init__(self, stops: Sequence[str] = (), min_tokens: int = 0, *, constrained: bool = False) -> None:
        self.tokens: list[Token] = []
        self.count = 0
        self.counted = 0
        """Toward `max_tokens` and `min_tokens`: all but a token that is only the template's space."""
        self.length = 0
        self.format = ReplyFormat(begins="answer")
        self.space = ""
        """The chat template's space before the answer. It is in the first token, and is left out of the text."""
        self._stops, self._constrained = stops, constrained
        self._min_tokens = min_tokens
        self._exempt = 0  # the length of the first `min_tokens`
        self._held: list[Token] = []
        self._pending = ""  # the end of the text, as far as it may be or begin a stop string
        self._answering = False
        self._thought: ThoughtEnd | None = None  # while the text is known to be an open thought
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def reaches(self, step: Step, limit: int) -> bool:
        """Whether this token, as the next, would bring `counted` to the limit."""
        return self.counted + self._counts(step) >= limit

    def _counts(self, step: Step) -> bool:
        return bool(self.count) or not self._constrained or step.piece != self.space.encode()

    def add(self, step: Step, time_s: float | None = None, *, last: bool = False) -> bool:
        """Take the next token, and return whether it completed a stop string."""
        text = self._decoder.decode(step.piece if self.count else step.piece.removeprefix(self.space.encode()), last)
        if not (self.count or step.id is None or self.format.closing or self.format.begins) and (own := tagged(text)):
            self.format = replace(own, calls=self.format.calls)  # a model that has a token for it
        self._held.append(step.token(text, self.length, time_s))
        if self._thought and self._thought.take(text.encode()) is not None:
            self._thought = None
        self.counted += self._counts(step)
        self.count += 1
        self.length += len(text)
        if self.counted <= self._min_tokens:
            self._exempt = self.length
        elif self._stops and self._finds_stop(text):
            return True
        # A token that has no text yet waits as well: its bytes may begin a stop string.
        safe = self.length - len(self._pending)
        while self._held and self._held[0].offset + max(1, len(self._held[0].text)) <= safe:
            self.tokens.append(self._held.pop(0))
        return False

    def stops_at(self, step: Step, stop_ids: Collection[int]) -> bool:
        """Whether this token is a stop id. As with stop strings, one in a thought counts only if it closes that."""
        if step.id not in stop_ids or self.counted < self._min_tokens:
            return False
        _, settled = self.answer_so_far(piece := step.piece.decode(errors="replace"))
        return settled or has_closing_tag(self.format, piece) or not self.format.closing

    def fork(self) -> Detokenizer:
        """Another that goes on from here, and leaves this one as it is."""
        other, copied = copy.copy(self), ("tokens", "_held", "_thought", "_decoder")
        vars(other).update({name: copy.copy(getattr(self, name)) for name in copied})
        return other

    def close(self) -> bool:
        """Release what was held, and return whether a stop string was in it.

        Bytes that never became a character end the text as U+FFFD.
        """
        unsure = self._pending and not self._answering and self._thought is None
        stopped = bool(unsure) and self._search(self.answer_so_far()[0] or "", self._stops)
        self.tokens.extend(self._held)
        self._held.clear()
        if rest := self._decoder.decode(b"", True):
            self.tokens[-1] = replace(self.tokens[-1], text=self.tokens[-1].text + rest)
            self.length += len(rest)
        return stopped

    def _finds_stop(self, text: str) -> bool:
        """Until the answer has surely begun, only a stop that names the end of the thought counts."""
        if self._answering:
            return self._search(self._pending + text, self._stops)
        if self._search(self._pending + text, [stop for stop in self._stops if has_closing_tag(self.format, stop)]):
            return True
        answer, self._answering = self.answer_so_far()
        if self._answering:
            return self._search(answer or "", self._stops)
        self._pending = max(self._pending, answer or "", key=len)
        return False

    def answer_so_far(self, more: str = "") -> tuple[str | None, bool]:
        """The text to search for stops, were `more` to follow, and whether it is surely the answer's."""
        if self._thought and self._thought.peek(more.encode()) is None:
            return None, False
        so_far = "".join(token.text for token in (*self.tokens, *self._held))
        self.format = detect_format(self.format, text := so_far + more)
        _, answer, settled = self.format.split(text)
        self._thought = ThoughtEnd(self.format, so_far.encode()) if answer is None else None
        return None if answer is None else text[max(answer.start, self._exempt) :], settled

    def _search(self, window: str, stops: Sequence[str]) -> bool:
        """`window` is the end of the text. Cut at the first stop in it, or hold back what may become one."""
        if starts := [start for stop in stops if (start := window.find(stop)) >= 0]:
            self._cut(self.length - len(window) + min(starts))
            return True
        first = max(0, len(window) - max(map(len, stops), default=0) + 1)
        tails = (window[start:] for start in range(first, len(window)))
        self._pending = next((tail for tail in tails if any(stop.startswith(tail) for stop in stops)), "")
        return False

    def _cut(self, end: int) -> None:
        for token in self._held:
            if token.offset < end or len(self.tokens) < self._min_tokens:
                self.tokens.append(replace(token, text=token.text[: end - token.offset]))
        self._held.clear()
        self._decoder.reset()
        self._pending = ""
        self.length = end
