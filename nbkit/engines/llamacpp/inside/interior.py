"""What the engine needs to look inside its model. Captures and edits run in the engine's own contexts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import lru_cache, partial
from typing import Any

from nbkit.decoding.arrays import Array
from nbkit.decoding.captures import Floats
from nbkit.decoding.context import Context, Scales, Steering, edits_in
from nbkit.decoding.edits import edits_of
from nbkit.decoding.engine import Feed
from nbkit.engines.llamacpp.inside.editing import watch_for
from nbkit.engines.llamacpp.inside.recording import Recorder
from nbkit.engines.llamacpp.inside.scratch import Loaded, Scratch
from nbkit.engines.llamacpp.inside.sites import find_sites
from nbkit.engines.llamacpp.inside.switch import Switch
from nbkit.engines.llamacpp.inside.unembedding import unembed


class Interior:
    def __init__(self, loaded: Loaded) -> None:
        self.loaded, self.sites = loaded, find_sites(loaded)
        self.recorder = Recorder(self.sites)
        self._edits = lru_cache(maxsize=8)(partial(edits_of, anatomy=self.sites.anatomy))
        self._switches: dict[int, Switch] = {}
        self._lent = ExitStack()
        self._unembedder: tuple[Scratch, int] | None = None  # and the rows that it takes

    def prepare(self, context: Context) -> None:
        watch_for(self._edits((context,)), self.sites)

    def applying(self, context: Any, feeds: Sequence[Feed]) -> AbstractContextManager[None]:
        """Around one call of llama.cpp on `context`."""
        hook, contexts, capture = self.loaded.hook, tuple(edits_in(feed.context) for feed in feeds), feeds[0].capture
        if context not in self._switches:
            if not (capture or any(contexts)):
                return nullcontext()
            self._switches[context] = Switch(context, hook, self.sites.anatomy)
        steering = all(isinstance(each, Steering) and each.layer in self.sites.controlled for each in contexts[0])
        alike = steering and not capture and len(set(contexts)) == 1
        if not self._switches[context].uses_callback(contexts[0] if alike else None):
            return nullcontext()
        watch = watch_for(self._edits(contexts), self.sites, len(feeds))
        if capture:
            self.recorder.add_to(watch, feeds[0], capture)
        return hook.watching(watch)

    def captured(self, feed: Feed) -> Iterator[Floats]:
        """What `unembed` needs is freed when this ends."""
        assert feed.capture
        self.free()
        with self._lent:
            yield from self.recorder.layers(feed.capture, feed.rows)

    def unembed(self, stream: Floats, scales: Scales) -> Sequence[Array]:
        if not self._unembedder or self._unembedder[1] < len(stream):
            self._lent.close()
            # With op_offload, a GPU would be sent the weights of skipped nodes, and of experts that nothing chose.
            self._unembedder = self._lent.enter_context(self.loaded.scratch(len(stream), op_offload=False)), len(stream)
            self._lent.callback(setattr, self, "_unembedder", None)
        self.loaded.adapters.apply(self._unembedder[0].context, scales)
        return unembed(self._unembedder[0], self.sites, stream)

    def free(self) -> None:
        """A reader of `captured` that ends late then frees nothing of a later one's."""
        self._lent.close()
        self._lent = ExitStack()
