"""Identifying a model in memory, for the keys of checkpoints: all that decides its answers. It imports no torch."""

from __future__ import annotations

import hashlib
import json
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from nbkit.core import progress
from nbkit.sources.source import Source

_ADAPTER = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_BOOKKEEPING = ("_name_or_path", "_from_model_config", "transformers_version", "architectures", "use_cache", "dtype")
# These record outputs and move tensors, and are added on first use; nbkit's own last for one forward pass.
_LIBRARY_HOOKS = ("transformers", "accelerate", "nbkit")
_MAX_VALUES = 10_000
_BLOCK = 1 << 22


class ModelInMemory:
    """It is read anew on each call, since training changes it in place. Once it is freed, both give `None`."""

    def __init__(self, source: Source) -> None:
        self._model = weakref.ref(source.model)
        self._tokenizer = weakref.ref(source.tokenizer) if hasattr(source.tokenizer, "get_vocab") else lambda: None
        own = getattr(source.model, "generation_config", None)
        self._generation_config = _settings(own.to_diff_dict()) if own else None

    def weights(self) -> str | None:
        if (model := self._model()) is None:
            return None
        digest = hashlib.sha256()
        tensors = [value for value in _state(model).values() if hasattr(value, "detach") and not value.is_meta]
        for done, tensor in enumerate(tensors):
            progress.report(progress.Progress("Identifying the model", done, len(tensors)))
            for block in tensor.detach().flatten().split(_BLOCK):
                digest.update(block.float().cpu().numpy().tobytes())
        return digest.hexdigest()

    def settings(self) -> dict[str, object] | None:
        if (model := self._model()) is None:
            return None
        modules = list(model.named_modules())
        tokenizer = self._tokenizer()
        hooks = [(name, _described(hook)) for name, module in modules for hook in _hooks(module)]
        return {
            "the hooks": [*hooks, *global_hooks()],
            "the adapters": [
                (name, [vars(module).get(each) for each in _ADAPTER])
                for name, module in modules
                if _ADAPTER[0] in vars(module)
            ],
            "the model's config": [_settings(model.config.to_dict()), [type(module).__name__ for _, module in modules]],
            "the tokenizer": tokenizer and _tokenizer_state(tokenizer),
            "the generation config": self._generation_config,
        }


def _state(model: Any) -> Any:
    """bitsandbytes packs 4-bit weights for some CPUs. Its `state_dict` unpacks them, and leaves them changed."""

    def as_it_is(layer: Any, state: dict[str, Any], prefix: str, _: bool) -> None:
        state.update(layer.named_parameters(prefix), **{f"{prefix}scales": layer.weight.quant_state.absmax})

    states = {layer: getattr(getattr(layer, "weight", None), "quant_state", None) for layer in model.modules()}
    packed = [layer for layer, state in states.items() if getattr(state, "packing_format_for_cpu", False)]
    try:
        for layer in packed:
            vars(layer)["_save_to_state_dict"] = partial(as_it_is, layer)
        return model.state_dict()
    finally:
        for layer in packed:
            vars(layer).pop("_save_to_state_dict", None)


def global_hooks() -> list[object]:
    return [_described(hook) for hook in _global_hooks()]


def has_global_hooks() -> bool:
    return bool(_global_hooks())


def _global_hooks() -> list[object]:
    """The hooks that torch runs for every module."""
    if (registry := sys.modules.get("torch.nn.modules.module")) is None:
        return []
    return [*registry._global_forward_pre_hooks.values(), *registry._global_forward_hooks.values()]  # noqa: SLF001


def _settings(values: Mapping[str, Any]) -> str:
    return json.dumps({name: values[name] for name in sorted(values) if name not in _BOOKKEEPING}, default=repr)


def _tokenizer_state(tokenizer: Any) -> object:
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        rules = sorted(tokenizer.get_vocab().items())
    else:  # each call sets these two anew
        rules = [each for each in json.loads(backend.to_str()).items() if each[0] not in ("truncation", "padding")]
    return [rules, tokenizer.special_tokens_map]


def _hooks(module: Any) -> Iterator[Any]:
    """The user's hooks on a module. A `forward` that was replaced counts as one."""
    replaced = [vars(module)["forward"]] if "forward" in vars(module) else []
    for hook in (*module._forward_pre_hooks.values(), *replaced, *module._forward_hooks.values()):  # noqa: SLF001
        if str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0] not in _LIBRARY_HOOKS:
            yield hook


def _described(hook: object) -> list[str]:
    """A hook's code and the values that it can reach, breadth first."""
    described: list[str] = []
    waiting, seen = deque([hook]), dict[int, object]()
    while waiting and len(described) < _MAX_VALUES:
        text, inner = _unpacked(value := waiting.popleft())
        described.append(text)
        if id(value) not in seen:
            seen[id(value)] = value
            waiting.extend(inner)
    return described


def _unpacked(value: Any) -> tuple[str, Iterable[object]]:
    """A description of the value itself, and the values that it contains."""
    kind = type(value).__qualname__
    if isinstance(value, (str, bytes, int, float, slice, range, Enum, type, np.generic, type(None))):
        return repr(value), ()
    if isinstance(value, ModuleType):
        return value.__name__, ()
    if hasattr(type(value), "detach") and not value.is_meta:
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}", ()
    if isinstance(value, (set, frozenset)):
        return kind, sorted(value, key=repr)
    if isinstance(value, (list, tuple, dict)):
        return f"{kind} {len(value)}", value.items() if isinstance(value, dict) else value
    if isinstance(value, CodeType):
        return value.co_code.hex(), [value.co_names, value.co_consts]
    if isinstance(value, FunctionType):
        named = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        closed = [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
        return kind, [value.__code__, value.__defaults__, value.__kwdefaults__, closed, named]
    if isinstance(value, MethodType):
        return kind, [value.__func__, value.__self__]
    if isinstance(value, partial):
        return kind, [value.func, value.args, value.keywords]
    if hasattr(value, "named_modules"):  # skip the model itself, and take only the weights of any other module
        return kind, () if hasattr(value, "config") else value.parameters()
    return kind, [type(value).__call__ if callable(value) else None, getattr(value, "__dict__", None)]
