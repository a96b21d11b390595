"""What the magics of one notebook share: its models, and what `%config NbkitMagics` sets."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from typing import Any

import traitlets
from IPython.core.magic import Magics, magics_class
from IPython.display import display
from traitlets import Bool, Enum, Float, Int, Unicode

from nbkit.core.config import DRAW_OPTIONS, PER_TOKEN_OPTIONS, GenerationConfig, SamplerConfig
from nbkit.core.options import Option, options_of
from nbkit.magics.listing import line_view
from nbkit.magics.raw_cells import RawCells
from nbkit.magics.registry import ModelRegistry
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.views.formats import FORMATS
from nbkit.views.scales import SCALES

CONFIGURABLE = {
    name: option
    for name, option in options_of(GenerationConfig).items()
    if name in options_of(SamplerConfig) or "%config" in option.tags
}
_TRAITS: dict[type | None, Any] = {int: Int, float: Float, bool: Bool, str: Unicode, None: traitlets.Any}


def _trait(option: Option) -> Any:
    """`None` leaves nbkit's own default."""
    return _TRAITS[option.kind](None, allow_none=True, help=option.described().replace("`", "")).tag(config=True)


@magics_class
class NbkitMagics(Magics):
    """A notebook's settings, models and cells. `%config` finds it by this name."""

    shell: Any
    default_model = Unicode(None, allow_none=True, help="The model to load when none is current.").tag(config=True)
    format = Enum(FORMATS, "heatmap", help="How an answer is shown.").tag(config=True)
    by = Enum(tuple(SCALES), "probability", help="What the heatmap is tinted by.").tag(config=True)
    profile = Bool(False, help="Chart where the time went, under every result.").tag(config=True)
    locals().update({name: _trait(option) for name, option in CONFIGURABLE.items()})

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.models, self.raw_cells = ModelRegistry(shell.user_ns), RawCells(shell)
        self._reported: weakref.WeakKeyDictionary[object, set[tuple[str, object]]] = weakref.WeakKeyDictionary()

    def defaults_for(self, options: Mapping[str, Any], names: Collection[str] = CONFIGURABLE) -> dict[str, Any]:
        """The values that are set for these `names`, less those that a cell's `options` override or rule out."""
        unsuited = set(options)
        if options.get("raw"):
            unsuited.add("system")
        if "choices" in options:  # a temperature that was set for prose would draw labels at random
            unsuited.update(PER_TOKEN_OPTIONS, ["temperature"])
        if "beams" in options:
            unsuited.update(DRAW_OPTIONS, ["draft"])
        return {name: value for name in names if name not in unsuited and (value := getattr(self, name)) is not None}

    def report_left_out(self, model: LLM, names: Collection[str], reason: str) -> None:
        """Once for each model with its variants, value and reason. `reason` is completed by "it" or "them"."""
        reported = self._reported.setdefault(client_of(model).root, set())
        if new := sorted(name for name in names if (reason + name, getattr(self, name)) not in reported):
            reported.update((reason + name, getattr(self, name)) for name in new)
            verb, pronoun = ("is", "it") if len(new) == 1 else ("are", "them")
            display(line_view(f"%config's {', '.join(new)} {verb} left out, since {reason} {pronoun}."))
