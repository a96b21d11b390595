"""Reading a prefix tree with transformers, through a 4D attention mask and explicit positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from nbkit.decoding.likelihoods import Continuation, Likelihood, prefix_tree
from nbkit.decoding.packing import Pass, packed
from nbkit.decoding.scoring import shared_length
from nbkit.engines.transformers import kv_cache

# Past any of these, a model may go by a token's place in the cache, or by the length of the call.
_SPANS = ("sliding_window", "window_size", "attention_chunk_size", "floor_scale", "index_topk")
_TRIAL_TOKENS = 12


class TreeReader:
    def __init__(self, run: Callable[..., Any], model: Any, device: torch.device, keyword: str, spatial: bool) -> None:
        """`run` takes the ids, the rows whose logits are wanted, and keywords. `keyword` is that of the cache."""
        self._keyword = keyword
        self._run, self._model, self._device, self._spatial = run, model, device, spatial

    def cells(self, longest: int) -> int:
        """See `ReadsTrees.tree_cells`."""
        settings = self._model.config.get_text_config()
        spans = [span - 1 for name in _SPANS if isinstance(span := getattr(settings, name, None), int) and span > 0]
        cells = min([longest, *spans])
        takes_masks = getattr(settings, "_attn_implementation", None) in ("sdpa", "eager")
        try:
            return cells if takes_masks and cells >= _TRIAL_TOKENS and self._agrees(cells) else 0
        except Exception:  # such a model is read branch by branch, which reports any real fault
            return 0

    def read(self, each: Pass, cache: Any) -> tuple[list[Likelihood], Any]:
        logits, cache = self._logits(each, cache)
        if not each.targets:
            return [], cache
        rows, tokens = torch.tensor(each.targets, device=logits.device).T
        logprobs, greedy = logits.log_softmax(-1)[rows, tokens], logits[rows, tokens] == logits.amax(-1)[rows]
        if (tops := rows[greedy]).numel():  # argmax is slow, and needed only to break ties
            greedy[greedy.clone()] = logits[tops].argmax(-1) == tokens[greedy]
        return list(map(Likelihood, logprobs.tolist(), greedy.tolist())), cache

    def read_after(
        self, cache: Any, length: int, position: int, stem: Sequence[int], tree: Pass
    ) -> tuple[torch.Tensor, Any]:
        """The logits after each token of a tree that follows `stem`, which follows the `length` tokens in `cache`."""
        before, size = len(stem), len(stem) + len(tree.tokens)
        visible = np.tri(size, length + size, length, dtype=np.bool_)
        visible[before:, length + before :] = tree.visible
        positions = [*range(position, position + before), *(position + before + depth for depth in tree.positions)]
        whole = Pass(list(range(length)), visible, [*stem, *tree.tokens], positions, list(range(before, size)))
        logits, cache = self._logits(whole, cache)
        return logits, kv_cache.preallocated(cache)

    def _logits(self, each: Pass, cache: Any) -> tuple[torch.Tensor, Any]:
        device, dtype = self._device, self._model.dtype
        cache = _cut_down(cache, each.kept) if each.kept else None
        mask = torch.zeros(each.visible.shape, dtype=dtype, device=device)
        mask.masked_fill_(torch.from_numpy(~each.visible).to(device), torch.finfo(dtype).min)
        positions = torch.tensor([each.positions], device=device)
        rows = list(each.rows or [0])
        output = self._run(
            [each.tokens],
            # On several GPUs, accelerate would move a tensor to the first, and the states are on the last.
            rows if hasattr(self._model, "hf_device_map") else torch.tensor(rows, device=device),
            attention_mask=mask[None, None],
            position_ids=positions.expand(3, -1, -1) if self._spatial else positions,
            **{self._keyword: cache},
        )
        logits = output.logits[0]
        return (logits if len(logits) == len(rows) else logits[rows]).float(), output[self._keyword]

    def _agrees(self, cells: int) -> bool:
        """Whether a small tree gives the logits of its last branch read alone. With ALiBi, for one, it does not."""
        ids = list(range(20, 29))
        whole = self._run([ids], 1)
        if not kv_cache.holds_every_token(whole[self._keyword], cells):
            return False
        stepwise = self._run([ids[-1:]], 1, **{self._keyword: self._run([ids[:-1]], 1)[self._keyword]})
        expected = whole.logits[0, -1].float()
        rounding = (stepwise.logits[0, -1].float() - expected).abs().max()
        other = [*ids[:2], *range(10, 20)]
        tree = prefix_tree({0: Continuation(other, len(other) - 1), 1: Continuation([*ids, 0], len(ids))})
        cache = None
        for each in packed(tree, 1, cells):
            logits, cache = self._logits(each, cache)
        last_bits = 4 * torch.finfo(self._model.dtype).eps * expected.abs().max()
        return bool((logits[-1] - expected).abs().max() <= 3 * rounding + last_bits + 1e-4)


def path_of(cache: Any, cells: list[int]) -> Any:
    """Another cache, with a copy of these cells."""
    other = kv_cache.shared_copy(cache)
    for layer in other.layers:
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = layer.keys[..., cells, :], layer.values[..., cells, :]
            if layer.is_sliding:
                layer.cumulative_length = len(cells)
    return kv_cache.preallocated(other)


def _cut_down(cache: Any, kept: list[int]) -> Any:
    """Move the kept cells to the front, and drop the rest."""
    staying = shared_length(kept, range(len(kept)))
    for layer in cache.layers if staying < len(kept) else ():
        for states in (getattr(layer, "keys", None), getattr(layer, "values", None)):
            if states is not None:
                states[..., staying : len(kept), :] = states[..., kept[staying:], :]
    if extra := cache.get_seq_length() - len(kept):
        cache.crop(-extra)
    return kv_cache.preallocated(cache)
