"""What SIMIT imagined, what it answered, and what that cost."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.results.generation import Generation
from nbkit.simit.config import SIMITConfig

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True)
class Example:
    """One attempt at a solved example. What it did not get as far as is `None`."""

    slot: int
    attempt: int
    status: Literal["working", "kept", "dropped"] = "working"
    reason: str | None = None
    """Why it was dropped, or what is being done to it."""
    question: str | None = None
    answer: str | None = None
    description: str | None = None
    skill: str | None = None
    spec: dict[str, Any] | None = field(default=None, repr=False)
    image: Image | None = field(default=None, repr=False)
    rounds: int = 0
    score: int | None = None
    """The critic's, from 0 to 100."""
    confidence: float | None = None


@dataclass(frozen=True, kw_only=True)
class Cost:
    """Of all the requests for one question. A count is `None` if the backend did not give it."""

    time_s: float = 0.0
    requests: int = 0
    prompt_tokens: int | None = 0
    generated_tokens: int | None = 0


@dataclass(frozen=True, kw_only=True, repr=False)
class SIMITResult:
    """Plain data: it holds no model. `final` is `None` unless the model answered again, with examples."""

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
    """`completed`, `user` or `error`."""

    @property
    def p0(self) -> float | None:
        """The first answer's confidence."""
        return self.first.confidence if self.first else None

    @property
    def examples(self) -> list[Example]:
        """The candidates that were kept, in the order of the final prompt."""
        return [example for example in self.candidates if example.status == "kept"]

    @property
    def generation(self) -> Generation | None:
        """The answer that stands: the final one if it ran to its end, or else the first."""
        ended = self.final and self.final.stop_reason not in (StopReason.USER, StopReason.ERROR)
        return self.final if ended else self.first

    @property
    def answer(self) -> str:
        return self.generation.answer.strip() if self.generation else ""

    def to_frame(self) -> pd.DataFrame:
        """One row a candidate."""
        import pandas as pd

        columns = [each.name for each in fields(Example)]
        frame = pd.DataFrame([vars(example) for example in self.candidates], columns=columns)
        return frame.astype({"score": "Int64", "confidence": "float64"})

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from nbkit.simit.view import ResultView

        return ResultView().of(self)._repr_mimebundle_()

    def __str__(self) -> str:
        return self.answer

    def __repr__(self) -> str:
        return f"SIMITResult({reprlib.repr(self.answer)}, budget={self.budget}, examples={len(self.examples)})"
