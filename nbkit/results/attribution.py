"""Which parts of a prompt an answer depends on."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbkit.core.identity import ModelInfo
from nbkit.core.segments import sentences
from nbkit.core.tokens import StopReason
from nbkit.results.codec import require_shape
from nbkit.results.profile import ProfilingData
from nbkit.results.saving import Result, load_as

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image

_IN_WORD = re.compile(r"[^\W\u3040-\u9fff]{2}")
MATTERS = math.log(2)
"""The least drop, in nats, that makes a part a source: without it, the text has half its probability."""


class Segment(NamedTuple):
    """A stretch of one message: "text", an "image" or "audio". `part` is its number, if it is a part."""

    message: int
    role: str
    kind: str
    text: str
    part: int | None


class Source(NamedTuple):
    """A sentence of the answer, as a range of its tokens, and the part that it depends on most, if any."""

    tokens: range
    part: int | None
    drop: float
    alone: float


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Attribution(Result, format="attribution"):
    """Which parts of a prompt an answer depends on. `LLM.attribute` returns it.

    The answer was scored again without each part, and with each part alone. The numbers are logprobs in nats. Those
    that an interrupt kept it from reaching are NaN.

    Attributes:
        parts: The text of each part. An image is "[image 1]", and a sound "[audio 1]".
        tokens: The text of each token of the answer.
        token_logprobs: Each token's logprob under the whole prompt, of shape (tokens,).
        token_drops: What each token loses without a part, of shape (parts, tokens).
        token_alone: What each token gains from only that part, against no part, of shape (parts, tokens).
        model: The `ModelInfo` of the model that scored it.
        notes: Remarks that are shown with the result.
        profile: The time that it took, and why it ended.

    Examples:
        >>> gen = llm.generate("Rex is a parrot. It is raining. Rex is a", raw=True, temperature=0, max_tokens=2)
        >>> why = llm.attribute(gen)
        >>> why.parts, why.token_drops.shape
        (['Rex is a parrot.', 'It is raining.', 'Rex is a'], (3, 2))
    """

    parts: list[str]
    tokens: list[str]
    token_logprobs: NDArray[np.float32]
    token_drops: NDArray[np.float32]
    token_alone: NDArray[np.float32]
    model: ModelInfo
    notes: tuple[str, ...] = ()
    profile: ProfilingData = field(default_factory=ProfilingData)
    _segments: list[Segment] = field(default_factory=list)
    _images: list[Image] = field(default_factory=list)
    _answer_start: int = 0

    @property
    def drops(self) -> NDArray[np.float32]:
        """What the answer loses without each part, of shape (parts,). It is negative for a part that opposes it.

        Examples:
            >>> gen = llm.generate("Rex is a parrot. It is raining. Rex is a", raw=True, temperature=0, max_tokens=2)
            >>> why = llm.attribute(gen)
            >>> why.parts[why.drops[:2].argmax()]
            'Rex is a parrot.'
        """
        return np.asarray(self.token_drops.sum(axis=1))

    @property
    def alone(self) -> NDArray[np.float32]:
        """What the answer gains from only that part, against no part, of shape (parts,).

        It finds a fact that is stated twice, where removing either statement costs little.

        Examples:
            >>> gen = llm.generate("Rex is a parrot. Rex is a parrot. Rex is a", raw=True, temperature=0, max_tokens=2)
            >>> (llm.attribute(gen).alone[:2] > 0).tolist()
            [True, True]
        """
        return np.asarray(self.token_alone.sum(axis=1))

    @property
    def complete(self) -> bool:
        """Whether every part was scored.

        Examples:
            >>> llm.attribute(llm.generate("Hi. Who are you?", max_tokens=2)).complete
            True
        """
        return self.profile.stop_reason is StopReason.COMPLETED

    @property
    def sources(self) -> pd.DataFrame:
        """A row for each `sentence` of the answer, with its main `source`, and that part's `drop` and `alone` for it.

        `part` is the source's place in `parts`. Both are missing where no part's removal halves the sentence's
        probability.

        Examples:
            >>> gen = llm.generate("Rex is a parrot. It is raining. Rex is a", raw=True, temperature=0, max_tokens=2)
            >>> llm.attribute(gen, parts=["Rex is a parrot.", "It is raining."]).sources["source"].tolist()
            ['Rex is a parrot.']
        """
        import pandas as pd

        rows = [
            (text_over(self, tokens).strip(), part, None if part is None else self.parts[part], drop, alone)
            for tokens, part, drop, alone in sources_of(self)
        ]
        return pd.DataFrame(rows, columns=["sentence", "part", "source", "drop", "alone"]).astype({"part": "Int64"})

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each part.

        Returns:
            The columns `part`; its `message` (from 0) and that one's `role`; `drop` and `alone` (nats); and `word`,
            the one of the answer that the part changes most.

        Examples:
            >>> gen = llm.generate("Who are you?", system="Be brief.", max_tokens=2)
            >>> llm.attribute(gen).to_frame()[["part", "role"]].values.tolist()
            [['Be brief.', 'system'], ['Who are you?', 'user']]
        """
        import pandas as pd

        placed, words = {segment.part: segment for segment in self._segments}, most_changed(self)
        rows = [
            (text, placed[part].message, placed[part].role, *found)
            for part, (text, *found) in enumerate(zip(self.parts, self.drops, self.alone, words, strict=True))
        ]
        return pd.DataFrame(rows, columns=["part", "message", "role", "drop", "alone", "word"])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Attribution:
        """Read what `save` wrote. No model is needed.

        Args:
            path: The JSON file.

        Examples:
            >>> llm.attribute(llm.generate("Hi. Who are you?", max_tokens=2)).save("why.json")
            >>> nbkit.Attribution.load("why.json").parts
            ['Hi.', 'Who are you?']
        """
        return load_as(cls, path)

    def _check(self) -> None:
        require_shape("token_logprobs", self.token_logprobs, len(self.tokens))
        for name in ("token_drops", "token_alone"):
            require_shape(name, getattr(self, name), len(self.parts), len(self.tokens))
        require_shape("images", self._images, sum(each.kind == "image" for each in self._segments))
        if sorted(each.part for each in self._segments if each.part is not None) != list(range(len(self.parts))):
            raise ValueError("its segments are not those of its parts")

    def __repr__(self) -> str:
        return f"<Attribution of {len(self.tokens)} tokens to {len(self.parts)} parts>"


def prompt_of(attribution: Attribution) -> tuple[list[Segment], list[Image]]:
    return attribution._segments, attribution._images  # noqa: SLF001


def text_over(attribution: Attribution, tokens: range) -> str:
    return "".join(attribution.tokens[tokens.start : tokens.stop])


def word_drops(attribution: Attribution) -> tuple[list[range], NDArray[np.float32]]:
    """The tokens of each word of the answer, and what it loses without each part, of shape (parts, words)."""
    pairs = enumerate(pairwise(attribution.tokens), 1)
    starts = [0, *(at for at, (last, token) in pairs if not _IN_WORD.fullmatch(last[-1:] + token[:1]))]
    words = [range(*ends) for ends in pairwise([*starts, len(attribution.tokens)])]
    return words, np.add.reduceat(attribution.token_drops, starts, axis=1)


def most_changed(attribution: Attribution) -> list[str | None]:
    """For each part, the word that loses most without it; or, if the part opposes the answer, that gains most."""
    words, by_part = word_drops(attribution)
    return [
        None if np.isnan(total) else text_over(attribution, words[(drops if total >= 0 else -drops).argmax()])
        for drops, total in zip(by_part, attribution.drops, strict=True)
    ]


def sources_of(attribution: Attribution) -> list[Source]:
    """A token belongs to the sentence in which it ends. Whitespace belongs to the one before. A thought ends one."""
    ends, text = list(accumulate(map(len, attribution.tokens))), "".join(attribution.tokens)
    answer = attribution._answer_start  # noqa: SLF001
    starts = [start for start, _ in sentences(text[:answer])] + [
        answer + start for start, _ in sentences(text[answer:])
    ]
    cuts = sorted({0, *np.searchsorted(ends, starts[1:], side="right").tolist(), len(ends)})
    found = []
    for start, stop in pairwise(cuts):
        drops = np.nan_to_num(attribution.token_drops[:, start:stop].sum(axis=1), nan=-np.inf, posinf=np.inf)
        if drops[part := int(drops.argmax())] >= MATTERS:
            alone = attribution.token_alone[part, start:stop].sum()
            found.append(Source(range(start, stop), part, float(drops[part]), float(alone)))
        else:
            found.append(Source(range(start, stop), None, math.nan, math.nan))
    return found
