"""A variant: a model on its parent's weights and thread, all of whose requests run under a context."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, cast

from nbkit.decoding.context import Context
from nbkit.engines.runner import Runner
from nbkit.models.base import Model, client_of
from nbkit.models.client import LLMClient

Language = TypeVar("Language", bound=Model[LLMClient])


def variant_of(llm: Language, context: Context) -> Language:
    """`context` comes after `llm`'s own, and has been checked against the model."""
    parent = client_of(llm)
    runner = parent.engine_runner()
    variant = cast(Callable[[Runner], Language], type(llm))(runner.with_context(runner.context + context))
    client = client_of(variant)
    client.parent, client.origin, client.max_pixels = parent.root, parent.origin, parent.max_pixels
    return variant
