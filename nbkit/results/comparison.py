"""How several models read the same text."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import Token
from nbkit.results.generation import Generation

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class ModelReading:
    """One model's numbers. `limit` says why some are missing."""

    name: str
    model: ModelInfo
    tokens: list[Token] | None
    kl: list[float | None] | None = None
    limit: str | None = None
    same_context: bool = True
    answer: Generation | None = None
    decoding_speed: float | None = None
    memory_bytes: int | None = None


class Difference(NamedTuple):
    """At one position, from the reference."""

    token: Token
    reference: Token | None
    kl: float | None
    top1_agrees: bool | None
    delta_logprob: float | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """The first reading is the reference."""

    text: str
    readings: list[ModelReading]

    @property
    def summary(self) -> pd.DataFrame:
        """One row a model. What cannot be known or compared is missing."""
        import pandas as pd

        rows = [self._figures(reading) for reading in self.readings]
        return pd.DataFrame(rows, pd.Index([reading.name for reading in self.readings], name="model"), dtype=float)

    @property
    def answers(self) -> dict[str, Generation]:
        """Each model's own answer to the prompt, where no text was given."""
        return {reading.name: reading.answer for reading in self.readings if reading.answer}

    @property
    def notes(self) -> list[str]:
        return [f"{each.name} {each.limit}, so some figures are missing." for each in self.readings if each.limit]

    def to_frame(self) -> pd.DataFrame:
        """One row for each model and token."""
        import pandas as pd

        rows = [
            (each.name, position, d.token.id, d.token.text, d.token.logprob, d.delta_logprob, d.kl, d.top1_agrees)
            for each in self.readings
            for position, d in enumerate(self._differences(each))
        ]
        kinds = {"model": str, "position": int, "id": "Int64", "text": str, "logprob": float, "delta_logprob": float}
        kinds |= {"kl": float, "top1_agrees": "boolean"}
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)  # type: ignore[arg-type]

    def _aligned(self, reading: ModelReading) -> bool:
        own, reference = ([token.id for token in each.tokens or []] for each in (reading, self.readings[0]))
        return bool(own) and own == reference and reading.same_context

    def _differences(self, reading: ModelReading) -> list[Difference]:
        tokens = reading.tokens or []
        if not self._aligned(reading):
            return [Difference(token, None, None, None, None) for token in tokens]
        return [
            Difference(
                own,
                theirs,
                kl,
                own.top[0].id == theirs.top[0].id if own.top and theirs.top else None,
                None if own.logprob is None or theirs.logprob is None else own.logprob - theirs.logprob,
            )
            for own, theirs, kl in zip(
                tokens, self.readings[0].tokens or [], reading.kl or [None] * len(tokens), strict=True
            )
        ]

    def _figures(self, reading: ModelReading) -> dict[str, float | None]:
        differences = self._differences(reading)
        kls = [each.kl for each in differences if each.kl is not None]
        agreements = [each.top1_agrees for each in differences if each.top1_agrees is not None]
        scored = [(token.logprob, token.text) for token in reading.tokens or [] if token.logprob is not None]
        loss, size = sum(abs(logprob) for logprob, _ in scored), sum(len(text.encode()) for _, text in scored)
        return {
            "kl_mean": statistics.fmean(kls) if kls else None,
            "kl_max": max(kls, default=None),
            "top1_agreement": statistics.fmean(agreements) if agreements else None,
            "perplexity": math.exp(min(loss / len(scored), 700)) if scored and self._aligned(reading) else None,
            "bits_per_byte": loss / math.log(2) / size if size else None,
            "decoding_speed": reading.decoding_speed,
            "memory_bytes": reading.memory_bytes,
        }

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from nbkit.results.views.comparing import comparison_view

        return comparison_view(self)._repr_mimebundle_()

    def __repr__(self) -> str:
        return f"Comparison({', '.join(repr(reading.name) for reading in self.readings)})"
