"""From a prompt to the token ids a model is fed, checked against its context."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

from nbkit.core.chat_format import ChatFormat, Framed
from nbkit.core.chat_template import ChatTemplate
from nbkit.core.config import TEMPLATE_OPTIONS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.filled import as_data, joined, spans_of
from nbkit.core.messages import Message, Prompt, as_messages, is_continued, media_in
from nbkit.core.parts import text_of
from nbkit.core.thinking import ReplyFormat, units
from nbkit.decoding.control_tokens import MARK, ControlTokens, Marker, as_reply, refuse_forged, unmarked
from nbkit.decoding.engine import Vocabulary, special_around
from nbkit.decoding.media import Attachments, Layouts, tile_at
from nbkit.decoding.transcript import Step

# No real text averages this many characters a token, so longer prompts are refused without tokenizing them.
_MAX_CHARS_PER_TOKEN = 32
_ALWAYS_TOKENIZED_CHARS = 100_000
NO_ECHO = "echo scores the prompt, and images and sounds have no probabilities. Leave out echo."
_NOTHING_LEFT = "This tokenizer drops the whole text, so there is nothing to score."
_CONVERSATION = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]

Item = TypeVar("Item")


@dataclass(frozen=True)
class EncodedPrompt:
    text: str
    ids: list[int]
    note: str | None = None
    attachments: Attachments | None = None
    format: ReplyFormat = field(default_factory=ReplyFormat)


@dataclass(frozen=True)
class ScoringPlan:
    """`ids` is all that the model reads. Those from `first` on are reported, with the bytes in `pieces`."""

    ids: list[int]
    first: int
    pieces: list[bytes]
    prompt: str | None = None
    straddler: int | None = None
    note: str | None = None

    def place(self, step: Step, position: int) -> Step:
        """The step for `ids[position]`, as it is reported."""
        index = position - self.first
        return replace(step, id=self.ids[position], piece=self.pieces[index], straddles=index == self.straddler)


def shared_length(one: Sequence[Item], other: Sequence[Item]) -> int:
    """How many leading items two sequences have in common."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def require_room(prompt_tokens: int, n_ctx: int) -> None:
    if prompt_tokens >= n_ctx:
        raise InputError(
            f"The prompt has {prompt_tokens} tokens, which leaves no room for an answer in a context of "
            f"{n_ctx}. Shorten it, or load the model with a larger n_ctx."
        )


class PromptEncoder:
    def __init__(
        self, vocabulary: Vocabulary, n_ctx: int, chat_template: str | None = None, layouts: Layouts | None = None
    ) -> None:
        self.vocabulary = vocabulary
        self._layouts = layouts
        self._n_ctx = n_ctx
        self._template_source = chat_template or vocabulary.chat_template
        self.has_template = bool(self._template_source)
        # What the tokenizer puts around a text: special tokens, and SentencePiece's leading space.
        plain, framed = vocabulary.encode("a"), vocabulary.encode("a", add_special=True)
        self._opening, self._closing = special_around(plain, framed)
        self._adds_space = b"".join(map(vocabulary.piece, plain)) == b" a"
        self._controls = ControlTokens(vocabulary.encode, self._spelling, self._is_special, self._is_between_turns)

    def decode(self, ids: Sequence[int]) -> str:
        self.check_ids(ids)
        return b"".join(self._pieces(ids)).decode(errors="replace")

    def check_ids(self, ids: Sequence[int]) -> None:
        if ids and max(ids) >= self.vocabulary.size:
            raise InputError(
                f"There is no token id {max(ids)}: this model's ids run from 0 to {self.vocabulary.size - 1}."
            )

    def encode(self, prompt: Prompt, config: GenerationConfig) -> EncodedPrompt:
        """The prompt to generate from, with room for at least one more token."""
        encoded = self._encode(prompt, config)
        require_room(len(encoded.ids), self._n_ctx)
        return encoded

    @property
    def takes_system(self) -> bool:
        return self.has_template and self.template.has_system_role

    def written_marker(self, kind: str) -> str | None:
        return self._jinja.marker(kind) if self.has_template else None

    def text_with_media(
        self, messages: list[Message], config: GenerationConfig, markers: Mapping[str, str], scored: str | None = None
    ) -> tuple[str, ReplyFormat]:
        if self.has_template and not config.raw:

            def frame(given: list[Message], settings: GenerationConfig) -> Framed:
                return self._jinja.frame(self._jinja.with_markers(given, markers), settings, scored)

            framed, _ = self._frame(frame, messages, config, markers.values())
            return framed.text, framed.format
        whole = text_of(messages[0]["content"], markers) if len(messages) == 1 else messages
        text = raw_text(whole, config, "raw is set" if config.raw else "this model has no chat template")
        return text, self._raw_format(text, config)

    def thought_before(self, text: str, prompt: Prompt, config: GenerationConfig) -> str | None:
        """If the model is to think before `text` is scored as its answer: the stop that ends its thought."""
        if not config.think or config.raw or isinstance(prompt, tuple) or is_continued(prompt):
            return None
        known = self.template.frame([{"role": "user", "content": "a"}], config).format if self.has_template else None
        return known.closing.strip() if known and not known.holds_thought(text) else None

    @cached_property
    def answer_end_ids(self) -> frozenset[int]:
        """The end tokens, and the one that closes an answer in a template that wraps it."""
        closing = self.continuation("".join(units(self._own_format.ending.strip())[:1]))
        return self.vocabulary.end_ids.union(closing if len(closing) == 1 else ())

    def with_media(self, text: str, attachments: Attachments) -> list[int]:
        """The ids of a text that holds a marker for each attachment."""
        assert self._layouts is not None
        markers = self._markers(attachments)
        text, _ = self._cut(text, markers.values())
        pieces: list[str | tuple[str, list[int]]] = []
        used = 0
        try:
            for piece in attachments.split(text, markers):
                if not isinstance(piece, str):
                    piece = piece[0], self._layouts.of(*piece, attachments.detail)
                    if (used := used + len(piece[1])) >= self._n_ctx:
                        lower = "use detail low, " if attachments.detail == "high" else ""
                        raise InputError(
                            f"The prompt's media take at least {used} tokens, and the context holds {self._n_ctx}. "
                            f"Send fewer, {lower}or load the model with a larger n_ctx."
                        )
                pieces.append(piece)
        finally:
            self._layouts.trim(spare=sum(map(len, attachments.items.values())))
        ids = self._opened(self._layouts.senses.join(pieces, self._encode_cut))
        if tile_at(ids, -1):
            raise InputError("This model needs text after an image or a sound. Give a prompt that ends with some.")
        return ids

    def require_uncut(self, text: str, reader: str, markers: Collection[str] = ()) -> None:
        """For a `reader` that will be sent this text, and not its ids."""
        spellings = {*markers, *self._controls.among(self.vocabulary.encode(text))}
        refuse_forged(text, True, lambda _: spellings, reader)

    def plan_scoring(self, text: str, prompt: Prompt | None, config: GenerationConfig, echo: bool) -> ScoringPlan:
        plan = self._alone(text, config) if prompt is None else self._after(text, prompt, config, echo)
        if len(plan.ids) > self._n_ctx:
            raise InputError(
                f"There are {len(plan.ids)} tokens to read, and the context holds {self._n_ctx}. "
                "Score the text in parts, or load the model with a larger n_ctx."
            )
        if not b"".join(plan.pieces).endswith(text.encode()):
            return replace(plan, note="The tokenizer changed or dropped characters. This is the text that was read.")
        return plan

    def _alone(self, text: str, config: GenerationConfig) -> ScoringPlan:
        _refuse_template_options(config, "there is no prompt")
        ids = self._tokenize(text)
        if ids == self._opening:
            raise InputError(_NOTHING_LEFT)
        return ScoringPlan(ids + self._closing, 0, self._shown(ids, text) + [b""] * len(self._closing))

    def _after(self, text: str, prompt: Prompt, config: GenerationConfig, echo: bool) -> ScoringPlan:
        """Tokenize prompt and text as one, as a model meets them in training, and split them by offset."""
        encoded = self._encode(prompt, config, text)
        if encoded.attachments and echo:
            raise InputError(NO_ECHO)
        text = as_reply(text, encoded.format)
        if encoded.attachments:
            ids = self.with_media(joined([encoded.text, text]), encoded.attachments)
        else:
            ids = encoded.ids if isinstance(prompt, tuple) else self._tokenize(joined([encoded.text, text]))
        first = shared_length(list(map(int, encoded.ids)), list(map(int, ids)))
        owed = sum(len(self.vocabulary.piece(token)) for token in encoded.ids[first:])
        while first < len(ids) and 0 < (size := len(self.vocabulary.piece(ids[first]))) <= owed:
            owed -= size
            first += 1
        if first in (0, len(ids)):
            # Given ids stay as they are; and a token that swallowed the whole prompt could not be scored.
            ids, first, owed = encoded.ids + self.continuation(text), len(encoded.ids), 0
        if first == len(ids):
            raise InputError(_NOTHING_LEFT)
        if echo:
            pieces = self._shown(ids, encoded.text)
            return ScoringPlan(ids, 0, pieces, encoded.text, first if owed else None, encoded.note)
        pieces = [self.vocabulary.piece(token) for token in ids[first:]]
        pieces[0] = pieces[0][owed:]
        return ScoringPlan(ids, first, pieces, encoded.text, 0 if owed else None, encoded.note)

    def _shown(self, ids: list[int], text: str) -> list[bytes]:
        """The bytes of `ids`, which begin with `text`. What the tokenizer put in front gets none."""
        opening = b"".join(map(self.vocabulary.piece, self._opening))
        added = len(self._opening)
        typed = not any(start < len(opening) for start, _ in spans_of(text))
        if ids[:added] != self._opening or (typed and text.encode().startswith(opening)):
            added = 0
        return [b""] * added + self._pieces(ids[added:])

    def continuation(self, text: str) -> list[int]:
        """The ids of `text` as the middle of a longer one, so without SentencePiece's added space."""
        if not self._adds_space:
            return self._tokenize(text, opening=False)
        lead, ids = self.vocabulary.encode("\n"), self._tokenize(joined(["\n", text]), opening=False)
        return ids[len(lead) :] if ids[: len(lead)] == lead else self._tokenize(text, opening=False)

    def data_ids(self, text: str) -> list[int]:
        """Like `continuation`, for a text that can name no control token."""
        return self.continuation(as_data(text))

    def _encode(self, prompt: Prompt, config: GenerationConfig, scored: str | None = None) -> EncodedPrompt:
        if isinstance(prompt, tuple):
            _refuse_template_options(config, "the prompt is token ids")
            return EncodedPrompt(text := self.decode(prompt), list(prompt), format=self._raw_format(text, config))
        if attachments := attachments_of(prompt, config):
            messages = as_messages(prompt, config.system)
            text, known = self.text_with_media(messages, config, self._markers(attachments), scored)
            return EncodedPrompt(text, self.with_media(text, attachments), attachments=attachments, format=known)
        if not config.raw and self.has_template:
            return self._chat(as_messages(prompt, config.system), config, scored)
        text = raw_text(prompt, config, "raw is set" if config.raw else "this model has no chat template")
        ids = self._tokenize(text)
        if not ids:
            raise InputError("The prompt has no tokens. Give the model some text.")
        note = None if config.raw else "This model has no chat template, so it continues the text as it is."
        return EncodedPrompt(text, ids, note, format=self._raw_format(text, config))

    def _markers(self, attachments: Attachments) -> dict[str, str]:
        assert self._layouts is not None
        return {kind: self._layouts.senses.marker(kind, self.written_marker(kind)) for kind in attachments.items}

    def _chat(self, messages: list[Message], config: GenerationConfig, scored: str | None) -> EncodedPrompt:
        framed, ids = self._frame(partial(self.template.frame, scored=scored), messages, config)
        if not ids:
            raise InputError("The chat template made an empty prompt. Use another chat_template, or raw.")
        return EncodedPrompt(joined([framed.text]), ids, format=framed.format)

    def _frame(
        self,
        frame: Callable[[list[Message], GenerationConfig], Framed],
        messages: list[Message],
        config: GenerationConfig,
        markers: Collection[str] = (),
    ) -> tuple[Framed, list[int]]:
        """The rendered prompt and its ids. Where the data spells a control token, the text has a span."""
        framed = frame(messages, config)
        ids = self._rendered_ids(framed.text)
        spellings: set[str] = set()
        # Marks may hide from a template what it would have escaped, so their text is looked at in its turn.
        while new := {*markers, *self._controls.among(ids)} - spellings:
            spellings |= new
            marker = Marker(spellings, self._own_format)
            marked, arguments = list(map(marker.message, messages)), marker.value(config.template_args)
            again = frame(marked, replace(config, template_args=arguments)) if marker.count else None
            if again and (text := unmarked(again.text, spellings)):
                framed, ids = replace(again, text=text), self._tokenize(text)
        return framed, ids

    def _rendered_ids(self, text: str) -> list[int]:
        self._controls.require_spelt(text, ids := self._tokenize(text, opening=False))
        return self._opened(ids)

    def _raw_format(self, text: str, config: GenerationConfig) -> ReplyFormat:
        """Nothing is added to a raw prompt, so a constraint holds from where it ends."""
        if config.constraint:
            return ReplyFormat()
        return (self._own_format if self._own_format.opening else ReplyFormat()).after(text)

    @property
    def _own_format(self) -> ReplyFormat:
        with suppress(InputError):  # raw is the cure for a template that does not parse
            if self.has_template:
                return self.template.reasoning.format
        return ReplyFormat()

    @property
    def template(self) -> ChatFormat:
        return self._jinja

    @cached_property
    def _jinja(self) -> ChatTemplate:
        return ChatTemplate(self._template_source or "", self.vocabulary.special_tokens, self._has_token)

    def _has_token(self, text: str) -> bool:
        return len(ids := self.continuation(text)) == 1 and self.vocabulary.piece(ids[0]) == text.encode()

    def _tokenize(self, text: str, *, opening: bool = True) -> list[int]:
        _, ids = self._cut(text)
        return self._opened(ids) if opening else ids

    def _cut(self, text: str, markers: Collection[str] = ()) -> tuple[str, list[int]]:
        self._check_length(len(text))
        self.check_ids(ids := self.vocabulary.encode(text))
        return self._controls.cut(text, ids, self._encode_cut, markers)

    def _encode_cut(self, text: str) -> list[int]:
        first, *rest = text.split(MARK)
        if len(rest) >= self._n_ctx:
            raise InputError(
                f"The text has over {len(rest)} tokens, and the context holds {self._n_ctx}. "
                "Shorten it, or load the model with a larger n_ctx."
            )
        ids = {piece: self.continuation(piece) for piece in set(rest)}
        return self.vocabulary.encode(first) + [token for piece in rest for token in ids[piece]]

    def _spelling(self, token: int) -> str:
        return self.vocabulary.piece(token).decode(errors="replace")

    def _is_special(self, token: int) -> bool:
        return token in self._special_ids

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return self.vocabulary.special_ids()

    def _is_between_turns(self, spelling: str) -> bool:
        known = self._own_format
        return spelling in self._conversation and spelling not in known.opening + known.closing

    @cached_property
    def _conversation(self) -> str:
        with suppress(InputError):
            if self.has_template:
                return "".join(self.template.trial(_CONVERSATION[start:], True, {}) for start in (0, 1))
        return ""

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def _check_length(self, characters: int) -> None:
        limit = max(_ALWAYS_TOKENIZED_CHARS, _MAX_CHARS_PER_TOKEN * self._n_ctx)
        if characters > limit:
            raise InputError(
                f"The text has {characters:,} characters, and the limit for a context of {self._n_ctx} tokens "
                f"is {limit:,}. Shorten it, or load the model with a larger n_ctx."
            )

    def _pieces(self, ids: Sequence[int]) -> list[bytes]:
        """The bytes of tokens that begin a text."""
        pieces = [self.vocabulary.piece(token) for token in ids]
        if self._adds_space and pieces:
            pieces[0] = pieces[0].removeprefix(b" ")
        return pieces


def attachments_of(prompt: Prompt | None, config: GenerationConfig) -> Attachments | None:
    items = {kind: found for kind in ("image", "audio") if (found := media_in(prompt, kind))}
    return Attachments(items, config.detail) if items else None


def raw_text(prompt: Prompt, config: GenerationConfig, why: str) -> str:
    """The prompt, where no chat template will be applied to it."""
    _refuse_template_options(config, why)
    if isinstance(prompt, list) and len(prompt) == 1 and attachments_of(prompt, config):
        raise InputError("This server takes images and sound only through its chat template. Leave out raw.")
    if not isinstance(prompt, str):
        raise InputError(f"Chat messages need a chat template, but {why}. Pass plain text instead.")
    return prompt


def _refuse_template_options(config: GenerationConfig, why: str) -> None:
    for name in TEMPLATE_OPTIONS:
        if getattr(config, name) is not None:
            raise InputError(f"{name} works through a chat template, but {why}. Leave out {name}.")
