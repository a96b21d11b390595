"""A model's answer."""

from __future__ import annotations

import base64
import json
import math
import os
import reprlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nbkit.core.audio import Audio, open_audio
from nbkit.core.config import GenerationConfig
from nbkit.core.constraints import Schema
from nbkit.core.errors import InputError
from nbkit.core.filled import spans_of, with_spans
from nbkit.core.identity import ModelInfo
from nbkit.core.images import encoded, open_image
from nbkit.core.thinking import ReplyFormat, Split
from nbkit.core.tokens import StopReason, Token
from nbkit.results.profile import ProfilingData
from nbkit.results.scored_text import ScoredText
from nbkit.results.storage import load_document, save_document, token_from_json, token_to_json
from nbkit.results.views.markup import View

if TYPE_CHECKING:
    from PIL.Image import Image

_VERSION = 3
_WHOLE = (StopReason.EOS, StopReason.STOP_SEQUENCE)


@dataclass(frozen=True, kw_only=True, repr=False)
class Generation(ScoredText):
    """Plain data: it holds no model. `prompt` is the text as the model saw it, after the chat template."""

    stop_reason: StopReason
    prompt: str
    prompt_ids: list[int] | None
    config: GenerationConfig
    end_token: Token | None = None
    choice_probs: dict[str, float] | None = None
    images: list[Image] = field(default_factory=list)
    audio: list[Audio] = field(default_factory=list)
    _format: ReplyFormat = field(default_factory=ReplyFormat)

    @property
    def seed(self) -> int | None:
        return self.config.seed

    @property
    def thinking(self) -> str | None:
        """The thought before the answer, without its markers."""
        return self.text[thought].strip() if (thought := self._split.thought) else None

    @property
    def answer(self) -> str:
        """The text after any thought, without its markers. It is empty if the reply ended while thinking."""
        return self.text[answer] if (answer := self._split.answer) else ""

    @property
    def answered(self) -> bool:
        """Whether the reply got past its thought."""
        thought, answer, _ = self._split
        return answer is not None and (thought is None or bool(self.answer) or self.stop_reason in _WHOLE)

    @property
    def incomplete(self) -> bool:
        """Whether the answer never began, or ended before its constraint let it."""
        return not self.answered or (self.config.constraint is not None and self.stop_reason != StopReason.EOS)

    @property
    def value(self) -> Any:
        """Under a schema, the answer parsed: as its pydantic class, if it had one. `None` if it is incomplete."""
        if self.config.schema is None or self.incomplete:
            return None
        model = self.config.schema.model
        return json.loads(self.answer) if model is None else model.model_validate_json(self.answer)

    @property
    def confidence(self) -> float | None:
        """The geometric mean of the answer's tokens' probabilities.

        Under `choices` it is the chosen one's probability. Under another constraint, only the tokens that the model
        had a say in count, each among those that it was allowed. It is `None` where a server does not give these.
        """
        if self.config.constraint is None:
            return super().confidence
        if self.config.choices:
            probs = {} if self.incomplete else self.choice_probs or {}
            said = [choice for choice in probs if choice.lstrip() == self.answer.lstrip()]
            return probs[max(said, key=lambda choice: (self.text.endswith(choice), len(choice)))] if said else None
        tokens = [*self._counted(), *([self.end_token] if self.end_token else [])]
        chosen = [each.constrained_logprob for each in tokens if not each.forced]
        known = [logprob for logprob in chosen if logprob is not None]
        return math.exp(sum(known) / len(known)) if known else None

    @cached_property
    def _split(self) -> Split:
        return self._format.split(self.text)

    def _thought_length(self) -> int:
        """How many tokens come before the answer."""
        if (answer := self._split.answer) is None:
            return len(self.tokens)
        return sum(token.offset + max(1, len(token.text)) <= answer.start for token in self.tokens)

    def _counted(self) -> list[Token]:
        answer, tokens = self._split.answer, self.tokens[self._thought_length() :]
        return (
            [each for each in tokens if each.offset < answer.stop]
            if answer and answer.stop < len(self.text)
            else tokens
        )

    def heatmap(self, by: str = "probability") -> View:
        from nbkit.results.views.cards import generation_view

        return generation_view(self, by=by)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this generation as versioned JSON."""
        body = {
            "text": self.text,
            "stop_reason": self.stop_reason.value,
            "model": vars(self.model),
            "config": {name: value for name, value in vars(self.config).items() if name != "accept"},
            "prompt": self.prompt,
            "prompt_data": spans_of(self.prompt),
            "prompt_ids": self.prompt_ids,
            "reply_format": vars(self._format),
            "images": [encoded(image) for image in self.images],
            "audio": [base64.b64encode(sound.wav()).decode() for sound in self.audio],
            "notes": self.notes,
            "choice_probs": self.choice_probs,
            "profile": self.profile.to_dict(),
            "tokens": [token_to_json(token) for token in self.tokens],
            "end_token": self.end_token and token_to_json(self.end_token),
        }
        save_document(path, "generation", _VERSION, body)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Generation:
        """Read what `save` wrote, in this release or an earlier one."""
        data = load_document(path, "generation", _VERSION)
        try:
            config, stored = _stored_config(data["config"]), data.get("reply_format")
            return cls(
                tokens=[token_from_json(token) for token in data["tokens"]],
                stop_reason=StopReason(data["stop_reason"]),
                model=ModelInfo(**data["model"]),
                config=config,
                _format=ReplyFormat(**stored) if stored else _unrecorded_format(data["prompt"], config),
                prompt=with_spans(data["prompt"], ((int(a), int(b)) for a, b in data.get("prompt_data", ()))),
                prompt_ids=data["prompt_ids"],
                images=[open_image(base64.b64decode(image), max_pixels=2**40) for image in data.get("images", ())],
                audio=[open_audio(base64.b64decode(sound)) for sound in data.get("audio", ())],
                notes=tuple(data["notes"]),
                choice_probs=data.get("choice_probs"),
                profile=ProfilingData.from_dict(data["profile"]),
                end_token=data["end_token"] and token_from_json(data["end_token"]),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InputError(f"{path} is damaged: {problem}. Copy or save it again.") from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from a release without media or formats has no such fields."""
        known = state.get("_format") or _unrecorded_format(state["prompt"], state["config"])
        vars(self).update({"images": [], "audio": [], **state, "_format": known})

    def __repr__(self) -> str:
        return f"Generation({reprlib.repr(self.text)}, tokens={len(self.tokens)}, stop_reason={self.stop_reason})"


def _stored_config(stored: dict[str, Any]) -> GenerationConfig:
    """An earlier release took schemas that are now refused, and a single choice."""
    schema, choices = stored.get("schema"), stored.get("choices")
    single = isinstance(choices, list) and len(choices) == 1
    known: dict[str, Any] = {
        "schema": None if schema is None else Schema(schema),
        "choices": None if single else choices,
    }
    config = GenerationConfig(**stored | known)
    if single:
        object.__setattr__(config, "choices", tuple(stored["choices"]))
    return config


def _unrecorded_format(prompt: str, config: GenerationConfig) -> ReplyFormat:
    """Before version 3, a constraint held from the first token, even where the template had opened a thought."""
    return ReplyFormat() if config.constraint else ReplyFormat().after(prompt)


def unanswered(reply: Generation) -> str:
    """Why a reply has no answer."""
    if reply.stop_reason == StopReason.EOS and reply._format.of(reply.text).left_for_another_channel(
        reply.thinking or ""
    ):
        return "The answer never began: after its thought, the model wrote to a tool or another channel. See the text."
    cure = {
        StopReason.LENGTH: "Raise max_tokens",
        StopReason.CONTEXT: "Load the model with a larger n_ctx",
        StopReason.EOS: "Try again",
    }.get(reply.stop_reason)
    other = "" if reply.config.raw else ", or pass think=False (--no-think)"
    return "The answer never began: the reply ended while the model was thinking." + (
        f" {cure}{other}." if cure else ""
    )
