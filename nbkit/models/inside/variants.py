"""A variant: a model on its parent's weights and thread, all of whose requests run under a context."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar, cast

from nbkit.core import checks
from nbkit.decoding.context import Context, Steering
from nbkit.decoding.engine import Vocabulary
from nbkit.engines.runner import Runner
from nbkit.engines.variant_runner import variant_runner
from nbkit.models.base import Model, client_of
from nbkit.models.client import LLMClient
from nbkit.models.inside.steering import MAX_STRENGTH

Language = TypeVar("Language", bound=Model[LLMClient])


def variant_of(llm: Language, context: Context) -> Language:
    """`context` comes after `llm`'s own, and has been checked against the model."""
    return with_context(llm, client_of(llm).context + context)


def with_context(llm: Language, context: Context, vocabularies: Mapping[str, Vocabulary] | None = None) -> Language:
    """A variant with this context in place of `llm`'s own. `vocabularies` are those of new adapters, by digest."""
    runner = variant_runner(client_of(llm).engine_runner(), context, vocabularies)
    variant = cast(Callable[[Runner], Language], type(llm))(runner)
    _adopt(client_of(variant), client_of(llm))
    return variant


def steerings_of(client: LLMClient) -> list[Steering]:
    return [change for change in client.context if isinstance(change, Steering)]


def at_strengths(client: LLMClient, strengths: Sequence[object]) -> LLMClient:
    """The same changes, with these strengths for the steerings. It is only a client, so no list of models has it."""
    checked = (checks.real("strength", strength, -MAX_STRENGTH, MAX_STRENGTH) for strength in strengths)
    given = client.context
    context = tuple(replace(each, strength=next(checked)) if isinstance(each, Steering) else each for each in given)
    return client if context == given else _adopt(LLMClient(variant_runner(client.engine_runner(), context)), client)


def _adopt(variant: LLMClient, parent: LLMClient) -> LLMClient:
    variant.parent, variant.origin, variant.max_pixels = parent.root, parent.origin, parent.max_pixels
    return variant
