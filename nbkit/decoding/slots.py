"""What each of an engine's numbered KV caches holds, and how much of that a new request can use."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from nbkit.decoding.context import Context
from nbkit.decoding.multimodal import tile_at
from nbkit.decoding.scoring import shared_length
from nbkit.decoding.sequences import TokenSequence
from nbkit.decoding.shared_prompt import SharedPrompt


class Regime(NamedTuple):
    """All that decides what a KV cache holds, besides its tokens. A prefix is reused only under an equal regime."""

    context: Context = ()
    capturing: bool = False
    """To capture, an engine may use other kernels, or a cache of its own."""
    long: bool = False
    """With LongRoPE's long factors."""
    guessing: bool = False
    """As another model's draft."""

    @property
    def use(self) -> tuple[Context, bool, bool]:
        """What a cache is for. Each use keeps its own idle cache, so that uses can take turns."""
        return self.context, self.capturing, self.guessing

    @property
    def place(self) -> tuple[Context, bool]:
        """What decides where an engine keeps it."""
        return self.context, self.capturing


@dataclass(eq=False)
class Slot:
    number: int
    tokens: list[int] = field(default_factory=list)
    regime: Regime = field(default_factory=Regime)
    chunk_ends: list[int] = field(default_factory=list)
    """Where its prefill calls ended, for as long as they were those of a cold run."""
    ahead: bool = False
    """The engine has started on one more token."""
    first_chunk: int = 0
    """The fewest tokens that its first call may have."""
    prompt: SharedPrompt | None = None
    """Its tokens begin with this, as the first sample read it."""

    def chunk_end(self, sequence: TokenSequence, start: int, chunk: int) -> int:
        """Where the prefill call that begins at `start` ends: after a tile, before the next, or after a chunk."""
        if tile := tile_at(sequence.ids, start):
            return start + tile.length
        end = min(sequence.n_prefill, max(start + chunk, self.first_chunk))
        return next((index for index in range(start, end) if tile_at(sequence.ids, index)), end)

    def shared(self, sequence: TokenSequence) -> int:
        """The tokens that it has in common with `sequence`, short of the first whose logits or captures are wanted."""
        shared = min(shared_length(self.tokens, sequence.ids), sequence.first_row)
        while shared and (tile := tile_at(sequence.ids, shared)) and tile is tile_at(sequence.ids, shared - 1):
            shared -= 1  # a tile is fed whole
        return shared

    def shared_exactly(self, sequence: TokenSequence, chunk: int) -> int:
        """As far as a cold run of `sequence` would make the very same calls."""
        shared, start = self.shared(sequence), 0
        for end in self.chunk_ends:
            if end > shared or end != self.chunk_end(sequence, start, chunk):
                break
            start = end
        return start

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        self.chunk_ends, self.ahead = [end for end in self.chunk_ends if end <= length], False
        if self.prompt and length < self.prompt.length:
            self.prompt = None

    def note_prefill(self, start: int) -> None:
        """A call has fed the tokens from `start` on."""
        if start == (self.chunk_ends[-1] if self.chunk_ends else 0):
            self.chunk_ends.append(len(self.tokens))
