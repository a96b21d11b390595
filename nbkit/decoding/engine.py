"""What an in-process library offers the decode loop. This level is private."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from nbkit.core.filled import joined
from nbkit.core.identity import ModelInfo
from nbkit.decoding.arrays import Array, ArrayOps
from nbkit.decoding.captures import Anatomy, Capture, Floats
from nbkit.decoding.context import Context
from nbkit.decoding.edits import Sweep
from nbkit.decoding.multimodal import MediaProcessor


class Vocabulary(Protocol):
    """A model's tokenizer. Unlike its engine, it may be used from any thread."""

    size: int
    end_ids: frozenset[int]
    chat_template: str | None
    special_tokens: dict[str, str]
    """`bos_token` and the like, for the chat template."""

    def encode(self, text: str, *, add_special: bool = False) -> list[int]: ...

    def special_ids(self) -> frozenset[int]:
        """The tokens that are not text."""

    def piece(self, token: int) -> bytes:
        """The token's bytes in the middle of a text, so with its leading space."""


def special_around(plain: list[int], framed: list[int]) -> tuple[list[int], list[int]]:
    """What a tokenizer puts before and after a text, from one text's ids without and with its special tokens."""
    start = framed.index(plain[0]) if plain and plain[0] in framed else 0
    return framed[:start], framed[start + len(plain) :]


def encode_continuation(text: str, encode: Callable[[str], list[int]]) -> list[int]:
    """The ids of `text` as the middle of a longer one, for a tokenizer that puts a space before a text."""
    lead, ids = encode("\n"), encode(joined(["\n", text]))
    return ids[len(lead) :] if ids[: len(lead)] == lead else encode(text)


class Feed(NamedTuple):
    """Tokens to append to a numbered sequence. Logits are wanted after the last `rows` of them."""

    sequence: int
    tokens: Sequence[int]
    rows: int
    context: Context = ()
    """Empty, unless the engine `AppliesContexts`."""
    capture: Capture | None = None
    """Wanted at the last `rows` positions, if the engine `Inspects`. Then only the last row of logits is needed."""


class Engine(Protocol):
    """A loaded model. Only the thread that made it may call it."""

    info: ModelInfo
    vocabulary: Vocabulary
    ops: ArrayOps
    n_ctx: int
    max_prompt: int
    weight_bytes: int
    n_sequences: int
    pool: int
    """Tokens that the KV caches of all sequences together may hold; at least `n_ctx`."""
    media_processor: MediaProcessor | None
    chunk: int
    """Tokens in one prefill call."""

    def feed(self, feeds: Sequence[Feed]) -> list[Sequence[Array]]:
        """For each feed, its float32 logit rows. They are valid until the next call.

        A call has either one feed, which may be a whole tile, or one token for each of several sequences.
        """

    def copy(self, source: int, target: int) -> bool:
        """Make the empty `target` hold what `source` does, if this engine can."""

    def rewind(self, sequence: int, keep: int) -> int:
        """Forget all but the first `keep` tokens, and return how many were really kept. 0 is always legal."""

    def memory_bytes(self) -> int:
        """Memory in use now, on the device that holds the model."""

    def close(self) -> None: ...


@runtime_checkable
class RunsAhead(Protocol):
    """An engine with lazy arrays, which can start on a token before the host has read it."""

    def queue(self, sequence: int, token: Array) -> None:
        """The next feed to this sequence will be this one token, in the context of the last, or else a rewind."""


@runtime_checkable
class FeedsRuns(Protocol):
    """An engine on which a few tokens in one feed, each with its logits, cost less than they do one by one."""

    def can_rewind(self, sequence: int, length: int) -> bool:
        """Whether this sequence, once it has grown to `length` tokens, could forget the last of them."""


@runtime_checkable
class Forks(Protocol):
    """An engine with a quicker way than `rewind` and `copy` to make one beam's cache another's."""

    def fork(self, source: int, target: int, shared: int) -> bool:
        """Make `target` hold what `source` does, or do nothing. Their first `shared` tokens are the same already."""


@runtime_checkable
class AppliesContexts(Protocol):
    """An engine that honours `Feed.context`. A sequence changes its context only while it is empty."""

    mixes_contexts: bool
    """Whether the feeds of one call may have different contexts. They always have the same adapters."""

    def prepare(self, context: Context) -> None:
        """Load what the context needs. Raise an `InputError` if it does not fit this model."""

    def keep_adapters(self, digests: Collection[str]) -> None:
        """Free all other adapters. No request is under them any more."""


@runtime_checkable
class Inspects(Protocol):
    """An engine that honours `Feed.capture`, and can patch.

    Either all the feeds of a sequence have a capture, or none has. A tile's feed then has no rows. For what it
    cannot read or change in this model, any method may raise an `InputError`.
    """

    def anatomy(self) -> Anatomy:
        """Asked before any capture, edit or sweep, so a model that is never looked into pays nothing."""

    def captured(self, feed: Feed) -> Iterator[Floats]:
        """For the feed that has just run, each layer's array in turn. `unembed` may be called between two."""

    def unembed(self, stream: Floats) -> Sequence[Array]:
        """Rows of the stream, at most two chunks, through the model's own final norm, unembedding, and scale or cap.

        It runs under the last feed's adapters. Returns float32 logit rows, which are valid until the next call.
        """

    def patched(self, sweep: Sweep, cancelled: Callable[[], bool]) -> Generator[Sequence[Array], None, None]:
        """For each batch, its runs' float32 logits at the last position. Other requests are fed between two.

        It may end early, even within a batch, once `cancelled`. It is always closed before the engine is.
        """


@runtime_checkable
class PacksCaches(Protocol):
    """An engine with several sequences' KV caches in one buffer, where each changes how the others' sums round."""

    def buffer_of(self, context: Context, capturing: bool) -> object:
        """Equal for sequences that share a buffer. `None` if such a sequence has its own."""


@runtime_checkable
class Rescales(Protocol):
    """An engine that can run LongRoPE, where a sequence's length decides how all of its positions are rotated."""

    short_context: int | None
    """The longest sequence that has the short factors; `None` for a model without LongRoPE."""

    def rescale(self, sequence: int, long: bool) -> int:
        """Give this empty sequence the long factors, or the short. Return how many tokens its first feed needs."""
