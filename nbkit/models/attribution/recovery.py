"""What a generation was asked. An older file has only the rendered prompt, so its messages are read out of that."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from nbkit.core.errors import InputError
from nbkit.core.messages import Message, as_parts
from nbkit.decoding.prompts import PromptEncoder
from nbkit.results.generation import Generation, messages_of

_BLANK = "nbkit-blank-7c1e"
_MOST_TURNS = 100


def asked(gen: Generation, encoder: PromptEncoder | None) -> tuple[str | list[Message], bool]:
    """Its prompt, and whether that is raw text."""
    untemplated = gen.config.raw or bool(encoder and not encoder.has_template)
    if messages := messages_of(gen):
        first, *others = messages
        as_text = untemplated and not others and isinstance(first["content"], str) and first["content"] == gen.prompt
        return (gen.prompt, True) if as_text else (messages, gen.config.raw)
    if untemplated and not (gen.images or gen.audio):
        return gen.prompt, True
    if encoder and gen.prompt_ids:
        # With too few turns, the template between the others would pass for text.
        for messages in sorted(_candidates(gen, encoder), key=lambda each: -_turns(each)):
            with suppress(InputError):
                if list(map(int, encoder.encode(messages, gen.config).ids)) == gen.prompt_ids:
                    return messages, False
    raise InputError(
        "That generation does not record its messages, and they cannot be told apart from the chat template in its "
        "prompt. Generate it again from text or messages; for token ids, pass raw=True."
    )


def _turns(messages: list[Message]) -> int:
    return sum(message["role"] != "system" for message in messages)


def _candidates(gen: Generation, encoder: PromptEncoder) -> Iterator[list[Message]]:
    """Each conversation of alternating turns whose template is found in the prompt. Media begin the last turn."""
    media = [{"type": kind, kind: each} for kind, all in (("image", gen.images), ("audio", gen.audio)) for each in all]

    def conversation(roles: list[str], texts: list[str]) -> list[Message]:
        *earlier, last = ({"role": role, "content": text} for role, text in zip(roles, texts, strict=True))
        return [*earlier, {**last, "content": [*media, *as_parts(last["content"])]} if media else last]

    for opening in ([], ["system"]):
        for turns in range(_MOST_TURNS):
            roles = [*opening, *["user", "assistant"] * turns, "user"]
            try:
                template = encoder.encode(conversation(roles, [_BLANK] * len(roles)), gen.config).text.split(_BLANK)
            except InputError:
                break
            if len(template) != len(roles) + 1 or (texts := _between(template, gen.prompt)) is None:
                break
            yield conversation(roles, texts)


def _between(template: list[str], prompt: str) -> list[str] | None:
    first, *middle, last = template
    if not (prompt.startswith(first) and prompt[len(first) :].endswith(last)):
        return None
    texts, rest = [], prompt[len(first) : len(prompt) - len(last)]
    for piece in middle:
        text, found, rest = rest.partition(piece) if piece else ("", "", "")
        if not found:
            return None
        texts.append(text)
    return [*texts, rest]
