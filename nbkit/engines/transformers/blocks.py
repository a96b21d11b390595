"""Finding a model's blocks and their attention by watching one forward pass, so that no family is named."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from nbkit.engines.transformers.hooks import Hooks, first_input, first_output

_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense", "wo", "Wo")


class UnreadableError(Exception):
    """Why a model has no single residual stream to read."""


@dataclass(frozen=True)
class Block:
    module: torch.nn.Module
    extras: int | None
    """How many values it returns after the stream; `None` if it returns no tuple."""
    heads: int = 0
    attention: torch.nn.Module | None = None
    """The module that returns the weights. A block with heads lacks it if there is not exactly one."""
    projection: str | None = None
    """The name of that module's output projection, which PEFT may replace at any time."""


class Stack(NamedTuple):
    blocks: list[Block]
    width: int
    widened: bool
    """The stream is float32, although the embeddings are not."""


class _Call(NamedTuple):
    module: torch.nn.Module
    input: torch.Tensor | None
    output: torch.Tensor | None
    extras: int | None
    heads: int


def find_stack(model: Any, run: Callable[[], Any], length: int) -> Stack:
    """`run` passes `length` tokens through the model, with eager attention, and returns its cache."""
    lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList) and len(each)]
    calls, cache = _trace({module for each in lists for module in each.modules()}, run, length)
    used = [each for each in lists if any(call.module is each[0] for call in calls)]
    if not used:
        raise UnreadableError("it has no list of blocks")
    modules = list(max(used, key=lambda each: sum(weight.numel() for weight in each.parameters())))
    chain = [call for call in calls if call.module in modules]
    if [call.module for call in chain] != modules[: len(chain)] or len(set(modules)) < len(modules):
        raise UnreadableError("its blocks do not run once each, in order")
    first, last = chain[0].input, chain[-1].output
    if first is None or last is None or first.shape[:-1] != (1, length) or _shapes(chain) != {first.shape}:
        raise UnreadableError("its blocks pass on several streams, or one that changes its shape")
    if not all(_same(earlier.output, later.input) for earlier, later in pairwise(chain)):
        raise UnreadableError("its stream is changed between one block and the next")
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 1)
    cached = {at for at, layer in enumerate(getattr(cache, "layers", ())) if _has_keys(layer)}
    blocks = [_block(call, calls, heads if at in cached else 0, length) for at, call in enumerate(chain)]
    return Stack(blocks, first.shape[-1], last.dtype != first.dtype)


def weights_in(output: Any) -> torch.Tensor | None:
    """The (sequences, heads, positions, keys) among what an attention module returns."""
    extras = output[1:] if isinstance(output, tuple) else ()
    return next((each for each in extras if isinstance(each, torch.Tensor) and each.ndim == 4), None)


def ask_for_weights(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For older code. Asking the whole model would make transformers leave hooks of its own on it."""
    return (args, {**kwargs, "output_attentions": True}) if "output_attentions" in kwargs else None


def _trace(modules: Iterable[torch.nn.Module], run: Callable[[], Any], length: int) -> tuple[list[_Call], Any]:
    """The calls of these modules, in the order in which they ended, and what `run` returned."""
    calls: list[_Call] = []
    inputs: list[torch.Tensor | None] = []

    def began(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs.append(_copied(first_input(args, kwargs)))

    def ended(module: torch.nn.Module, output: Any) -> None:
        extras = len(output) - 1 if isinstance(output, (tuple, list)) else None
        calls.append(_Call(module, inputs.pop(), _copied(first_output(output)), extras, _heads(output, length)))

    with Hooks() as hooks:
        for module in modules:
            hooks.before(module, began, first=True)  # the user's own hooks count as part of the module
            hooks.after(module, partial(ended, module))
            if any(hasattr(module, name) for name in _PROJECTIONS):
                hooks.before(module, ask_for_weights)
        return calls, run()


def _block(call: _Call, calls: list[_Call], cached_heads: int, length: int) -> Block:
    """A block that caches keys has attention, even if its weights are not to be had."""
    inside = set(call.module.modules())
    attending = [each for each in calls if each.heads and each.module in inside]
    if not attending:
        return Block(call.module, call.extras, cached_heads)
    innermost, *others = attending
    if any(each.module is innermost.module or innermost.module not in each.module.modules() for each in others):
        return Block(call.module, call.extras, innermost.heads)

    if hasattr(innermost.module, "lambda_q1"):  # differential attention subtracts one head's output from another's
        return Block(call.module, call.extras, innermost.heads, innermost.module)

    def projects(name: str) -> bool:
        given = [each.input for each in calls if each.module is getattr(innermost.module, name, None)]
        shape = given[0].shape if len(given) == 1 and given[0] is not None else torch.Size()
        return shape[:-1] == (1, length) and shape[-1] % innermost.heads == 0

    return Block(
        call.module, call.extras, innermost.heads, innermost.module, next(filter(projects, _PROJECTIONS), None)
    )


def _heads(output: Any, length: int) -> int:
    """0 unless the output has causal weights after a softmax. With a sink, a row sums to less than 1."""
    if (weights := weights_in(output)) is None or (len(weights), *weights.shape[2:]) != (1, length, length):
        return 0
    wrong = (weights < 0).any() or (weights.triu(1) > 0).any() or (weights.float().sum(-1) > 1.02).any()
    return 0 if wrong else weights.shape[1]


def _has_keys(layer: Any) -> bool:
    return isinstance(keys := getattr(layer, "keys", None), torch.Tensor) and keys.numel() > 0


def _copied(value: Any) -> torch.Tensor | None:
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else None


def _shapes(calls: list[_Call]) -> set[torch.Size | None]:
    return {None if each is None else each.shape for call in calls for each in (call.input, call.output)}


def _same(one: Any, other: Any) -> bool:
    return torch.allclose(one.float(), other.float(), rtol=0, atol=0, equal_nan=True)
