"""LoRA adapters, through peft, on a model that stays as it is.

peft rewrites the model that it is given. So each adapter gets a twin, whose modules are copies that share the
model's tensors. For one forward pass, the twin's adapted modules then run in the place of the model's own.
"""

from __future__ import annotations

import copy
import re
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from nbkit.core import machine
from nbkit.core.errors import InputError, LoadError, detached
from nbkit.decoding.context import Adapter, Scales
from nbkit.engines.adapters import both_replace, misfit, unreachable
from nbkit.engines.transformers.half_weights import HalfWeight
from nbkit.engines.transformers.hooks import Hooks
from nbkit.engines.transformers.inside import is_compiled
from nbkit.sources.adapters import MERGE, AdapterFiles, short_name

_NAME = "default"
_OF_MEDIA_OR_EXPERTS = re.compile(r"vis(ion|ual)|audio|image|connector|projector|merger|expert")  # a text may skip
Forward = Callable[..., Any]


class _Part(NamedTuple):
    """The twin's module for one of the model's. Unless it `replaces` that one's weights, it adds to its output."""

    name: str
    module: Any
    replaces: bool
    scalings: list[tuple[Any, float]]
    pair: tuple[torch.Tensor, torch.Tensor] | None = None
    """A plain LoRA's two matrices, as they multiply from the right. peft's checks take longer than the products."""


class Adapters:
    def __init__(self, model: Any, name: str) -> None:
        self._model, self._name = getattr(model, "_orig_mod", model), name
        self._compiled = any(map(is_compiled, model.modules()))  # such code notices no change to a module
        self._parts: dict[str, dict[Any, _Part]] = {}
        self._plans: dict[Scales, list[tuple[Any, list[tuple[_Part, float]]]]] = {}

    def load(self, adapter: Adapter, try_out: Callable[[], object]) -> None:
        """`try_out` runs a few tokens through the model."""
        if adapter.digest in self._parts:
            return
        if getattr(self._model, "peft_config", None):
            raise InputError(f"{self._name} has peft's adapters in it already. Load it without them.")
        files, called = adapter.files, set[Any]()
        if (size := _widened_bytes(self._model, files)) and size > (free := machine.available_memory()):
            raise LoadError(
                f"{files.name} uses DoRA, which needs a float32 copy of the matrices that it changes. That takes "
                f"{machine.size_text(size)}, and {machine.size_text(free)} is free. Unload another model. Or: {MERGE}"
            )
        with Hooks() as hooks, self._uncompiled():
            for module in self._model.modules():
                hooks.before(module, partial(_note, called, module))
            try_out()  # before the twin is made, since some quantized layers set themselves up on their first call
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what matters of them is checked here
            parts = self._built(files)
        for module, part in parts.items():
            if module not in called and not _OF_MEDIA_OR_EXPERTS.search(part.name):
                raise unreachable(files.name, part.name, "transformers")
        self._parts[adapter.digest] = parts
        try:
            with self.applied(((adapter.digest, 1.0),)):
                try_out()
        except Exception as error:
            self.keep(self._parts.keys() - {adapter.digest})
            raise detached(error, LoadError, f"peft cannot run {files.name} on {self._name}", MERGE) from None

    def keep(self, digests: Collection[str]) -> None:
        self._parts = {digest: parts for digest, parts in self._parts.items() if digest in digests}
        self._plans.clear()

    @contextmanager
    def applied(self, scales: Scales) -> Iterator[None]:
        """Calls of the model from other threads pass the adapters by."""
        plan, thread = self._plan(scales), threading.get_ident()
        before = [(vars(module), vars(module).get("forward")) for module, _ in plan]
        try:
            for module, parts in plan:
                vars(module)["forward"] = partial(_in_thread, thread, parts, module.forward)
            with self._uncompiled():
                yield
        finally:
            for attributes, forward in before:
                attributes.update(forward=forward) if forward else attributes.pop("forward", None)

    def matrices(self, scales: Scales) -> list[torch.Tensor]:
        """Those of the plain LoRAs among these."""
        return [each for digest, _ in scales for part in self._parts[digest].values() for each in part.pair or ()]

    def _uncompiled(self) -> AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager") if self._compiled else nullcontext()

    def _plan(self, scales: Scales) -> list[tuple[Any, list[tuple[_Part, float]]]]:
        """For each module that changes, its parts from the innermost on."""
        if scales not in self._plans:
            stacks: dict[Any, list[tuple[_Part, float]]] = {}
            for digest, scale in scales:
                for module, part in self._parts[digest].items():
                    stack = stacks.setdefault(module, [])
                    if part.replaces and stack and stack[0][0].replaces:
                        raise both_replace(part.name)
                    stack.insert(0 if part.replaces else len(stack), (part, scale))
            self._plans[scales] = list(stacks.items())
        return self._plans[scales]

    def _built(self, files: AdapterFiles) -> dict[Any, _Part]:
        import peft

        twin = _twin(self._model, {})
        stored = files.tensors()
        tensors = {name: torch.from_numpy(stored.read(name)) for name in stored.shapes}
        try:
            if (rows := files.table_rows() or 0) > len(twin.get_input_embeddings().weight):
                copies: dict[int, Any] = {}
                for table in filter(None, (twin.get_input_embeddings(), twin.get_output_embeddings())):
                    if isinstance(table.weight, HalfWeight):  # which cannot be resized
                        table.weight = copy.deepcopy(table.weight, copies)
                twin.resize_token_embeddings(rows, mean_resizing=False)
            config = peft.PeftConfig.from_peft_type(**files.settings | {"init_lora_weights": True})
            config.inference_mode, config.base_model_name_or_path = True, None
            wrapped = peft.PeftModel(twin, config, _NAME)  # which keeps an adapter in float32
            before = dict(twin.named_parameters(remove_duplicate=False))
            fresh = [name for name in before if f".{_NAME}" in name]
            result: Any = peft.set_peft_model_state_dict(wrapped, tensors, _NAME, low_cpu_mem_usage=True)
        except (ValueError, RuntimeError, KeyError, TypeError, AttributeError, IndexError) as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
            reason = short_name(next((line for line in lines if "size mismatch" in line), lines[0]))
            raise misfit(files.name, self._name, f"peft says: {reason[:300].rstrip('.')}") from None
        # peft may save a tied head's trained tokens, which are the embedding's, and does not read them.
        if unexpected := [name for name in result.unexpected_keys if f"{short_name(name)}.{_NAME}" not in before]:
            raise misfit(files.name, self._name, f"the model has no place for {_plain(unexpected[0])}")
        missing = set(map(short_name, result.missing_keys))
        if lacking := [name for name in fresh if name in missing and "lora_" in name]:
            raise misfit(files.name, self._name, f"it has no weights for {_plain(lacking[0])}, which it targets")
        return dict(_changed(twin.eval(), self._model, ""))


def _widened_bytes(model: Any, files: AdapterFiles) -> int:
    """DoRA reads a matrix by itself, so its twin widens one that is in 16 bits. Names get converted, but not shapes."""
    halves = {each.numel() for each in model.parameters() if isinstance(each, HalfWeight)}
    parts = [(*name.rpartition(".lora_")[::2], shape[-1]) for name, shape in files.shapes.items() if shape]
    outputs = {module: width for module, part, width in parts if part.startswith("magnitude_vector")}
    sizes = [outputs.get(module, 0) * width for module, part, width in parts if part in ("A.weight", "embedding_A")]
    return 4 * sum(size for size in sizes if size in halves)


def _note(called: set[Any], module: Any, *_: object) -> None:
    called.add(module)


def _in_thread(thread: int, parts: list[tuple[_Part, float]], own: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return _run(parts if threading.get_ident() == thread else [], own, *args, **kwargs)


def _run(parts: list[tuple[_Part, float]], own: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """The outermost part, whose base layer runs the rest."""
    if not parts:
        return own(*args, **kwargs)
    part, scale = parts[-1]
    if part.pair and args:
        (down, up), output = part.pair, _run(parts[:-1], own, *args, **kwargs)
        return output.add(args[0].to(down) @ down @ up, alpha=part.scalings[0][1] * scale).to(output.dtype)
    for layer, scaling in part.scalings:
        layer.scaling[_NAME] = scaling * scale
    if not part.replaces:
        vars(part.module.base_layer)["forward"] = partial(_run, parts[:-1], own)
    return part.module.forward(*args, **kwargs)


def _twin(module: Any, seen: dict[int, Any]) -> Any:
    """Its parameters are other objects on the same memory, so that what peft sets on them stays with the twin."""
    if id(module) in seen:
        return seen[id(module)]
    twin = seen[id(module)] = object.__new__(type(module))
    own = {name: value for name, value in vars(module).items() if name not in ("forward", "_compiled_call_impl")}
    own |= {name: type(value)() for name, value in own.items() if "_hooks" in name and isinstance(value, dict)}
    if "config" in own:
        own["config"] = copy.deepcopy(own["config"], seen)
    own["_modules"] = {
        name: None if each is None else _twin(each, seen) for name, each in vars(module)["_modules"].items()
    }
    if "state" in own:  # bitsandbytes keeps a layer's scales there
        own["state"] = copy.copy(own["state"])
    if "quant_state" in own:  # peft's state_dict() would have bitsandbytes unpack the shared weight, which changes it
        own["_save_to_state_dict"] = partial(torch.nn.Module._save_to_state_dict, twin)  # noqa: SLF001
    own["_buffers"] = dict(own["_buffers"])
    own["_parameters"] = {name: seen.setdefault(id(each), _alias(each)) for name, each in own["_parameters"].items()}
    vars(twin).update(own)
    return twin


def _alias(weight: Any) -> Any:
    if isinstance(weight, HalfWeight):  # if peft widens it, the model's own stays in 16 bits
        return torch.nn.Parameter(HalfWeight(copy.copy(weight.matrix)), False)
    return torch.nn.Parameter(weight.data, False) if type(weight) is torch.nn.Parameter else weight


def _changed(twin: Any, module: Any, name: str) -> Iterator[tuple[Any, _Part]]:
    """The model's modules that the twin computes otherwise."""
    from peft.tuners.lora import Linear, LoraLayer, ParamWrapper

    if hasattr(twin, "base_layer") or hasattr(twin, "original_module"):  # one of peft's wrappers
        adds = isinstance(twin, LoraLayer) and not isinstance(twin, ParamWrapper) and not twin.lora_variant
        replaces = not (adds and _shares_weights(twin.base_layer, module))
        layers = [each for each in twin.modules() if isinstance(each, LoraLayer) and _NAME in each.scaling]
        plain = type(twin) is Linear and not replaces and twin.lora_B[_NAME].bias is None
        pair = (twin.lora_A[_NAME].weight.data.T, twin.lora_B[_NAME].weight.data.T) if plain else None
        yield module, _Part(name, twin, replaces, [(each, each.scaling[_NAME]) for each in layers], pair)
    elif not _shares_weights(twin, module):
        yield module, _Part(name, twin, True, [])
    else:
        for child, each in module.named_children():
            yield from _changed(getattr(twin, child), each, f"{name}.{child}".lstrip("."))


def _shares_weights(twin: Any, module: Any) -> bool:
    """A weight that was saved with the adapter, but equals the model's own, is given up for that."""
    shared = True
    for name, own in module.named_parameters(recurse=False):
        theirs, is_half = getattr(twin, name), isinstance(own, HalfWeight)
        if is_half:
            untouched = isinstance(theirs, HalfWeight) and theirs.matrix.wide is None
        else:
            untouched = theirs.data_ptr() == own.data_ptr()
        if untouched:
            continue
        if theirs.shape == own.shape and theirs.dtype == own.dtype and torch.equal(theirs, _alias(own)):
            setattr(twin, name, _alias(own))
        else:
            shared = False
    return shared


def _plain(name: str) -> str:
    return short_name(name).replace(f".{_NAME}", "")
