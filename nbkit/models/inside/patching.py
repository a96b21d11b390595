"""Activation patching: run the corrupted text many times, each with one piece of the clean text's run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from nbkit.core import checks, progress
from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.decoding.captures import EMBEDDING, Capture, Chunk, Floats
from nbkit.decoding.context import overflow_cure
from nbkit.decoding.edits import Edit, Sweep
from nbkit.decoding.jobs import Job
from nbkit.decoding.multimodal import tile_at
from nbkit.decoding.scoring import shared_length
from nbkit.models.inside.activations import read_stream
from nbkit.models.inside.inspector import Inspector, Text, require_fit
from nbkit.models.inside.lens import read_lens
from nbkit.models.partial import keeping
from nbkit.models.stream import wait_for
from nbkit.models.window import job_window, require_completed
from nbkit.results.patching import Patching
from nbkit.views.live import passing_progress

_CHUNKS_A_BATCH = 4
_QUIET_S = 1.0  # a sweep shorter than this shows no progress
_FAR_LIKELIER = math.log(100)
_LEAST_GAP = 1e-3  # in logits; below it, effects would be rounding errors


def patch(
    inspector: Inspector,
    texts: tuple[object, object],
    tokens: tuple[object, object],
    by: object,
    layers: object,
    store: Callable[[Patching], object],
) -> Patching:
    """`texts` are the clean and the corrupted, and `tokens` the answer and the foil. `store` gets even a part."""
    if not (isinstance(by, str) and by in ("layer", "head")):
        checks.refuse("by", "'layer' or 'head'", by)
    if by == "head":
        inspector.require_attention()
    clean, corrupted = _pair(inspector, *texts)
    answer, foil = inspector.one_token("answer", tokens[0]), inspector.one_token("foil", tokens[1])
    if answer == foil:
        raise InputError("answer and foil are the same token. Make foil the answer that the corrupted text leads to.")
    if isinstance(tokens[0], str) and len(inspector.runner.encoder.continuation(f" {tokens[0]}")) == 1:
        _refuse_lost_space(inspector, clean, answer)
    runner, chosen, unchanged = inspector.runner, inspector.layers(layers), shared_length(clean.ids, corrupted.ids)

    def start(text: Text, patches: Sequence[Edit]) -> Job:
        return runner.start_sweep(Sweep(text.ids, runner.context, patches, unchanged), answer, foil)

    def lead(text: Text) -> float:
        """By the sweep's own arithmetic, with a patch that replaces nothing."""
        nothing = np.zeros((1, len(text.ids), inspector.anatomy.width), np.float32)
        wait_for(job := start(text, [Edit("stream", EMBEDDING, nothing, np.zeros((1, len(text.ids), 1), bool))]))
        require_completed(job)
        return float(job.rows[0])

    effects = np.full((len(chosen), max(inspector.anatomy.heads) if by == "head" else len(clean.ids)), np.nan)
    size = max(1, _CHUNKS_A_BATCH * runner.chunk // (len(clean.ids) - unchanged))
    if by == "head":
        batches = list(_by_head(inspector, clean, chosen, size))
    else:
        effects[:, :unchanged] = 0  # both runs are the same there
        batches = list(_by_layer(inspector, clean, chosen, size, unchanged))
    clean_lead, corrupted_lead = lead(clean), lead(corrupted)
    if not math.isfinite(gap := clean_lead - corrupted_lead):
        raise InputError(f"The model's logit for answer or foil is NaN or infinite. {overflow_cure(runner.context)}")
    if abs(gap) < _LEAST_GAP:
        raise InputError(
            f"Both texts give answer the same lead over foil ({clean_lead:.3f}), so there is nothing to restore. "
            "Change the corrupted text so that it changes the model's answer."
        )
    cells = [(row, column) for row, columns, _ in batches for column in columns]
    leads: list[float] = []

    def ended(_: StopReason) -> Patching:
        for cell, found in zip(cells, list(leads), strict=False):
            effects[cell] = (found - corrupted_lead) / gap
        return Patching(
            tokens=corrupted.tokens,
            ids=corrupted.ids,
            layers=chosen,
            model=runner.info,
            clean_tokens=clean.tokens,
            by=by,
            answer=inspector.spelt(answer),
            foil=inspector.spelt(foil),
            effects=effects,
            clean_lead=clean_lead,
            corrupted_lead=corrupted_lead,
            complete=len(leads) == len(cells),
        )

    def report() -> None:
        if job.elapsed() > _QUIET_S:
            progress.report(progress.Progress(f"Patching {len(cells):,} pieces", len(leads), len(cells)))

    with keeping(ended, store, show=True) as kept:
        with passing_progress(), job_window(tick=report) as window:
            window.add(job := start(corrupted, [edit for _, _, edit in batches]))
            leads = job.rows
        require_completed(job)
    return kept.result


def _pair(inspector: Inspector, *texts: object) -> tuple[Text, Text]:
    clean, corrupted = (
        _without_closing(inspector, inspector.read(text, name)) if isinstance(text, str) else inspector.read(text, name)
        for text, name in zip(texts, ("The clean text", "The corrupted text"), strict=True)
    )
    if any(tile_at(text.ids, at) for text in (clean, corrupted) for at in range(len(text.ids))):
        raise InputError("patch takes no images or sounds. Use text, or occlusion for an image.")
    at = shared_length(clean.ids, corrupted.ids)
    if len(clean.ids) != len(corrupted.ids):
        raise InputError(
            f"The texts must be equally long, and the clean one has {len(clean.ids)} tokens, the corrupted one "
            f"{len(corrupted.ids)}. They part at position {at}: {clean.tokens[at : at + 4]} against "
            f"{corrupted.tokens[at : at + 4]}. Swap words for others with the same number of tokens."
        )
    if at == len(clean.ids):
        raise InputError("The clean and corrupted texts are the same. Change the word that decides the answer.")
    return clean, corrupted


def _refuse_lost_space(inspector: Inspector, clean: Text, answer: int) -> None:
    """A word without its leading space is another token, whose effects would look just as plausible."""
    lens = read_lens(inspector, clean, [inspector.anatomy.layers - 1], answer, first=len(clean.ids) - 1)
    likeliest, margin = lens.top_tokens[0, 0, 0], lens.top_logprobs[0, 0, 0] - lens.logprobs[0, 0]
    if likeliest == f" {lens.track}" and margin > _FAR_LIKELIER:
        raise InputError(
            f"The clean text leads to {likeliest!r}, with a space, and answer is the far less likely {lens.track!r}. "
            f"Put a space before answer and foil. If you do mean that token, pass its id, {answer}."
        )


def _without_closing(inspector: Inspector, text: Text) -> Text:
    """The answer follows the text, not what a tokenizer puts after it."""
    end = len(text.ids) - len(inspector.runner.encoder.closing)
    return Text(text.ids[:end], text.tokens[:end])


def _by_layer(
    inspector: Inspector, clean: Text, layers: Sequence[int], size: int, unchanged: int
) -> Iterator[tuple[int, range, Edit]]:
    """Each batch's row and columns among the effects, and its patch."""
    before, batches = [layer - 1 for layer in layers], _one_each(unchanged, len(clean.ids), size)
    for row, stream in enumerate(read_stream(inspector, clean, before)):
        for columns, where in batches:
            yield row, columns, Edit("stream", before[row], stream[None], where[:, :, None])


def _by_head(inspector: Inspector, clean: Text, layers: Sequence[int], size: int) -> Iterator[tuple[int, range, Edit]]:
    heads = inspector.anatomy.heads
    capture = Capture("heads", tuple(layer for layer in sorted(layers) if heads[layer]), len(clean.ids))
    require_fit("The heads' outputs", (len(capture.layers), len(clean.ids), inspector.anatomy.width))
    outputs: dict[int, Floats] = {}

    def reduce(chunk: Chunk) -> None:
        for layer, values in zip(capture.layers, chunk.layers, strict=False):
            if layer not in outputs:
                outputs[layer] = np.empty((1, len(clean.ids), *values.shape[1:]), np.float32)
            outputs[layer][0, chunk.start : chunk.stop] = values

    if capture.layers:
        inspector.capture(clean.ids, capture, reduce)
    for row, layer in enumerate(layers):
        for columns, where in _one_each(0, heads[layer], size):
            yield row, columns, Edit("heads", layer, outputs[layer], where[:, None, :, None])


def _one_each(start: int, stop: int, size: int) -> list[tuple[range, NDArray[np.bool_]]]:
    """Batches of `size` indices, and for each index a mask with just that one."""
    masks = np.eye(stop, dtype=bool)
    return [(range(at, min(at + size, stop)), masks[at : at + size]) for at in range(start, stop, size)]
