"""Short-lived contexts on a loaded model, each sized to one job."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import llama_cpp as lib

from nbkit.decoding.arrays import Array
from nbkit.engines.llamacpp import native
from nbkit.engines.llamacpp.adapters import Adapters
from nbkit.engines.llamacpp.inside.hook import Hook, Watch

_ABORTED = 2


class Cancelled(Exception):
    """A call was stopped part of the way."""


class Scratch:
    """A context that has the callback."""

    def __init__(self, context: Any, batch: Any, hook: Hook, vocabulary_size: int) -> None:
        self.context, self._batch, self._hook, self._vocabulary_size = context, batch, hook, vocabulary_size
        self.memory = lib.llama_get_memory(context)

    def decode(self, sequences: range, start: int, tokens: Sequence[int], rows: int, watch: Watch) -> list[Array]:
        """Feed the same tokens to each sequence. The logits after the last `rows` are valid until the next call."""
        self._batch.n_tokens = 0
        for sequence in sequences:
            native.add_to_batch(self._batch, sequence, start, tokens, rows)
        with self._hook.watching(watch):
            if (code := lib.llama_decode(self.context, self._batch)) == _ABORTED:
                raise Cancelled
            native.check(code)
        wanted = (at for at in range(self._batch.n_tokens) if self._batch.logits[at])
        return [native.logits(self.context, at, self._vocabulary_size) for at in wanted]


@dataclass(frozen=True)
class Loaded:
    """A model, and how its engine runs it."""

    model: Any
    params: Any
    hook: Hook
    adapters: Adapters
    vocabulary_size: int
    sequence_cells: int
    """The KV cells that a sequence of the engine may use, by which llama.cpp picks LongRoPE's factors."""
    short_context: int | None
    window: int | None
    """A sliding window that llama.cpp ignores."""
    require_cache: Callable[[int], None]
    """Raises if there is no memory for so many KV cells."""

    @contextmanager
    def scratch(
        self, tokens: int, *, cells: int = 0, cancelled: Callable[[], bool] | None = None, **settings: object
    ) -> Iterator[Scratch]:
        """A call of at most `tokens` is computed as one graph. Only a CPU stops within a call, once `cancelled`."""
        params = type(self.params).from_buffer_copy(self.params)
        params.n_ctx, params.n_batch, params.n_ubatch = native.padded(max(cells, tokens)), tokens, tokens
        params.n_seq_max, params.kv_unified, params.cb_eval = 1, True, self.hook.callback
        if cancelled:
            params.abort_callback = lib.ggml_abort_callback(lambda _: cancelled())
        for name, value in settings.items():
            setattr(params, name, value)
        self.require_cache(params.n_ctx)
        with ExitStack() as stack:
            context = native.new_context(stack, self.model, params)
            stack.callback(lib.llama_batch_free, batch := lib.llama_batch_init(tokens, 0, 1))
            yield Scratch(context, batch, self.hook, self.vocabulary_size)
