"""What the engines that apply adapters have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError
from nbkit.sources.adapter_base import Identity, identity_of
from nbkit.sources.adapters import AdapterFiles, Format
from nbkit.sources.source import Source


@dataclass(frozen=True, kw_only=True)
class AdapterSupport:
    """How an engine takes adapters. The callables get the base's source and config, and run on the caller's thread.

    Attributes:
        formats: The kinds of files that it takes.
        packages: What it needs for them, besides the engine's packages.
        convert: Gives the adapter as a file of the engine's own, if it needs one.
        identify: Gives what is known of the loaded weights.
        named_base: Gives the model that the adapter says it is for.
        replaces_weights: Whether an adapter may bring its own embedding.
    """

    formats: tuple[Format, ...]
    packages: Mapping[str, str] = field(default_factory=dict)
    convert: Callable[[AdapterFiles, Source, ModelConfig], Path] = lambda files, source, config: files.weights
    identify: Callable[[Source, ModelConfig], Identity] = lambda source, config: identity_of(source)
    named_base: Callable[[AdapterFiles], str | None] = lambda files: files.base
    replaces_weights: bool = True


def misfit(adapter: str, model: str, reason: str) -> InputError:
    return InputError(f"The adapter {adapter} does not fit {model}: {reason}. Load the model that it was trained on.")


def absent(adapter: str, model: str, module: str, backend: str) -> InputError:
    return InputError(
        f"The adapter {adapter} does not fit {model} on {backend}, where it has no {module}. Load the model that it "
        "was trained on. If this is that model, use the transformers backend."
    )


def unreachable(adapter: str, module: str, backend: str) -> InputError:
    cure = "Merge it into the model with peft" if backend == "transformers" else "Use the transformers backend"
    return InputError(f"The adapter {adapter} changes {module}, where {backend} cannot apply it in this model. {cure}.")


def both_replace(module: str) -> InputError:
    return InputError(f"Two of these adapters bring their own {module}, so they cannot be stacked. Use one of them.")
