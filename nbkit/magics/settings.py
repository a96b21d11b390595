"""What `%config NbkitMagics` sets."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from typing import Any

from IPython.core.magic import Magics, magics_class
from IPython.display import display
from traitlets import Bool, Enum, Float, Int, Unicode

from nbkit.core.config import GenerationConfig, build, with_temperature
from nbkit.core.errors import InputError
from nbkit.magics.commands import GENERATE
from nbkit.magics.listing import line_view
from nbkit.models.llm import LLM
from nbkit.models.loading import default_model
from nbkit.results.views.formats import FORMATS
from nbkit.results.views.scales import SCALES


def _default(kind: Any, flag: str) -> Any:
    """A `%config` default for an option of `%%generate`. `None` leaves nbkit's own."""
    return kind(None, allow_none=True, help=GENERATE.flags[flag].help).tag(config=True, generation=True)


@magics_class
class NbkitMagics(Magics):
    default_model = Unicode(None, allow_none=True, help="The model to load when none is current.").tag(config=True)
    format = Enum(FORMATS, "heatmap", help="How an answer is shown.").tag(config=True)
    by = Enum(tuple(SCALES), "probability", help="What the heatmap is tinted by.").tag(config=True)
    profile = Bool(False, help="Chart where the time went, under every result.").tag(config=True)
    max_tokens = _default(Int, "--max-tokens")
    temperature = _default(Float, "--temperature")
    top_k = _default(Int, "--top-k")
    top_p = _default(Float, "--top-p")
    min_p = _default(Float, "--min-p")
    repetition_penalty = _default(Float, "--repetition-penalty")
    presence_penalty = _default(Float, "--presence-penalty")
    frequency_penalty = _default(Float, "--frequency-penalty")
    seed = _default(Int, "--seed")
    system = _default(Unicode, "--system")
    draft = _default(Bool, "--draft")
    top_logprobs = _default(Int, "--top-logprobs")

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._said: weakref.WeakKeyDictionary[LLM, set[tuple[str, object]]] = weakref.WeakKeyDictionary()

    def preferred(self, options: Mapping[str, Any], only: Collection[str] | None = None) -> dict[str, Any]:
        """The `%config` defaults that suit a cell with these options, and that it does not set itself."""
        unsuited = set(options)
        if options.get("raw"):
            unsuited.add("system")
        if "choices" in options:
            unsuited |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        if "choices" in options or options.keys() >= {"over", "schema"}:
            unsuited.add("temperature")  # one that was set for prose would draw labels at random
        names = [name for name in only or self.trait_names(generation=True) if name not in unsuited]
        defaults = {name: value for name in names if (value := getattr(self, name)) is not None}
        try:
            GenerationConfig(**defaults)
        except InputError as error:
            raise InputError(f"In %config NbkitMagics, {error} Set it again, or to None.") from None
        return defaults

    def taken_by(self, model: LLM, defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `defaults` that the model takes beside a cell's `options`. What it does not take is said once."""
        if not defaults:
            return {}
        config = with_temperature(build(GenerationConfig, None, {**defaults, **options}))
        settled = model._open_runner().settle(config, set(options))
        left_out = [name for name in defaults if getattr(settled, name) != getattr(config, name)]
        if config.temperature == 0 and settled.top_k == 1:  # greedy by other means
            left_out = [name for name in left_out if name not in ("temperature", "top_k", "top_p", "min_p")]
        self.say_left_out(model, left_out, f"{model.info.name} on {model.info.backend} does not take")
        return {name: value for name, value in defaults.items() if name not in left_out}

    def say_left_out(self, model: LLM, names: Collection[str], reason: str) -> None:
        """Once for each model, value and reason. `reason` is completed by "it" or "them"."""
        said = self._said.setdefault(model, set())
        if new := sorted(name for name in names if (reason + name, getattr(self, name)) not in said):
            said.update((reason + name, getattr(self, name)) for name in new)
            verb, pronoun = ("is", "it") if len(new) == 1 else ("are", "them")
            display(line_view(f"%config's {', '.join(new)} {verb} left out, since {reason} {pronoun}."))

    def showing(self, options: dict[str, Any]) -> tuple[str, str, bool, str | None]:
        """Take out the options that are the magic's own."""
        take = options.pop
        return (
            take("format", self.format),
            take("by", self.by),
            take("profile", self.profile),
            take("output", None),
        )

    def default_source(self) -> str:
        return self.default_model or default_model()
