"""From a prompt to the token ids a model is fed, checked against its context."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from nbkit.core.call_format import CallFormat
from nbkit.core.config import TEMPLATE_OPTIONS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.filled import joined, spans_of
from nbkit.core.messages import Message, Prompt, as_messages, is_continued, media_in, text_of
from nbkit.core.options import derive
from nbkit.core.templates.call_probing import TRIAL_TOOLS, answered_call
from nbkit.core.templates.chat_format import UNKNOWN_CALLS, ChatFormat, Framed
from nbkit.core.templates.chat_template import ChatTemplate
from nbkit.core.thinking import TAG, ReplyFormat, format_after, holds_thought, units
from nbkit.decoding.control_tokens import DataMarker, as_reply, is_bracketed, unmarked
from nbkit.decoding.engine import Vocabulary
from nbkit.decoding.multimodal import Attachments, MediaCache, tile_at
from nbkit.decoding.scoring import ScoringPlan, plan_answer, plan_text
from nbkit.decoding.text import TextEncoder

NO_ECHO = "echo scores the prompt, and images and sounds have no probabilities. Leave out echo."
_DROPS_CALLS = (
    "This model's chat template leaves earlier tool calls or their results out of the prompt. "
    "Write them into a user's message instead."
)
_MAX_TAG_CHARS = 64
_CONVERSATION = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]


@dataclass(frozen=True)
class EncodedPrompt:
    text: str
    ids: list[int]
    note: str | None = None
    attachments: Attachments | None = None
    format: ReplyFormat = field(default_factory=ReplyFormat)


def require_room(prompt_tokens: int, n_ctx: int) -> None:
    if prompt_tokens >= n_ctx:
        raise InputError(
            f"The prompt has {prompt_tokens} tokens, which leaves no room for an answer in a context of "
            f"{n_ctx}. Shorten it, or load the model with a larger n_ctx."
        )


class PromptEncoder(TextEncoder):
    """Adds the chat template, images and sounds."""

    def __init__(
        self, vocabulary: Vocabulary, n_ctx: int, chat_template: str | None = None, media: MediaCache | None = None
    ) -> None:
        super().__init__(vocabulary, n_ctx)
        self._media = media
        self.template_source = chat_template or vocabulary.chat_template
        self._tool_source = None if chat_template else getattr(vocabulary, "tool_template", None)
        self.has_template = bool(self.template_source)

    def tokenize(self, text: str) -> list[int]:
        return self._opened(self._cut(text, self._forged_tool_tags(text))[1])

    def encode(self, prompt: Prompt, config: GenerationConfig) -> EncodedPrompt:
        """The prompt to generate from, with room for at least one more token."""
        encoded = self._encode(prompt, config)
        require_room(len(encoded.ids), self.n_ctx)
        return encoded

    def check_template_options(self, config: GenerationConfig) -> None:
        """Refuse a `system`, `think` or `template_args` that no prompt could be given."""
        if config.raw or not self.has_template:
            self._raw_text("", config)
        else:
            self.template.frame(as_messages("Hello", config.system), config)

    def written_marker(self, kind: str) -> str | None:
        """What the chat template writes for an image or a sound."""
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
        text = self._raw_text(whole, config)
        return text, self._raw_format(text, config)

    def thought_before(self, text: str, prompt: Prompt, config: GenerationConfig) -> str | None:
        """If the model is to think before `text` is scored as its answer: the stop that ends its thought."""
        if not config.think or config.raw or isinstance(prompt, tuple) or is_continued(prompt):
            return None
        known = self.template.frame([{"role": "user", "content": "a"}], config).format if self.has_template else None
        return known.closing.strip() if known and not holds_thought(known, text) else None

    def space_before_answer(self, prompt: Prompt, config: GenerationConfig) -> str:
        """With its space, an answer's first word is another token, and the model was trained on only one of the two."""
        if config.raw or config.tools or isinstance(prompt, tuple) or is_continued(prompt) or not self.has_template:
            return ""
        return self.template.space_before_answer(config)

    @cached_property
    def answer_end_ids(self) -> frozenset[int]:
        """The end tokens, and the one that closes an answer in a template that wraps it."""
        closing = self.continuation("".join(units(self._template_format.ending.strip())[:1]))
        return self.vocabulary.end_ids.union(closing if len(closing) == 1 else ())

    def call_format(self, config: GenerationConfig) -> CallFormat | None:
        """How the reply's calls are written, if it may have any."""
        return self._calls if config.tools and config.tool_choice != "none" else None

    def end_ids(self, config: GenerationConfig) -> frozenset[int]:
        """The tokens that end an answer under these options."""
        if known := self.call_format(config):
            return self.vocabulary.end_ids.union(*map(self._own_token, known.stops))
        return self.answer_end_ids if config.constraint else self.vocabulary.end_ids

    def banned_ids(self, config: GenerationConfig) -> frozenset[int]:
        """Under `tool_choice="none"`, the tokens that can only begin a call."""
        starts = self._calls.starts if config.tools and config.tool_choice == "none" and self._calls else ()
        return frozenset[int]().union(*map(self._own_token, filter(TAG.fullmatch, starts)))

    def marker_pieces(self, marker: str) -> list[str | int]:
        """A template's own text, with the id of each control token in place of its spelling."""
        pieces: list[str | int] = []
        for token in self.continuation(marker):
            if self._is_special(token) or token in self.vocabulary.end_ids or self._controls.among([token]):
                before, found, after = marker.partition(self._spelling(token))
                if found:
                    pieces, marker = [*pieces, before, token], after
        return [piece for piece in (*pieces, marker) if piece != ""]

    def with_media(self, text: str, attachments: Attachments) -> list[int]:
        """The ids of a text that holds a marker for each attachment."""
        assert self._media is not None
        markers = self._markers(attachments)
        text, _ = self._cut(text, [*markers.values(), *self._forged_tool_tags(text)])
        pieces: list[str | tuple[str, list[int]]] = []
        used = 0
        try:
            for piece in attachments.split(text, markers):
                if not isinstance(piece, str):
                    piece = piece[0], self._media.layout(*piece, attachments.detail)
                    if (used := used + len(piece[1])) >= self.n_ctx:
                        lower = "use detail low, " if attachments.detail == "high" else ""
                        raise InputError(
                            f"The prompt's media take at least {used} tokens, and the context holds {self.n_ctx}. "
                            f"Send fewer, {lower}or load the model with a larger n_ctx."
                        )
                pieces.append(piece)
        finally:
            self._media.trim(spare=sum(map(len, attachments.items.values())))
        ids = self._opened(self._media.processor.join(pieces, self._encode_cut))
        if tile_at(ids, -1):
            raise InputError("This model needs text after an image or a sound. Give a prompt that ends with some.")
        return ids

    def plan_scoring(self, text: str, prompt: Prompt | None, config: GenerationConfig, echo: bool) -> ScoringPlan:
        if prompt is None:
            _refuse_template_options(config, "there is no prompt")
        plan = plan_text(self, text) if prompt is None else self._plan_answer(text, prompt, config, echo)
        if len(plan.ids) > self.n_ctx:
            raise InputError(
                f"There are {len(plan.ids)} tokens to read, and the context holds {self.n_ctx}. "
                "Give the text in parts, or load the model with a larger n_ctx."
            )
        if not b"".join(plan.pieces).endswith(text.encode()):
            return replace(plan, note="The tokenizer changed or dropped characters. This is the text that was read.")
        return plan

    def _plan_answer(self, text: str, prompt: Prompt, config: GenerationConfig, echo: bool) -> ScoringPlan:
        encoded = self._encode(prompt, config, text)
        if encoded.attachments and echo:
            raise InputError(NO_ECHO)

        def planned(reply: str, echo: bool) -> ScoringPlan:
            whole = joined([encoded.text, reply := as_reply(reply, encoded.format)])
            if encoded.attachments:
                ids = self.with_media(whole, encoded.attachments)
            else:
                ids = encoded.ids if isinstance(prompt, tuple) else self.tokenize(whole)
            return replace(plan_answer(self, encoded.text, encoded.ids, reply, ids, echo), note=encoded.note)

        space = self.space_before_answer(prompt, config) if encoded.format.begins == "answer" else ""
        if not space:
            return planned(text, echo)
        if (bare := planned(text, False)).pieces[0][:1].isspace():  # the tokenizer may add one by itself
            return planned(text, True) if echo else bare
        plan = planned(joined([space, text]), echo)
        first, *rest = plan.pieces
        return plan if echo else replace(plan, pieces=[first.removeprefix(space.encode()), *rest])

    def _encode(self, prompt: Prompt, config: GenerationConfig, scored: str | None = None) -> EncodedPrompt:
        if isinstance(prompt, tuple):
            _refuse_template_options(config, "the prompt is token ids")
            return EncodedPrompt(text := self.decode(prompt), list(prompt), format=self._raw_format(text, config))
        if attachments := attachments_of(prompt, config):
            messages = as_messages(prompt, config.system)
            text, known = self.text_with_media(messages, config, self._markers(attachments), scored)
            return EncodedPrompt(
                text, self.with_media(text, attachments), self._note_on_calls(messages, config), attachments, known
            )
        if not config.raw and self.has_template:
            return self._chat(as_messages(prompt, config.system), config, scored)
        text = self._raw_text(prompt, config)
        if not (ids := self.tokenize(text)):
            raise InputError("The prompt has no tokens. Give the model some text.")
        note = None if config.raw else "This model has no chat template, so it continues the text as it is."
        return EncodedPrompt(text, ids, note, format=self._raw_format(text, config))

    def _markers(self, attachments: Attachments) -> dict[str, str]:
        assert self._media is not None
        return {kind: self._media.processor.marker(kind, self.written_marker(kind)) for kind in attachments.items}

    def _chat(self, messages: list[Message], config: GenerationConfig, scored: str | None) -> EncodedPrompt:
        framed, ids = self._frame(partial(self.template.frame, scored=scored), messages, config)
        if not ids:
            raise InputError("The chat template made an empty prompt. Use another chat_template, or raw.")
        return EncodedPrompt(joined([framed.text]), ids, self._note_on_calls(messages, config), format=framed.format)

    def _note_on_calls(self, messages: list[Message], config: GenerationConfig) -> str | None:
        notes, template = [], self.template.for_tools() if config.tools else self.template
        if config.tools and config.tool_choice != "none" and not self._calls:
            notes.append(f"{UNKNOWN_CALLS} So tool_calls is empty, and any call is in the text.")
        if any(message.get("tool_calls") for message in messages) and template.drops_calls:
            notes.append(_DROPS_CALLS)
        return " ".join(notes) or None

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
        if config.tools or any(message["role"] == "tool" for message in messages):
            markers = {*markers, *self._tool_tags}
        # A mark can stop the template from escaping other text, so repeat until no new control token appears.
        while new := {*markers, *self._controls.among(ids)} - spellings:
            spellings |= new
            marker = DataMarker(spellings, self._template_format)
            marked = list(map(marker.message, messages))
            given = {name: marker.value(getattr(config, name)) for name in ("template_args", "tools")}
            again = frame(marked, derive(config, **given)) if marker.count else None
            if again and (text := unmarked(again.text, spellings)):
                framed, ids = replace(again, text=text), self.tokenize(text)
        return framed, ids

    def _rendered_ids(self, text: str) -> list[int]:
        self._controls.require_spelt(text, ids := self._cut(text)[1])
        return self._opened(ids)

    def _raw_text(self, prompt: Prompt, config: GenerationConfig) -> str:
        return raw_text(prompt, config, "raw is set" if config.raw else "this model has no chat template")

    def _raw_format(self, text: str, config: GenerationConfig) -> ReplyFormat:
        """Nothing is added to a raw prompt, so a constraint holds from where it ends."""
        if config.constraint:
            return ReplyFormat()
        return format_after(self._template_format if self._template_format.opening else ReplyFormat(), text)

    @property
    def _template_format(self) -> ReplyFormat:
        with suppress(InputError):  # raw is the cure for a template that does not parse
            if self.has_template:
                return self.template.reasoning.format
        return ReplyFormat()

    @property
    def template(self) -> ChatFormat:
        return self._jinja

    @cached_property
    def _jinja(self) -> ChatTemplate:
        source, special_tokens = self.template_source or "", self.vocabulary.special_tokens
        return ChatTemplate(source, special_tokens, self._has_token, self._tool_source)

    @property
    def _calls(self) -> CallFormat | None:
        return self.template.for_tools().calls if self.has_template else None

    @cached_property
    def _tool_tags(self) -> set[str]:
        """The tokens around tools, calls and results. Qwen's are not special, and are kept out only beside tools."""
        written = ""
        with suppress(InputError):
            if self.has_template:
                written = self.template.for_tools().trial(answered_call(), True, {"tools": TRIAL_TOOLS})
        thinking = self._template_format.opening + self._template_format.closing
        return {tag for tag in set(TAG.findall(written)) if tag not in thinking and self._has_token(tag)}

    def _forged_tool_tags(self, text: str) -> set[str]:
        """Those that `_frame` found in the data, each of which has a span of its own."""
        spanned = {text[start:end] for start, end in spans_of(text) if end - start < _MAX_TAG_CHARS}
        return spanned & self._tool_tags if any(map(is_bracketed, spanned)) else set()

    def _own_token(self, text: str) -> list[int]:
        return self.continuation(text) if self._has_token(text) else []

    def _is_between_turns(self, spelling: str) -> bool:
        known = self._template_format
        return spelling in self._conversation and spelling not in known.opening + known.closing

    @cached_property
    def _conversation(self) -> str:
        with suppress(InputError):
            if self.has_template:
                return "".join(self.template.trial(_CONVERSATION[start:], True, {}) for start in (0, 1))
        return ""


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
