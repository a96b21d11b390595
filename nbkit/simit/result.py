"""What SIMIT imagined, what it answered, and what that cost."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.results.generation import Generation
from nbkit.results.saving import Result
from nbkit.simit.config import SIMITConfig

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True)
class Example:
    """One attempt at a solved example. The fields of stages that it did not reach are `None`.

    Attributes:
        slot: Which of the budget's examples it is for, from 0.
        attempt: Which attempt at that slot it is, from 0.
        status: `working`, `kept` or `dropped`.
        reason: Why it was dropped, or what is being done to it.
        question: The question that the model invented.
        answer: Its answer.
        description: The picture in which that answer is right, in words.
        skill: The name of the skill that drew it.
        spec: The JSON that the skill drew.
        image: The picture.
        rounds: How many pictures were tried.
        score: The critic's score, from 0 to 100.
        confidence: The model's confidence in `answer`, given the picture and the question.

    Examples:
        >>> example = nbkit.simit.Example(slot=0, attempt=0, question="How many stars?", answer="5")
        >>> example.status, example.image
        ('working', None)
    """

    slot: int
    attempt: int
    status: Literal["working", "kept", "dropped"] = "working"
    reason: str | None = None
    question: str | None = None
    answer: str | None = None
    description: str | None = None
    skill: str | None = None
    spec: dict[str, Any] | None = field(default=None, repr=False)
    image: Image | None = field(default=None, repr=False)
    rounds: int = 0
    score: int | None = None
    confidence: float | None = None


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The cost of all the requests for one question. A count is `None` if the backend did not give it.

    Attributes:
        time_s: Seconds from the first request to the end.
        requests: How many requests were made.
        prompt_tokens: The tokens in all their prompts.
        generated_tokens: The tokens that the model wrote.

    Examples:
        >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
        >>> result = simit.answer("cat.png", "Is it a cat?", detail="low")
        >>> result.cost.requests, result.cost.generated_tokens
        (1, 1)
    """

    time_s: float = 0.0
    requests: int = 0
    prompt_tokens: int | None = 0
    generated_tokens: int | None = 0


@dataclass(frozen=True, kw_only=True, repr=False)
class SIMITResult(Result, format="simit-result"):
    """SIMIT's answers to one question, and the examples that it imagined. It is plain data, and holds no model.

    Attributes:
        model: The model that answered.
        config: The parameters that were used.
        seed: The seed of every request's random numbers.
        query: The prompt's pictures and text.
        first: The plain answer.
        budget: How many examples its confidence called for.
        candidates: Every attempt at an example.
        final: The answer with the examples, or `None` if the model did not answer again.
        cost: The time and the tokens of all the requests.
        timed_out: Whether the time limit ended the imagining.
        stop_reason: `completed`, `user` or `error`; `None` while the run goes on.

    Examples:
        >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
        >>> result = simit.answer("cat.png", "Is it a cat?", detail="low")
        >>> result.first.answer.strip(), result.budget, result.final
        ('Yes', 0, None)
    """

    model: ModelInfo
    config: SIMITConfig
    seed: int
    query: tuple[str | Image, ...]
    first: Generation | None = None
    budget: int | None = None
    candidates: tuple[Example, ...] = ()
    final: Generation | None = None
    cost: Cost = Cost()
    timed_out: bool = False
    stop_reason: StopReason | None = None

    @property
    def p0(self) -> float | None:
        """The first answer's confidence, from 0 to 1.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> result = simit.answer("cat.png", "Is it a cat?", detail="low")
            >>> result.p0 > 0.5
            True
        """
        return self.first.confidence if self.first else None

    @property
    def examples(self) -> list[Example]:
        """The candidates that were kept, in the order of the final prompt.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> result = simit.answer("cat.png", "Is it a cat?", detail="low")
            >>> [(example.question, example.answer) for example in result.examples]  # k_max=0 imagines none
            []
        """
        return [example for example in self.candidates if example.status == "kept"]

    @property
    def generation(self) -> Generation | None:
        """The answer that stands: the final one if it ran to its end, or else the first.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> result = simit.answer("cat.png", "Is it a cat?", detail="low")
            >>> result.generation is result.first
            True
        """
        ended = self.final and self.final.stop_reason not in (StopReason.USER, StopReason.ERROR)
        return self.final if ended else self.first

    @property
    def answer(self) -> str:
        """The text of the answer that stands, without outer white space.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> result = simit.answer("cat.png", "Is it a cat?", detail="low")
            >>> result.answer
            'Yes'
        """
        return self.generation.answer.strip() if self.generation else ""

    def to_frame(self) -> pd.DataFrame:
        """One row a candidate, with a column for each field of `Example`.

        Examples:
            >>> simit = nbkit.simit.SIMIT(vlm, nbkit.simit.SIMITConfig(k_max=0, max_tokens=1))
            >>> result = simit.answer("cat.png", "Is it a cat?", detail="low")
            >>> list(result.to_frame().columns[:6])
            ['slot', 'attempt', 'status', 'reason', 'question', 'answer']
        """
        import pandas as pd

        columns = [each.name for each in fields(Example)]
        frame = pd.DataFrame([vars(example) for example in self.candidates], columns=columns)
        return frame.astype({"score": "Int64", "confidence": "float64"})

    def __str__(self) -> str:
        return self.answer

    def __repr__(self) -> str:
        return f"SIMITResult({reprlib.repr(self.answer)}, budget={self.budget}, examples={len(self.examples)})"
