"""An MLX model's stack of blocks: its shape, and the places where activations are read and changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

import mlx.core as mx

from nbkit.core.errors import InputError
from nbkit.decoding.arrays import Array
from nbkit.decoding.captures import EMBEDDING, Anatomy, Floats
from nbkit.decoding.edits import Edit
from nbkit.engines.mlx.attention import attention_modules, output_projection, reporting_weights
from nbkit.engines.mlx.hooks import Hook, hooked
from nbkit.engines.mlx.models import TextModel

_TRIAL_TOKENS = 3
_CURE = "Use the transformers backend."


class Tap(NamedTuple):
    """What `change` returns takes the activations' place, but for `attention`, which is only read."""

    site: str
    layer: int
    change: Callable[[Array], Array]


class _Call(NamedTuple):
    """A block's call in the trial pass."""

    layer: int
    entering: Any
    leaving: Any
    returns_more: bool
    has_kv_cache: bool


class Blocks:
    """Found by one trial pass. A model whose blocks do not hand one stream from each to the next is refused."""

    def __init__(self, model: TextModel, name: str) -> None:
        self.model, self._name = model, name
        self._attention: dict[int, Any] = {}
        self._projections: dict[int, Any] = {}
        candidates = [attention_modules(block) for block in model.blocks]
        calls, weights, projected = self._trial(candidates)
        if not _is_one_stream(calls, len(model.blocks)):
            raise InputError(
                f"nbkit cannot look inside {name} on mlx: its blocks do not pass one residual stream from each to "
                f"the next. {_CURE}"
            )
        heads = []
        for layer, call in enumerate(calls):
            if len(candidates[layer]) == 1 and [each[2:] for each in weights[layer]] == [(_TRIAL_TOKENS,) * 2]:
                heads.append(weights[layer][0][1])
                self._attention[layer] = attention = candidates[layer][0]
                if [(each[:-1], each[-1] % heads[-1]) for each in projected[layer]] == [((1, _TRIAL_TOKENS), 0)]:
                    self._projections[layer] = output_projection(attention)
            else:
                heads.append(model.stated_heads if candidates[layer] or call.has_kv_cache else 0)
        self.anatomy = Anatomy(calls[-1].leaving.shape[-1], tuple(heads))
        self._dtype = calls[-1].leaving.dtype
        self._returns_more = any(call.returns_more for call in calls)

    @contextmanager
    def tapped(self, taps: Iterable[Tap]) -> Iterator[None]:
        """Taps at one place apply in their order."""
        changes = defaultdict(list)
        for site, layer, change in taps:
            changes[site, layer].append(change)
        with ExitStack() as hooks:
            for (site, layer), chain in changes.items():
                hooks.enter_context(hooked(*self._hook(site, layer, partial(reduce, _apply, chain))))
            yield

    def last_position(self) -> Tap:
        """After this tap, the model unembeds nothing else."""
        return Tap("stream", self.anatomy.layers - 1, lambda stream: stream[:, -1:])

    def unembed(self, stream: Floats) -> Array:
        """The model's own forward pass, with `stream` for its last block's output. Lazy, so nothing before it runs."""
        given, last = mx.array(stream)[None].astype(self._dtype), self.anatomy.layers - 1
        with ExitStack() as hooks:
            if not self._returns_more:  # then not even their graph need be built
                for block in self.model.blocks:
                    hooks.enter_context(hooked(block, _bypass))
            hooks.enter_context(self.tapped([Tap("stream", last, lambda _: given)]))
            logits = self.model.logits(mx.zeros((1, len(stream)), mx.int32), self.model.new_cache())
        return logits[0].astype(mx.float32)

    def unreadable(self, site: str, layer: int) -> InputError:
        what = "attention weights" if site == "attention" else "attention heads' outputs"
        return InputError(
            f"nbkit cannot reach the {what} in layer {layer} of {self._name} on mlx, which computes attention in a "
            f"way of its own. {_CURE}"
        )

    def _hook(self, site: str, layer: int, change: Callable[[Array], Array]) -> tuple[Any, Hook]:
        if site == "stream" and layer == EMBEDDING:
            return self.model.blocks[0], partial(_before, change)
        if site == "stream":
            return self.model.blocks[layer], partial(_after, change)
        if site == "attention" and layer in self._attention:
            return self._attention[layer], reporting_weights(self._attention[layer], change)
        if site == "heads" and layer in self._projections:
            shape = self.anatomy.heads[layer], -1
            return self._projections[layer], partial(_before, lambda x: change(mx.unflatten(x, -1, shape)).flatten(-2))
        raise self.unreadable(site, layer)

    def _trial(self, candidates: Sequence[Sequence[Any]]) -> tuple[list[_Call], list[list[Any]], list[list[Any]]]:
        """The blocks' calls; and for each block, the shapes of its attention weights and its projections' inputs."""
        calls: list[_Call] = []
        weights: list[list[Any]] = [[] for _ in candidates]
        projected: list[list[Any]] = [[] for _ in candidates]

        def note_call(layer: int, call: Hook, /, *args: Any, **kwargs: Any) -> Any:
            entering = _snapshot(_bypass(call, *args, **kwargs))
            more = isinstance(output := call(*args, **kwargs), tuple)
            caches = [each for given in (*args, *kwargs.values()) for each in getattr(given, "caches", [given])]
            has_kv_cache = any(hasattr(each, "update_and_fetch") for each in caches)
            calls.append(_Call(layer, entering, _snapshot(output[0] if more else output), more, has_kv_cache))
            return output

        def note_shape(shapes: list[Any], array: Array) -> Array:
            shapes.append(array.shape)
            return array

        with ExitStack() as hooks:
            for layer, block in enumerate(self.model.blocks):
                hooks.enter_context(hooked(block, partial(note_call, layer)))
                for attention in candidates[layer][:1]:
                    hook = reporting_weights(attention, partial(note_shape, weights[layer]))
                    hooks.enter_context(hooked(attention, hook))
                    if (projection := output_projection(attention)) is not None:
                        hooks.enter_context(hooked(projection, partial(_before, partial(note_shape, projected[layer]))))
            self.model.logits(mx.arange(_TRIAL_TOKENS)[None], self.model.new_cache())
        return calls, weights, projected


def edit_tap(edit: Edit, runs: slice = slice(None), positions: slice = slice(None)) -> Tap:
    """For a call that has only these of the edit's sequences and positions."""

    def part(array: Any) -> Array:
        return mx.array(
            array[runs if len(array) > 1 else slice(None), positions if array.shape[1] > 1 else slice(None)]
        )

    values = part(edit.values)
    if edit.where is None:
        return Tap(edit.site, edit.layer, lambda x: (x + values).astype(x.dtype))
    where = part(edit.where)
    return Tap(edit.site, edit.layer, lambda x: mx.where(where, values.astype(x.dtype), x))


def _is_one_stream(calls: Sequence[_Call], layers: int) -> bool:
    streams = [stream for call in calls for stream in (call.entering, call.leaving)]
    return (
        [call.layer for call in calls] == list(range(layers))
        and all(each is not None and each.shape == (1, _TRIAL_TOKENS, streams[0].shape[-1]) for each in streams)
        and all(mx.array_equal(*pair, equal_nan=True) for pair in zip(streams[1::2], streams[2::2], strict=False))
    )


def _snapshot(value: Any) -> Array | None:
    """`x += y` changes what the Python object `x` stands for."""
    return mx.array(value) if isinstance(value, mx.array) else None


def _apply(activations: Array, change: Callable[[Array], Array]) -> Array:
    return change(activations)


def _bypass(_: Hook, /, *args: Any, **kwargs: Any) -> Any:
    """The first argument, which GPT-J passes by name."""
    return (*args, *kwargs.values())[0]


def _before(change: Callable[[Array], Array], call: Hook, /, *args: Any, **kwargs: Any) -> Any:
    if args:
        return call(change(args[0]), *args[1:], **kwargs)
    name = next(iter(kwargs))
    return call(**kwargs | {name: change(kwargs[name])})


def _after(change: Callable[[Array], Array], call: Hook, /, *args: Any, **kwargs: Any) -> Any:
    output = call(*args, **kwargs)
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)
