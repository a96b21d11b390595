"""LoRA adapters, as hooks on the modules that they change. The model's own weights stay as they are."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear

from nbkit.decoding.arrays import Array
from nbkit.decoding.context import Adapter, Scales
from nbkit.engines.adapters import absent, both_replace, misfit, unreachable
from nbkit.engines.mlx.hooks import Hook, hooked
from nbkit.engines.mlx.models import TextModel
from nbkit.sources.adapters import TABLE, AdapterFiles
from nbkit.sources.lora import LowRank, read_lora
from nbkit.sources.tensors import Floats

_WRAPPERS = re.compile(r"^((model|transformer|language_model)\.)+")  # which MLX and transformers nest differently
_HEAD = "lm_head"
_LINEAR, _EMBEDDING = (Linear, QuantizedLinear), (Embedding, QuantizedEmbedding)


class _Part(NamedTuple):
    """An adapter's change to one call: `own` runs in its place, a low-rank term is added, and DoRA's `gain` follows."""

    own: Any = None
    down: Any = None
    up: Any = None
    bias: Any = None
    gain: Any = None
    kept_bias: Any = 0
    """The module's own, which `gain` leaves alone."""
    looks_up: bool = False

    @property
    def replaces(self) -> bool:
        return self.own is not None or self.gain is not None


class Adapters:
    def __init__(self, model: TextModel, name: str) -> None:
        self._model, self._name = model, name
        self._modules = {_WRAPPERS.sub("", name): module for name, module in model.named.items()}
        self._tied = None
        """The embedding, if its `as_linear` is the head."""
        if _HEAD not in self._modules:
            tables = (module for name, module in self._modules.items() if TABLE.search(f"{name}."))
            self._tied = next((module for module in tables if isinstance(module, _EMBEDDING)), None)
            self._modules |= {_HEAD: self._tied} if self._tied is not None else {}
        self._parts: dict[str, dict[str, _Part]] = {}

    def load(self, adapter: Adapter) -> None:
        if adapter.digest in self._parts:
            return
        files, parts = adapter.files, {}
        lora = read_lora(files, "mlx")
        for name in {**lora.pairs, **lora.replaced}:
            if (place := _WRAPPERS.sub("", name)) not in self._modules:
                raise absent(files.name, self._name, name, "mlx")
            if part := self._part(files, place, lora.pairs.get(name), lora.replaced.get(name, {})):
                parts[place] = part
                if files.format == "mlx" and self._modules[place] is self._tied:  # mlx-lm then adapts the head too
                    parts[_HEAD] = _Part(down=part.up.T, up=part.down.T)
        called: set[str] = set()

        def note(place: str, call: Hook, /, *args: Any, **kwargs: Any) -> Any:
            called.add(place)
            return call(*args, **kwargs)

        with ExitStack() as hooks:
            for place in parts:
                hooks.enter_context(self._hooked(place, partial(note, place)))
            self._model.logits(mx.array([[0, 0]]), self._model.new_cache())  # which is lazy
        if skipped := parts.keys() - called:
            raise unreachable(files.name, min(skipped), "mlx")
        mx.eval([each for part in parts.values() for each in part if isinstance(each, mx.array)])
        self._parts[adapter.digest] = parts

    def keep(self, digests: Collection[str]) -> None:
        self._parts = {digest: parts for digest, parts in self._parts.items() if digest in digests}
        mx.clear_cache()

    @contextmanager
    def applied(self, scales: Scales) -> Iterator[None]:
        parts = [(place, part, scale) for digest, scale in scales for place, part in self._parts[digest].items()]
        replaced: set[str] = set()
        with ExitStack() as hooks:
            for place, part, scale in sorted(parts, key=lambda each: not each[1].replaces):
                if part.replaces and place in replaced:
                    raise both_replace(place)
                replaced.add(place)
                hooks.enter_context(self._hooked(place, partial(_adapted, part, scale)))
            yield

    def _hooked(self, place: str, hook: Hook) -> Any:
        if place == _HEAD and self._tied is not None:
            return _hooked_head(self._tied, hook)
        return hooked(self._modules[place], hook)

    def _part(self, files: AdapterFiles, place: str, pair: LowRank | None, own: Mapping[str, Floats]) -> _Part | None:
        module = self._modules[place]
        looks_up = isinstance(module, _EMBEDDING) and place != _HEAD
        replacement = self._replacement(files, place, own, looks_up) if own else None
        if pair is None:
            return None if replacement is None else _Part(replacement)
        module = module if replacement is None else replacement
        experts = hasattr(module, "num_experts") and pair.down.ndim == 3
        if not (isinstance(module, _LINEAR + _EMBEDDING) or experts) or (looks_up and pair.magnitude is not None):
            raise unreachable(files.name, place, "mlx")
        weight = _dense(module).T if looks_up else _dense(module)
        if (shape := (*pair.up.shape[:-1], pair.down.shape[-1])) != weight.shape or pair.up.shape[
            -1
        ] != pair.down.shape[-2]:
            raise misfit(files.name, self._name, f"its {place} has the shape {shape}, and the model's {weight.shape}")
        down, up = mx.array(pair.down), mx.array(pair.up)
        bias = None if pair.bias is None else mx.array(pair.bias)
        if pair.magnitude is None:
            return _Part(replacement, down, up, bias, looks_up=looks_up)
        mx.eval(gain := mx.array(pair.magnitude) / mx.linalg.norm(weight + up @ down, axis=1))
        return _Part(replacement, down, up, bias, gain, module.get("bias", 0))

    def _replacement(self, files: AdapterFiles, place: str, own: Mapping[str, Floats], looks_up: bool) -> Any:
        """A module with these weights; `None` if they are the model's own. MLX may lay out others in its own way."""
        module, table = self._modules[place], bool(TABLE.search(f"{place}."))
        if not (table or "weight" not in own or own["weight"].ndim == 1):
            raise unreachable(files.name, place, "mlx")
        given = {}
        for name, values in own.items():
            if name not in module:
                raise absent(files.name, self._name, f"{place}.{name}", "mlx")
            usual = _dense(module) if name == "weight" else module[name]
            new = given[name] = mx.array(values).astype(usual.dtype)
            if new.shape[table:] != usual.shape[table:] or len(new) < len(usual):
                raise misfit(files.name, self._name, f"its {place} has the shape {new.shape}, not {usual.shape}")
            if not table and name == "weight" and abs((new - usual).mean().item()) > 0.5:  # a norm, stored plus 1
                raise unreachable(files.name, place, "mlx")
            if new.shape == usual.shape and mx.array_equal(new, usual):
                del given[name]
        if not given:
            return None
        if table and "weight" in given:
            replacement: Any = Embedding(1, 1) if looks_up else Linear(1, 1, bias=False)
            given = {name: module[name] for name in ("bias",) if name in module} | given
        else:
            replacement = dict.__new__(type(module))
            vars(replacement).update(vars(module))
            given = {**module, **given}
        dict.update(replacement, given)
        mx.eval(replacement.parameters())
        return replacement


def _adapted(part: _Part, scale: float, call: Hook, x: Array, /, *args: Any, **kwargs: Any) -> Array:
    output = (call if part.own is None else part.own)(x, *args, **kwargs)
    if part.down is None:
        return output
    if part.looks_up:
        change = part.down.T[x] @ part.up.T
    elif part.down.ndim == 3:
        chosen = {"rhs_indices": args[0], "sorted_indices": kwargs.get("sorted_indices", False)}
        change = mx.gather_mm(mx.gather_mm(x, part.down.swapaxes(1, 2), **chosen), part.up.swapaxes(1, 2), **chosen)
    else:
        change = (x @ part.down.T) @ part.up.T
    if part.bias is not None:
        change = change + part.bias
    changed = output + (change if scale == 1 else scale * change)
    if part.gain is not None:
        changed = (changed - part.kept_bias) * part.gain + part.kept_bias
    return changed.astype(output.dtype)


@contextmanager
def _hooked_head(embedding: Any, hook: Hook) -> Iterator[None]:
    attributes = vars(embedding)
    inner, attributes["as_linear"] = attributes.get("as_linear"), partial(hook, embedding.as_linear)
    try:
        yield
    finally:
        attributes.update(as_linear=inner) if inner else attributes.pop("as_linear")


def _dense(module: Any) -> Array:
    """Its weight. That is lazy, so a quantized one costs nothing until its numbers are used."""
    if "scales" not in module:
        return module.weight
    settings = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
    return mx.dequantize(module.weight, module.scales, module.get("biases"), **settings)
