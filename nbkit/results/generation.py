"""A model's answer."""

from __future__ import annotations

import base64
import json
import os
import reprlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nbkit.core.audio import Audio, open_audio
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.identity import ModelInfo
from nbkit.core.images import encoded, open_image
from nbkit.core.tokens import StopReason, Token
from nbkit.results.profile import ProfilingData
from nbkit.results.scored_text import ScoredText
from nbkit.results.storage import load_document, save_document, token_from_json, token_to_json
from nbkit.results.thinking import Thinking, find_thinking
from nbkit.results.views.markup import View

if TYPE_CHECKING:
    from PIL.Image import Image

_VERSION = 2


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

    @property
    def seed(self) -> int | None:
        return self.config.seed

    @property
    def thinking(self) -> str | None:
        """The thinking that the text opens with, without its tags."""
        thinking = self._thinking()
        return thinking.text if thinking else None

    @property
    def answer(self) -> str:
        """The text after any thinking."""
        if not (thinking := self._thinking()):
            return self.text
        return "" if thinking.answer_offset is None else self.text[thinking.answer_offset :]

    @property
    def incomplete(self) -> bool:
        """Whether a constrained answer ended before its constraint let it."""
        return self.config.constraint is not None and self.stop_reason != StopReason.EOS

    @property
    def value(self) -> Any:
        """Under a schema, the answer parsed: as its pydantic class, if it had one. `None` if it is incomplete."""
        if self.config.schema is None or self.incomplete:
            return None
        model = self.config.schema.model
        return json.loads(self.answer) if model is None else model.model_validate_json(self.answer)

    def _thinking(self) -> Thinking | None:
        """A constraint holds from the first token, even where the template has opened a thought."""
        return find_thinking("" if self.config.constraint else self.prompt, self.text)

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
            "prompt_ids": self.prompt_ids,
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
            return cls(
                tokens=[token_from_json(token) for token in data["tokens"]],
                stop_reason=StopReason(data["stop_reason"]),
                model=ModelInfo(**data["model"]),
                config=GenerationConfig(**data["config"]),
                prompt=data["prompt"],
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
        """A pickle from a release without media has no such fields."""
        vars(self).update({"images": [], "audio": [], **state})

    def __repr__(self) -> str:
        return f"Generation({reprlib.repr(self.text)}, tokens={len(self.tokens)}, stop_reason={self.stop_reason})"
