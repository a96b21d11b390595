"""Scoring an answer without each part of its prompt, and with each part alone."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from nbkit.core.errors import InputError
from nbkit.core.options import derive
from nbkit.models.attribution.parts import SplitPrompt, checked_parts
from nbkit.models.attribution.recovery import asked
from nbkit.models.client import LLMClient
from nbkit.models.rescoring import Rescorer, filling
from nbkit.results.attribution import Attribution
from nbkit.results.generation import Generation
from nbkit.views.attribution import attribution_view
from nbkit.views.live import LiveOutput


def attribute(
    client: LLMClient, gen: Generation, parts: object, output: LiveOutput, store: Callable[[Attribution], object]
) -> Attribution:
    """`output` shows the result as it fills in. It is finished only at an interrupt."""
    how, rescorer = checked_parts(parts), Rescorer(client, gen)
    prompt, raw = asked(gen, client.runner().encoder)
    split = SplitPrompt(prompt, derive(gen.config, raw=raw), how)
    order, shape = split.in_order(), (len(split.parts), len(rescorer.tokens))
    result = Attribution(
        parts=split.parts,
        tokens=rescorer.tokens,
        token_logprobs=np.full(shape[1], np.nan, np.float32),
        token_drops=np.full(shape, np.nan, np.float32),
        token_alone=np.full(shape, np.nan, np.float32),
        model=client.info,
        notes=() if gen.model.label == client.info.label else (f"The answer is from {gen.model.label}.",),
        _segments=split.segments(),
        _images=gen.images,
    )

    def without(removed: Collection[int]) -> NDArray[np.float64]:
        if output.due:
            output.update(attribution_view(result))
        try:
            return rescorer.after(split.without(removed), split.config, resumes=bool(removed))
        except InputError as error:
            if not removed or client.closed:
                raise
            cure = "Pass a list as parts, which leaves some of each message in place."
            raise InputError(f"The prompt cannot be scored with parts removed. {cure} The cause: {error}") from None

    def keep(ended: Attribution) -> None:
        client.last_attribution = ended
        store(ended)

    with filling(result, output, keep) as kept, np.errstate(invalid="ignore"):
        result.token_logprobs[:] = whole = without(())
        for part in reversed(order):  # so that the KV cache has all that precedes it
            result.token_drops[part] = whole - without({part})
        nothing = without(set(order))
        for part in order:
            result.token_alone[part] = without(set(order) - {part}) - nothing
    return kept.result
