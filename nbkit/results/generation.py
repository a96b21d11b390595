"""A model's answer."""

from __future__ import annotations

import json
import math
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nbkit.core.audio import Audio
from nbkit.core.calls.reading import Reply, read_reply
from nbkit.core.calls.tool_call import ToolCall
from nbkit.core.calls.turns import assistant_message
from nbkit.core.config import GenerationConfig
from nbkit.core.filled import spans_of, with_spans
from nbkit.core.identity import ModelInfo
from nbkit.core.messages import Message
from nbkit.core.thinking import ReplyFormat, Split, detect_format, format_after, left_for_another_channel
from nbkit.core.tokens import StopReason, Token
from nbkit.results.beams import Beam, Beams
from nbkit.results.codec import from_json, stored_by, to_json
from nbkit.results.fields import AnswerFields, Shares
from nbkit.results.profile import ProfilingData
from nbkit.results.saving import load_as
from nbkit.results.scored_text import ScoredText
from nbkit.results.storage import messages_from_json, messages_to_json
from nbkit.results.stored_arrays import image_from_json, image_to_json
from nbkit.results.subtitles import Segment, names_subtitles, save_subtitles

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image

_AS_DECLARED: dict[str, Any] = {
    "stop_reason": StopReason,
    "model": ModelInfo,
    "config": GenerationConfig,
    "prompt_ids": list[int] | None,
    "audio": list[Audio],
    "notes": tuple[str, ...],
    "segments": list[Segment] | None,
    "choice_probs": dict[str, float] | None,
    "profile": ProfilingData,
    "tokens": list[Token],
    "end_token": Token | None,
}
"""The fields that are stored by their types, under their own names."""
_NATURAL_ENDS = (StopReason.EOS, StopReason.STOP_SEQUENCE)


@dataclass(frozen=True, kw_only=True, repr=False)
class Generation(ScoredText, format="generation", version=4):
    """A model's answer, with every token's probability. `LLM.generate` returns it.

    It is plain data that holds no model, so it can be pickled or saved. A notebook shows it as a heatmap.

    Attributes:
        tokens: Each generated `Token`, without the end token.
        profile: The request's times and token counts.
        model: The `ModelInfo` of the model that ran.
        notes: Remarks that are shown with the result.
        stop_reason: Why it ended.
        prompt: The text as the model saw it, after the chat template.
        prompt_ids: The prompt's token ids, or `None` where a backend does not give them.
        config: The options that it ran with, including the seed.
        end_token: The token that ended it, if one did.
        choice_probs: Under `choices`, the probability of each. Otherwise `None`.
        images: The prompt's images, as PIL images.
        audio: The prompt's sounds.
        segments: From `transcribe(timestamps=True)`, each phrase as a `Segment`, with its times. Otherwise `None`.

    Examples:
        >>> gen = llm.generate("One, two, three,", raw=True, max_tokens=3, temperature=0)
        >>> gen.text, len(gen.tokens), gen.stop_reason.value
        (' four, five', 3, 'length')
    """

    stop_reason: StopReason
    prompt: str
    prompt_ids: list[int] | None
    config: GenerationConfig
    end_token: Token | None = None
    choice_probs: dict[str, float] | None = None
    images: list[Image] = field(default_factory=list)
    audio: list[Audio] = field(default_factory=list)
    segments: list[Segment] | None = None
    _format: ReplyFormat = field(default_factory=ReplyFormat)
    _shares: dict[int, Shares] | None = None
    _beams: tuple[Beam, ...] | None = None
    _messages: list[Message] | None = field(default=None, compare=False)

    @property
    def seed(self) -> int | None:
        """The seed that was passed or drawn. Pass it again to repeat the answer.

        Examples:
            >>> gen = llm.generate("Name a colour.", max_tokens=2, seed=7)
            >>> gen.seed
            7
        """
        return self.config.seed

    @property
    def thinking(self) -> str | None:
        """The thought before the answer, without its markers, or `None` if the model did not think.

        Examples:
            >>> gen = llm.generate("One, two, three,", raw=True, max_tokens=3, temperature=0)
            >>> gen.thinking is None
            True
        """
        return self.text[thought].strip() if (thought := self._split.thought) else None

    @property
    def answer(self) -> str:
        """The text after any thought, without its markers or tool calls. It is empty if the reply ended while thinking.

        Examples:
            >>> gen = llm.generate("One, two, three,", raw=True, max_tokens=3, temperature=0)
            >>> gen.answer
            ' four, five'
        """
        pieces = [self.text[each] for each in self._reply.prose]
        return "\n".join(map(str.strip, pieces)) if self.tool_calls else "".join(pieces)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that the model wrote to the `tools` that it was given. A broken one has a `problem`.

        Examples:
            >>> llm.generate("Hello", max_tokens=2).tool_calls
            []
        """
        return list(self._reply.calls)

    @property
    def message(self) -> Message:
        """The reply as the assistant's message, with its tool calls, to carry a conversation on.

        Examples:
            >>> llm.generate("One, two, three,", raw=True, max_tokens=3, temperature=0).message
            {'role': 'assistant', 'content': ' four, five'}
        """
        return assistant_message(self.answer, self.thinking, self.tool_calls)

    @property
    def answered(self) -> bool:
        """Whether the reply got past its thought. A tool call counts, and so does an answer that was cut off.

        Examples:
            >>> gen = llm.generate("One, two, three,", raw=True, max_tokens=3, temperature=0)
            >>> gen.answered
            True
        """
        thought, answer, _ = self._split
        return answer is not None and (thought is None or bool(self.text[answer]) or self.stop_reason in _NATURAL_ENDS)

    @property
    def incomplete(self) -> bool:
        """Whether the answer never began, or ended before its constraint was satisfied.

        Examples:
            >>> llm.generate("Give a PIN.", regex="[0-9]{8}", max_tokens=2, temperature=0).incomplete
            True
        """
        return not self.answered or (self.config.constraint is not None and self.stop_reason != StopReason.EOS)

    @property
    def value(self) -> Any:
        """Under a `schema`, the parsed answer: an instance of the pydantic class, if the schema was one.

        It is `None` without a schema, and if the answer is incomplete.

        Examples:
            >>> gen = llm.generate("Is ice cold?", schema={"type": "boolean"}, temperature=0)
            >>> type(gen.value)
            <class 'bool'>
        """
        if self.config.schema is None or self.incomplete:
            return None
        model = self.config.schema.model
        return json.loads(self.answer) if model is None else model.model_validate_json(self.answer)

    @property
    def fields(self) -> pd.DataFrame | None:
        """Under a `schema`, each value of the answer with its probability. Without one, `None`.

        For an enum or a boolean, that is its share among the field's options, each scored whole. For any other value
        it is the product of its tokens' probabilities, each renormalised over what the schema allowed there.

        Returns:
            A frame indexed by path, such as `pets[0].kind`, with `value`, `probability`, `options` (pairs of a value
            and its share, the likeliest first) and `note`, which says why a probability is NaN. An answer that was
            cut off has the values that are whole.

        Examples:
            >>> shape = {"properties": {"cold": {"type": "boolean"}}, "required": ["cold"]}
            >>> fields = llm.generate("Is ice cold?", schema=shape, temperature=0).fields
            >>> fields.index.tolist(), bool(0.5 < fields.loc["cold", "probability"] < 1)
            (['cold'], True)
        """
        return found.to_frame() if (found := fields_of(self)) else None

    @property
    def beams(self) -> Beams | None:
        """Under `beams`, the best answers that the search found, with their scores. This one is the first.

        It is `None` without `beams`.

        Examples:
            >>> gen = llm.generate("One, two, three,", raw=True, max_tokens=3, beams=4)
            >>> len(gen.beams), gen.beams[0].text
            (4, ' four, five')
        """
        if self._beams is None:
            return None
        return Beams(found=self._beams, prompt=self.prompt, config=self.config, model=self.model, profile=self.profile)

    @property
    def confidence(self) -> float | None:
        """The geometric mean of the probabilities of the answer's tokens. A thought does not count.

        Under `choices` it is the chosen one's probability. Under another constraint, forced tokens are left out, and
        each probability is renormalised over the allowed tokens. It is `None` where a server does not give these.

        Examples:
            >>> gen = llm.generate("Is ice cold?", choices=["Yes", "No"])
            >>> gen.confidence == gen.choice_probs[gen.answer]
            True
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

    @cached_property
    def _reply(self) -> Reply:
        tools, held = self.config.tools or (), self.config.constraint == "tool_choice"
        return read_reply(self.text, self._format, tools, self.stop_reason, held=held, salt=self.prompt)

    def _counted(self) -> list[Token]:
        answer, tokens = self._split.answer, self.tokens[thought_length(self) :]
        if answer and answer.stop < len(self.text):
            return [each for each in tokens if each.offset < answer.stop]
        return tokens

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as data that `nbkit.open_result` reopens, as a page to send, or as subtitles.

        If it fails, an existing file stays as it was.

        Args:
            path: The file to write or replace. `.json` is versioned JSON with the whole result, and `.html` is one
                self-contained page. `.srt` and `.vtt` hold its `segments`. A suffix of another format, such as
                `.csv`, is refused.

        Examples:
            >>> gen = llm.generate("One, two, three,", raw=True, max_tokens=3, temperature=0)
            >>> gen.save("answer.json")
            >>> nbkit.open_result("answer.json") == gen
            True
        """
        if names_subtitles(path):
            save_subtitles(path, self.segments)
        else:
            super().save(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Generation:
        """Read what `save` wrote, in this release or an earlier one. No model is needed.

        Args:
            path: The JSON file.

        Examples:
            >>> llm.generate("One, two, three,", raw=True, max_tokens=3, temperature=0).save("answer.json")
            >>> nbkit.Generation.load("answer.json").text
            ' four, five'
        """
        return load_as(cls, path)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from a release without media or formats has no such fields."""
        known = state.get("_format") or _unrecorded_format(state["prompt"], state["config"])
        vars(self).update({"images": [], "audio": [], **state, "_format": known})

    def __repr__(self) -> str:
        return f"Generation({reprlib.repr(self.text)}, tokens={len(self.tokens)}, stop_reason={self.stop_reason})"


def generation_to_json(gen: Generation) -> dict[str, Any]:
    return {
        "text": gen.text,
        "prompt": gen.prompt,
        "prompt_data": spans_of(gen.prompt),
        "messages": messages_to_json(messages_of(gen)),
        "reply_format": to_json(reply_format(gen), ReplyFormat),
        "images": list(map(image_to_json, gen.images)),
        "option_shares": to_json(gen._shares, dict[int, Shares] | None),  # noqa: SLF001
        "beams": to_json(gen.beams, tuple[Beam, ...] | None),
        **{name: to_json(getattr(gen, name), kind) for name, kind in _AS_DECLARED.items()},
    }


def generation_from_json(data: Mapping[str, Any]) -> Generation:
    """Call it in a `reading` block. What an earlier version lacks has its default."""
    data = {"audio": [], "segments": None, "choice_probs": None, **data}
    fields = {name: from_json(data[name], kind) for name, kind in _AS_DECLARED.items()}
    prompt, images = from_json(data["prompt"], str), list(map(image_from_json, data.get("images", ())))
    return Generation(
        **fields,
        _format=from_json(data.get("reply_format"), ReplyFormat | None) or _unrecorded_format(prompt, fields["config"]),
        prompt=with_spans(prompt, from_json(data.get("prompt_data", []), list[tuple[int, int]])),
        images=images,
        _messages=messages_from_json(data.get("messages"), {"image": images, "audio": fields["audio"]}),
        _shares=from_json(data.get("option_shares"), dict[int, Shares] | None) or None,
        _beams=from_json(data.get("beams"), tuple[Beam, ...] | None),
    )


stored_by(Generation, generation_to_json, generation_from_json)


def _unrecorded_format(prompt: str, config: GenerationConfig) -> ReplyFormat:
    """Before version 3, a constraint held from the first token, even where the template had opened a thought."""
    return ReplyFormat() if config.constraint else format_after(ReplyFormat(), prompt)


def reply_format(reply: Generation) -> ReplyFormat:
    """The markers that separate the reply's thought from its answer."""
    return reply._format  # noqa: SLF001


def messages_of(reply: Generation) -> list[Message] | None:
    """What it answers, before the chat template and without `config.system`. An older file does not record that."""
    return reply._messages  # noqa: SLF001


def fields_of(reply: Generation) -> AnswerFields | None:
    """The values of an answer under a schema."""
    if reply.config.schema is None:
        return None
    answer, shares = reply._split.answer, reply._shares or {}  # noqa: SLF001
    return AnswerFields(reply.tokens, answer, reply.config.schema, shares, reply.stop_reason != StopReason.EOS)


def thought_length(reply: Generation) -> int:
    """How many tokens come before the answer."""
    if (answer := reply_format(reply).split(reply.text).answer) is None:
        return len(reply.tokens)
    return sum(token.offset + max(1, len(token.text)) <= answer.start for token in reply.tokens)


def unanswered(reply: Generation) -> str:
    """Why a reply has no answer."""
    markers = detect_format(reply_format(reply), reply.text)
    if reply.stop_reason == StopReason.EOS and left_for_another_channel(markers, reply.thinking or ""):
        return "The answer never began: after its thought, the model wrote to a tool or another channel. See the text."
    cure = {
        StopReason.LENGTH: "Raise max_tokens",
        StopReason.CONTEXT: "Load the model with a larger n_ctx",
        StopReason.EOS: "Try again",
    }.get(reply.stop_reason)
    other = "" if reply.config.raw else ", or pass think=False (--no-think)"
    advice = f" {cure}{other}." if cure else ""
    return f"The answer never began: the reply ended while the model was thinking.{advice}"
