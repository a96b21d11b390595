"""What `%config NbkitMagics` sets."""

from __future__ import annotations

from typing import Any

from IPython.core.magic import Magics, magics_class
from traitlets import Bool, Enum, Float, Int, Unicode

from nbkit.core.config import GenerationConfig
from nbkit.magics.commands import GENERATE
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

    def preferred(self, options: dict[str, Any]) -> GenerationConfig:
        """The `%config` defaults that suit a cell with these options."""
        usual = self.sampling(raw=options.get("raw", False))
        return GenerationConfig(**{k: usual[k] for k in usual if not ("choices" in options and "penalty" in k)})

    def showing(self, options: dict[str, Any]) -> tuple[str, str, bool, str | None]:
        """Take out the options that are the magic's own."""
        take = options.pop
        return (
            take("format", self.format),
            take("by", self.by),
            take("profile", self.profile),
            take("output", None),
        )

    def sampling(self, *, raw: bool) -> dict[str, Any]:
        names = [name for name in self.trait_names(generation=True) if not (raw and name == "system")]
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def default_source(self) -> str:
        return self.default_model or default_model()
