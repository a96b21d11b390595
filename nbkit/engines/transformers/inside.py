"""Reading and changing a model's activations, by hooks that last for one forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from nbkit.core.errors import InputError
from nbkit.decoding.captures import EMBEDDING, Anatomy, Capture
from nbkit.decoding.context import Context
from nbkit.decoding.edits import Edit, edits_of
from nbkit.engines.transformers.blocks import UnreadableError, ask_for_weights, find_stack, weights_in
from nbkit.engines.transformers.hooks import Change, Hooks

_PROBE_TOKENS = 7


class Run(Protocol):
    def __call__(self, ids: list[list[int]], cache: Any = None, start: int = 0, long: bool = False) -> tuple[Any, Any]:
        """A forward pass after the `start` tokens in `cache`, and its logits at all positions, and the new cache."""


class TensorEdit(NamedTuple):
    """An `Edit` on the model's device."""

    site: str
    layer: int
    values: torch.Tensor
    where: torch.Tensor | None = None

    @classmethod
    def of(cls, edit: Edit, device: torch.device) -> TensorEdit:
        where = None if edit.where is None else torch.tensor(edit.where, device=device)
        return cls(edit.site, edit.layer, torch.tensor(edit.values, device=device), where)

    def apply(self, activations: torch.Tensor) -> torch.Tensor:
        values = self.values.to(activations.device)
        if self.where is None:
            return (activations + values).to(activations.dtype)
        return torch.where(self.where.to(activations.device), values.to(activations.dtype), activations)


class Inside:
    """A model whose blocks have been found. Its methods need inference mode."""

    def __init__(self, model: Any, run: Run, name: str, n_ctx: int) -> None:
        self.model, self.run, self.name = model, run, name
        modules = list(model.modules())
        self.configs = list({id(each.config): each.config for each in modules if _has_attention_config(each)}.values())
        self._compiled = any(map(is_compiled, modules))
        size = model.config.get_text_config().vocab_size
        self._probe = [(20 + step) % size for step in range(min(_PROBE_TOKENS, n_ctx))]
        self._edits: tuple[Sequence[Context], list[TensorEdit]] = ((), [])
        self._skips_blocks: bool | None = None

        def traced() -> Any:
            with Hooks() as hooks:
                hooks.eager_attention(self.configs)
                self._uncompile(hooks)
                self.sample_cache = run([self._probe])[1]
                return self.sample_cache

        try:
            self.stack = find_stack(model, traced, len(self._probe))
        except UnreadableError as error:
            raise InputError(f"nbkit cannot look inside {name}: {error}. Choose another model.") from None
        self.anatomy = Anatomy(self.stack.width, tuple(block.heads for block in self.stack.blocks))

    @contextmanager
    def hooked(self, contexts: Sequence[Context] = ()) -> Iterator[Taps]:
        """For one forward pass, whose sequences have these contexts."""
        if contexts and self._edits[0] != contexts:
            self._edits = contexts, [TensorEdit.of(e, self.model.device) for e in edits_of(contexts, self.anatomy)]
        with Hooks() as hooks:
            self._uncompile(hooks)
            taps = Taps(self, hooks)
            for edit in self._edits[1] if contexts else ():
                taps.at(edit.site, edit.layer, edit.apply)
            yield taps
        if taps.missed:
            raise InputError(f"The blocks of {self.name} have changed since nbkit found them. Load it again.")

    def unembed(self, stream: torch.Tensor) -> Any:
        """All that follows the last block is left to the model's own forward pass, with every block bypassed."""
        with self.hooked() as taps:
            taps.resume_after(self.anatomy.layers - 1, stream[None])
            return self.run([self._probe[:1] * len(stream)])[0][0]

    def skips_blocks(self, between_blocks: Callable[[], None]) -> bool:
        """Whether a block needs nothing from earlier ones but the stream. Gemma 4's share their keys, for one."""
        if self._skips_blocks is None:
            self._skips_blocks = self._try_skipping(between_blocks)
        return self._skips_blocks

    def _try_skipping(self, between_blocks: Callable[[], None]) -> bool:
        layers = range(self.anatomy.layers)

        def streams(skipped: Mapping[int, torch.Tensor]) -> list[torch.Tensor]:
            found: list[torch.Tensor] = []
            with self.hooked() as taps:
                taps.between_blocks(between_blocks)
                taps.last_logits_only()
                for layer in layers:
                    if layer in skipped:
                        taps.resume_after(layer, skipped[layer], first=layer)
                    taps.at("stream", layer, lambda stream: found.append(stream.clone()))
                self.run([self._probe])
            return found

        whole = streams({})
        # Of any two layers' numbers, some bit is 0 in the earlier and 1 in the later, so these runs try every pair.
        trials = ({at: whole[at] for at in layers if not at >> bit & 1} for bit in range(layers[-1].bit_length()))
        try:
            return all(all(map(torch.equal, streams(skipped), whole)) for skipped in trials)
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):  # it missed what a block leaves
            return False

    def attention(self, layer: int) -> torch.nn.Module:
        if (module := self.stack.blocks[layer].attention) is None:
            self._refuse(layer, "it does not give one set of attention weights")
        return module

    def projection(self, layer: int) -> Any:
        module = self.attention(layer)
        if (name := self.stack.blocks[layer].projection) is None:
            self._refuse(layer, "their outputs do not go side by side into one projection")
        return getattr(module, name)

    def _refuse(self, layer: int, reason: str) -> NoReturn:
        raise InputError(
            f"nbkit cannot reach the heads in layer {layer} of {self.name}: {reason}. Use lens, or patch by layer."
        )

    def _uncompile(self, hooks: Hooks) -> None:
        """Code from `torch.compile` does not notice new hooks."""
        if self._compiled:
            hooks.enter_context(torch.compiler.set_stance("force_eager"))


class Taps:
    """The hooks of one forward pass, by site and layer."""

    def __init__(self, inside: Inside, hooks: Hooks) -> None:
        self._inside, self._hooks, self._blocks = inside, hooks, inside.stack.blocks
        self.missed: set[tuple[str, int]] = set()
        """The places that the pass has not come by."""

    def at(self, site: str, layer: int, change: Change) -> None:
        """`change` gets the stream or the heads' outputs, with the axes of an `Edit`."""
        self.missed.add((site, layer))

        def noted(activations: torch.Tensor) -> torch.Tensor | None:
            self.missed.discard((site, layer))
            if site == "stream":
                return change(activations)
            changed = change(activations.unflatten(-1, (self._blocks[layer].heads, -1)))
            return None if changed is None else changed.flatten(-2)

        if site == "heads":
            self._hooks.on_input(self._inside.projection(layer), noted)
        elif layer == EMBEDDING:
            self._hooks.on_input(self._blocks[0].module, noted)
        else:
            self._hooks.on_output(self._blocks[layer].module, noted)

    def record(self, capture: Capture, rows: int, keep: Callable[[int, torch.Tensor], None]) -> None:
        """`keep` gets each layer and its last `rows` positions, in float32 on the CPU."""

        def read(layer: int, activations: torch.Tensor) -> None:
            keep(layer, activations[0, -rows:].to("cpu", copy=True).float())

        def read_weights(layer: int, output: Any) -> None:
            if (weights := weights_in(output)) is not None:
                self.missed.discard((capture.site, layer))
                keep(layer, weights[0, :, -rows:].to("cpu", copy=True).float())

        if capture.site == "attention":
            self._hooks.eager_attention(self._inside.configs)
        for layer in capture.layers:
            if capture.site == "attention":
                self.missed.add((capture.site, layer))
                self._hooks.before(module := self._inside.attention(layer), ask_for_weights)
                self._hooks.after(module, partial(read_weights, layer))
            else:
                self.at(capture.site, layer, partial(read, layer))

    def resume_after(self, layer: int, stream: torch.Tensor, first: int = 0) -> None:
        """Bypass the blocks from `first` to `layer`, and go on with this stream in every sequence."""

        def replace(passed: torch.Tensor) -> torch.Tensor:
            dtype = torch.float32 if self._inside.stack.widened else passed.dtype
            return stream.to(passed.device, dtype).repeat(len(passed), 1, 1)

        for at in range(first, layer + 1):
            self._hooks.bypass(self._blocks[at].module, self._blocks[at].extras)
            self.missed.discard(("heads", at))
        self.at("stream", layer, replace)

    def last_logits_only(self) -> None:
        """`logits_to_keep` would do, but with it Gemma 4 leaves the other positions out of its later blocks too."""
        if isinstance(head := self._inside.model.get_output_embeddings(), torch.nn.Module):
            self._hooks.on_input(head, lambda states: states[:, -1:] if states.ndim == 3 else None)

    def between_blocks(self, call: Callable[[], None]) -> None:
        for block in self._blocks:
            self._hooks.before(block.module, lambda *_: call())


def joined(parts: Iterable[torch.Tensor], site: str, length: int) -> torch.Tensor:
    """One layer's recordings from successive passes, the last of which made the sequence `length` tokens long."""
    if site != "attention":
        return torch.cat(list(parts))
    padded: list[torch.Tensor] = []
    end = length
    for part in reversed(list(parts)):  # a sliding window has dropped the earliest keys
        if part.shape[-1] > end:
            raise InputError("This model attends to more keys than the text has tokens. Use lens, or patch.")
        padded.insert(0, torch.nn.functional.pad(part, (end - part.shape[-1], length - end)))
        end -= part.shape[1]
    return torch.cat(padded, 1)


def _has_attention_config(module: torch.nn.Module) -> bool:
    return hasattr(vars(module).get("config"), "_attn_implementation")


def is_compiled(module: torch.nn.Module) -> bool:
    own = vars(module)
    return bool(own.get("_compiled_call_impl")) or hasattr(own.get("forward"), "_torchdynamo_orig_callable")
