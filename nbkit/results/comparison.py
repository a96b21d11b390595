"""How several models read the same text."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import Token
from nbkit.results.codec import require_shape
from nbkit.results.generation import Generation
from nbkit.results.saving import Result

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class ModelReading:
    """One model's tokens of the text, with `kl` from the reference at each. `limit` says why figures are missing.

    If layers were compared, `relative_error` and `cosine` have a number for each.
    """

    name: str
    model: ModelInfo
    tokens: list[Token] | None
    kl: list[float | None] | None = None
    limit: str | None = None
    same_context: bool = True
    answer: Generation | None = None
    decoding_speed: float | None = None
    memory_bytes: int | None = None
    relative_error: list[float] | None = None
    cosine: list[float] | None = None


class Difference(NamedTuple):
    """How a model differs from the reference at one position."""

    token: Token
    reference: Token | None
    kl: float | None
    top1_agrees: bool | None
    delta_logprob: float | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(Result, format="comparison"):
    """How several models score the same text, token by token. `nbkit.compare` returns it.

    A notebook shows the summary, a heatmap of KL divergence for each model, and the tokens that differ most. If
    layers were compared, it also charts each model's error by layer.

    Attributes:
        text: The text that every model scored.
        readings: One for each model, with its `name`, `model`, `tokens` and per-token `kl`. The first is the reference.

    Examples:
        >>> result = nbkit.compare({"a": llm, "b": llm}, prompt="One, two, three,", raw=True, max_tokens=2)
        >>> result.text, [reading.name for reading in result.readings]
        (' four,', ['a', 'b'])
    """

    text: str
    readings: list[ModelReading]

    @property
    def summary(self) -> pd.DataFrame:
        """A DataFrame with a row for each model, indexed by name. What cannot be known or compared is missing.

        Returns:
            The columns `kl_mean` and `kl_max` (KL(reference ‖ model), in nats), `top1_agreement` (the share of
            positions with the same likeliest token), `perplexity`, `bits_per_byte`, `decoding_speed` (tokens a second)
            and `memory_bytes` (the size of the weights).

        Examples:
            >>> result = nbkit.compare({"a": llm, "b": llm}, prompt="One, two, three,", raw=True, max_tokens=2)
            >>> result.summary["top1_agreement"].to_dict()
            {'a': 1.0, 'b': 1.0}
        """
        import pandas as pd

        rows = [summary_row(reading, self.readings[0]) for reading in self.readings]
        return pd.DataFrame(rows, pd.Index([reading.name for reading in self.readings], name="model"), dtype=float)

    @property
    def layers(self) -> pd.DataFrame:
        """A DataFrame with a row for each model and layer. It is empty unless `compare` had `layers=True`.

        Returns:
            The columns `model`, `layer`, `relative_error` and `cosine`. They set the model's residual stream after
            that block against the reference's: the mean over positions of ‖model − reference‖ / ‖reference‖, and of
            the cosine. A prompt's positions count too, but for those of images and sounds.

        Examples:
            >>> models = {"whole": llm, "cut": llm.without_heads([(9, 6)])}
            >>> layers = nbkit.compare(models, text="One, two, three, four.", layers=True).layers
            >>> layers[layers.relative_error > 1e-4][["model", "layer"]].values.tolist()[:2]
            [['cut', 9], ['cut', 10]]
        """
        import pandas as pd

        rows = [
            (each.name, layer, *figures)
            for each in self.readings
            for layer, figures in enumerate(zip(each.relative_error or [], each.cosine or [], strict=True))
        ]
        kinds = {"model": str, "layer": int, "relative_error": float, "cosine": float}
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)

    @property
    def answers(self) -> dict[str, Generation]:
        """Each model's own answer to the prompt, by name. It is empty if a `text` was given.

        Examples:
            >>> result = nbkit.compare({"a": llm, "b": llm}, prompt="One, two, three,", raw=True, max_tokens=2)
            >>> result.answers["b"].text
            ' four,'
        """
        return {reading.name: reading.answer for reading in self.readings if reading.answer}

    @property
    def notes(self) -> list[str]:
        """A sentence for each model that lacks some figures, such as one with another tokenizer.

        Examples:
            >>> result = nbkit.compare({"a": llm, "b": llm}, prompt="One, two, three,", raw=True, max_tokens=2)
            >>> result.notes
            []
        """
        return [f"{each.name} {each.limit}, so some figures are missing." for each in self.readings if each.limit]

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each model and token.

        Returns:
            The columns `model`, `position`, `id`, `text`, `logprob`, `delta_logprob` (this model's minus the
            reference's), `kl` and `top1_agrees`. The last three are missing where the tokens differ.

        Examples:
            >>> result = nbkit.compare({"a": llm, "b": llm}, prompt="One, two, three,", raw=True, max_tokens=2)
            >>> result.to_frame()[["model", "position", "text"]].values.tolist()
            [['a', 0, ' four'], ['a', 1, ','], ['b', 0, ' four'], ['b', 1, ',']]
        """
        import pandas as pd

        rows = [
            (each.name, position, d.token.id, d.token.text, d.token.logprob, d.delta_logprob, d.kl, d.top1_agrees)
            for each in self.readings
            for position, d in enumerate(token_differences(each, self.readings[0]))
        ]
        kinds = {"model": str, "position": int, "id": "Int64", "text": str, "logprob": float, "delta_logprob": float}
        kinds |= {"kl": float, "top1_agrees": "boolean"}
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)  # type: ignore[arg-type]

    def _check(self) -> None:
        require_shape("readings", self.readings, None)
        for each in self.readings:
            if each.kl:
                require_shape("kl", each.kl, len(each.tokens or ()))
            require_shape("cosine", each.cosine or (), len(each.relative_error or ()))

    def __repr__(self) -> str:
        return f"Comparison({', '.join(repr(reading.name) for reading in self.readings)})"


def same_tokens(reading: ModelReading, reference: ModelReading) -> bool:
    """Whether both read the same token ids after the same prompt, so that they compare position by position."""
    own, theirs = ([token.id for token in each.tokens or []] for each in (reading, reference))
    return bool(own) and own == theirs and reading.same_context


def token_differences(reading: ModelReading, reference: ModelReading) -> list[Difference]:
    """One for each of the reading's tokens."""
    tokens = reading.tokens or []
    if not same_tokens(reading, reference):
        return [Difference(token, None, None, None, None) for token in tokens]
    differences = []
    for own, theirs, kl in zip(tokens, reference.tokens or [], reading.kl or [None] * len(tokens), strict=True):
        agrees = own.top[0].id == theirs.top[0].id if own.top and theirs.top else None
        delta = None if own.logprob is None or theirs.logprob is None else own.logprob - theirs.logprob
        differences.append(Difference(own, theirs, kl, agrees, delta))
    return differences


def summary_row(reading: ModelReading, reference: ModelReading) -> dict[str, float | None]:
    """The reading's row of `Comparison.summary`."""
    differences = token_differences(reading, reference)
    kls = [each.kl for each in differences if each.kl is not None]
    agreements = [each.top1_agrees for each in differences if each.top1_agrees is not None]
    scored = [(token.logprob, token.text) for token in reading.tokens or [] if token.logprob is not None]
    loss, size = sum(abs(logprob) for logprob, _ in scored), sum(len(text.encode()) for _, text in scored)
    return {
        "kl_mean": statistics.fmean(kls) if kls else None,
        "kl_max": max(kls, default=None),
        "top1_agreement": statistics.fmean(agreements) if agreements else None,
        "perplexity": math.exp(min(loss / len(scored), 700)) if scored and same_tokens(reading, reference) else None,
        "bits_per_byte": loss / math.log(2) / size if size else None,
        "decoding_speed": reading.decoding_speed,
        "memory_bytes": reading.memory_bytes,
    }
