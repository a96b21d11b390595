"""Changes to a torch model that last for one `with` block. Calls of the model from other threads pass them by."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeAlias

import torch

Change: TypeAlias = Callable[[torch.Tensor], "torch.Tensor | None"]
"""Returns the tensor to use in place of the one it is given; or `None`, if it only reads."""
PreHook: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def first_output(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) and output else output


class Hooks(ExitStack):
    """Those on one module run in the order in which they were added, after any of the user's."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def before(self, module: torch.nn.Module, hook: PreHook, *, first: bool = False) -> None:
        def guarded(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return hook(args, kwargs) if threading.get_ident() == self._thread else None

        self.enter_context(module.register_forward_pre_hook(guarded, prepend=first, with_kwargs=True))

    def after(self, module: torch.nn.Module, hook: Callable[[Any], Any]) -> None:
        def guarded(_: Any, __: Any, output: Any) -> Any:
            return hook(output) if threading.get_ident() == self._thread else None

        self.enter_context(module.register_forward_hook(guarded))

    def on_input(self, module: torch.nn.Module, change: Change) -> None:
        def hook(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if (changed := change(first_input(args, kwargs))) is None:
                return None
            return ((changed, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": changed})

        self.before(module, hook)

    def on_output(self, module: torch.nn.Module, change: Change) -> None:
        def hook(output: Any) -> Any:
            changed = change(first_output(output))
            return changed if changed is None or isinstance(output, torch.Tensor) else (changed, *output[1:])

        self.after(module, hook)

    def bypass(self, module: torch.nn.Module, extras: int | None) -> None:
        """Make it return its input: bare, or else in a tuple with `extras` times `None`."""
        replaced, forward = vars(module).get("forward"), module.forward

        def passing(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return forward(*args, **kwargs)
            stream = first_input(args, kwargs)
            return stream if extras is None else (stream, *[None] * extras)

        vars(module)["forward"] = passing
        self.callback(lambda: vars(module).update(forward=replaced) if replaced else vars(module).pop("forward"))

    def eager_attention(self, configs: Iterable[Any]) -> None:
        """The fused kernels never form the weights. In a dict, the key "" leaves a config's sub-configs alone."""
        for config in configs:
            self.callback(setattr, config, "_attn_implementation", {"": config._attn_implementation})  # noqa: SLF001
            config._attn_implementation = {"": "eager"}  # noqa: SLF001
