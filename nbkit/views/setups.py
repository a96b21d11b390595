"""What a result was made with: each run's model, prompt and settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nbkit.core.config import GenerationConfig, changed_options, is_greedy
from nbkit.core.identity import ModelInfo
from nbkit.results.benchmark import Benchmark
from nbkit.results.comparison import Comparison
from nbkit.results.display import draw, view_of
from nbkit.results.generation import Generation, messages_of
from nbkit.results.layered import Layered
from nbkit.results.samples import Samples
from nbkit.results.saving import Result

_SETTINGS: tuple[str, ...] = ("metric", "samples", "task", "window", "stride", "new_tokens", "repeats")
_SETTINGS += ("layer", "track", "by", "answer", "foil")
"""Fields of a result that are arguments of the call that made it."""


@dataclass(frozen=True)
class Setup:
    """`prompt` is a text or chat messages, and `rendered` is what the chat template made of it."""

    name: str = ""
    model: ModelInfo | None = None
    prompt: str | list[Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    rendered: str | None = None


@view_of(Result, "setups")
def setups(result: Any) -> list[Setup]:
    """From the fields `model`, `prompt` and `config`; or from each result in a field that is a dict of them."""
    fields = {name: getattr(result, name) for name in getattr(result, "__dataclass_fields__", ())}
    for runs in fields.values():
        if isinstance(runs, Mapping) and runs and all(isinstance(each, Result) for each in runs.values()):
            return [replace(setup, name=str(name)) for name, each in runs.items() for setup in draw(each, "setups")]
    own = {name: fields[name] for name in _SETTINGS if isinstance(fields.get(name), (str, int))}
    settings = own | _settings(getattr(result, "config", None))
    return [Setup("", getattr(result, "model", None), fields.get("prompt"), settings)]


def is_transcript(result: Result) -> bool:
    return isinstance(result, Generation) and bool(result.audio) and result.prompt.startswith("<|startoftranscript|>")


@view_of(Generation, "setups")
def _of_generation(gen: Generation) -> list[Setup]:
    (setup,), messages = setups(gen), None if gen.config.raw else messages_of(gen)
    if is_transcript(gen):  # its prompt only names the language and the task
        return [replace(setup, prompt=None, settings={"prompt": gen.prompt, **setup.settings})]
    if not messages:
        return [setup]
    system = setup.settings.pop("system", None)
    return [
        replace(setup, prompt=[{"role": "system", "content": system}] * bool(system) + messages, rendered=gen.prompt)
    ]


@view_of(Samples, "setups")
def _of_samples(samples: Samples) -> list[Setup]:
    (setup,) = draw(samples[0], "setups") if samples else setups(samples)
    return [replace(setup, settings={"n": samples.n, **setup.settings, "seed": samples.seed})]


@view_of(Comparison, "setups")
def _of_comparison(comparison: Comparison) -> list[Setup]:
    return [
        replace(draw(each.answer, "setups")[0] if each.answer else Setup(), name=each.name, model=each.model)
        for each in comparison.readings
    ]


@view_of(Benchmark, "setups")
def _of_benchmark(bench: Benchmark) -> list[Setup]:
    (shared,) = setups(bench)
    return list({row.name: replace(shared, name=row.name, model=row.model) for row in bench.rows}.values())


@view_of(Layered, "setups")
def _of_layered(result: Layered) -> list[Setup]:
    return [replace(setups(result)[0], prompt="".join(result.tokens))]


def _settings(config: object) -> dict[str, Any]:
    """Of a generation's options, those that were changed or that shaped the answer. Of other configs, all."""
    given = {name: value for name, value in getattr(config, "__dict__", {}).items() if value is not None}
    if not isinstance(config, GenerationConfig):
        return given
    names = {"temperature", "max_tokens", *changed_options(config)} - {"accept"}
    names = names - {"seed"} if is_greedy(config) else names | {"top_k", "top_p"}
    return {name: value for name, value in given.items() if name in names}
