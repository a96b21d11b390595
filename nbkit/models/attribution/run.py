"""Scoring an answer without each part of its prompt, and with each part alone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from nbkit.core.errors import InputError
from nbkit.core.options import derive
from nbkit.models.attribution.parts import SplitPrompt, checked_parts
from nbkit.models.attribution.recovery import asked
from nbkit.models.client import LLMClient
from nbkit.models.rescoring import Rescorer, filled, filling
from nbkit.results.attribution import Attribution
from nbkit.results.generation import Generation, thought_length
from nbkit.views.attribution import attribution_view
from nbkit.views.live import LiveOutput

_NOT_REMOVABLE = (
    "The prompt cannot be scored with parts removed. Pass a list as parts, which leaves some of each message in place."
)


def attribute(
    client: LLMClient, gen: Generation, parts: object, output: LiveOutput, store: Callable[[Attribution], object]
) -> Attribution:
    """`output` shows the result as it fills in. It is finished only at an interrupt."""
    how, rescorer = checked_parts(parts), Rescorer(client, gen)
    prompt, raw = asked(gen, client.runner().encoder)
    split = SplitPrompt(prompt, derive(gen.config, raw=raw), how)
    order, shape = split.in_order(), (len(split.parts), len(rescorer.tokens))
    notes = list(_notes(client, gen, rescorer.rendered(split.without(()), split.config)))
    if filler := _filler(rescorer, split):
        notes.append("The chat template refuses an empty turn of the assistant's, so a space is left in one.")
    result = Attribution(
        parts=split.parts,
        tokens=rescorer.tokens,
        token_logprobs=np.full(shape[1], np.nan, np.float32),
        token_drops=np.full(shape, np.nan, np.float32),
        token_alone=np.full(shape, np.nan, np.float32),
        model=client.info,
        notes=tuple(notes),
        _segments=split.segments(),
        _images=gen.images,
        _answer_start=sum(len(token.text) for token in gen.tokens[: thought_length(gen)]) if gen.thinking else 0,
    )

    def without(removed: Collection[int]) -> NDArray[np.float64]:
        if output.due:
            output.update(attribution_view(result), filled("Attributing", result.token_drops, result.token_alone))
        try:
            return rescorer.after(split.without(removed, filler), split.config, resumes=bool(removed))
        except InputError as error:
            if not removed or client.closed:
                raise
            raise InputError(f"{_NOT_REMOVABLE} The cause: {error}") from None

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


def _filler(rescorer: Rescorer, split: SplitPrompt) -> str:
    """What the chat template needs in a turn of the assistant's that has lost all its parts. Mistral's need some."""
    for filler in ("", " "):
        try:
            rescorer.rendered(split.without(range(len(split.parts)), filler), split.config)
        except InputError as error:
            cause = str(error)
        else:
            return filler
    raise InputError(f"{_NOT_REMOVABLE} The cause: {cause}")


def _notes(client: LLMClient, gen: Generation, rendered: str | None) -> Iterator[str]:
    if gen.model.label != client.info.label:
        yield f"The answer is from {gen.model.label}."
    if rendered is not None and gen.prompt_ids and not (gen.images or gen.audio) and rendered != gen.prompt:
        yield (
            "The chat template now gives another prompt than the answer had, perhaps with another date. "
            "The numbers are for the new one."
        )
    if gen.thinking and gen.answered:
        yield (
            "The thought is scored as it was written, so the answer may need it more than any part. "
            "Look at the thought's sources too, or generate with think=False."
        )
