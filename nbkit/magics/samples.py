"""`%%generate --samples N`."""

from __future__ import annotations

from collections.abc import Callable

from nbkit.core.config import GenerationConfig, is_greedy
from nbkit.core.messages import Prompt
from nbkit.core.options import derive
from nbkit.core.tokens import StopReason
from nbkit.magics.arguments import Flag
from nbkit.magics.cell import Cell
from nbkit.magics.settings import CONFIGURABLE
from nbkit.models.client import LLMClient
from nbkit.models.sampling import draw_samples
from nbkit.models.seeding import MAX_SAMPLES, checked_count, for_sampling
from nbkit.results.generation import Generation
from nbkit.results.samples import Samples, vote_of
from nbkit.views.samples import samples_view


def _count(text: str) -> int:
    return checked_count("--samples", int(text) if text.isdecimal() and len(text) < 10 else text)


SAMPLES = Flag(
    "--samples N",
    f"Answer N times, up to {MAX_SAMPLES:,}, and show the distinct answers. With `--over`, take each row's majority.",
    _count,
)


def sampling_config(cell: Cell) -> GenerationConfig:
    """The cell's config, without a `%config` default that would make all samples the same."""
    defaults = cell.notebook.defaults_for(cell.options)
    greedy = [name for name, value in defaults.items() if is_greedy(derive(GenerationConfig(), **{name: value}))]
    if greedy:
        cell.hints.append(f"%config's {' and '.join(greedy)} would make every sample the same, so it is left out.")
    return for_sampling(cell.config(CONFIGURABLE.keys() - greedy), cell.options)


def answer_samples(
    cell: Cell,
    client: LLMClient,
    prompt: Prompt,
    config: GenerationConfig,
    n: int,
    begin: Callable[[], None],
    take_turn: Callable[[Generation], None],
) -> Generation:
    """Leave the samples in `_samples` and in `-o`'s variable. Their majority is the cell's answer, in `_gen`.

    Only the majority of a whole run goes to `take_turn`. Without a majority, the first sample stands in.
    """

    def keep(samples: Samples) -> None:
        begin()
        cell.keep("_samples", samples)
        if samples:
            cell.variables["_gen"] = answer = _majority(samples)
            if samples.profile.stop_reason is StopReason.COMPLETED:
                take_turn(answer)
        cell.show(samples_view(samples, cell.hints))

    return _majority(draw_samples(client, prompt, config, n, keep=keep))


def _majority(samples: Samples) -> Generation:
    return samples[vote_of(samples).winner or 0]
