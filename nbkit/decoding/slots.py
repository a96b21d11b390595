"""What each of an engine's numbered sequences holds, and how much of that a new request can use."""

from __future__ import annotations

from dataclasses import dataclass, field

from nbkit.decoding.prompts import shared_length
from nbkit.decoding.sequences import TokenSequence


@dataclass(eq=False)
class Slot:
    number: int
    tokens: list[int] = field(default_factory=list)
    stops: list[int] = field(default_factory=list)
    """Where its prefill calls ended, for as long as they were those of a cold run."""
    ahead: bool = False
    """The engine has started on one more token."""
    long: bool = False
    """Its tokens were read with LongRoPE's long factors."""
    first_chunk: int = 0

    def chunk_end(self, sequence: TokenSequence, start: int, chunk: int) -> int:
        return sequence.chunk_end(start, max(chunk, self.first_chunk - start))

    def shared(self, sequence: TokenSequence) -> int:
        """The tokens that it has in common with `sequence`, short of the first whose logits are wanted."""
        return min(shared_length(self.tokens, sequence.ids), sequence.first_row)

    def shared_exactly(self, sequence: TokenSequence, chunk: int) -> int:
        """As far as a cold run of `sequence` would make the very same calls."""
        shared, end = self.shared(sequence), 0
        for stop in self.stops:
            if stop > shared or stop != self.chunk_end(sequence, end, chunk):
                break
            end = stop
        return end

    def cut(self, length: int) -> None:
        del self.tokens[length:]
        self.stops, self.ahead = [stop for stop in self.stops if stop <= length], False

    def note_prefill(self, start: int) -> None:
        """A call has fed the tokens from `start` on."""
        if start == (self.stops[-1] if self.stops else 0):
            self.stops.append(len(self.tokens))
