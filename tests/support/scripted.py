"""An engine that gives chosen bytes or logits, for the edge cases that no real model produces on demand."""

import threading
import time
import zlib

import numpy as np

from nbkit import LLM, ModelConfig, ModelInfo
from nbkit.decoding.arrays import NumpyOps
from nbkit.decoding.captures import Anatomy
from nbkit.decoding.context import scales_of
from nbkit.engines.engine_runner import EngineRunner

END = 256
CHAT = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


class ByteVocabulary:
    """Ids 0 to 255 are single bytes, 256 ends the text, and `pieces` follow."""

    def __init__(self, pieces=(), chat_template=None):
        self.pieces = [bytes([byte]) for byte in range(256)] + [b"<end>", *pieces]
        self.size = len(self.pieces)
        self.end_ids = frozenset([END])
        self.chat_template = chat_template
        self.special_tokens = {}

    def encode(self, text, *, add_special=False):
        return list(text.encode())

    def special_ids(self):
        return self.end_ids

    def piece(self, token):
        return self.pieces[token]


class ScriptedEngine:
    """`logits(history, n_generated)` gives each row. `calls` records every batch of feeds."""

    def __init__(
        self, vocabulary, logits, *, n_ctx=100_000, n_sequences=1, chunk=64, delay=0, name="scripted", pool=None
    ):
        self.vocabulary, self.logits, self.delay = vocabulary, logits, delay
        self.n_ctx, self.n_sequences, self.chunk = n_ctx, n_sequences, chunk
        self.max_prompt, self.pool, self.media_processor = n_ctx, pool or n_ctx * n_sequences, None
        self.weight_bytes = 1
        self.ops = NumpyOps()
        self.info = ModelInfo(source=name, backend="scripted", n_ctx=n_ctx)
        self.histories, self.generated = {}, {}
        self.calls, self.threads = [], set()
        self.closed = False

    def feed(self, feeds):
        self.threads.add(threading.get_ident())
        self.calls.append(feeds)
        if self.delay:
            time.sleep(self.delay)
        return [self._rows(feed) for feed in feeds]

    def _rows(self, feed):
        history, rows = self.histories[feed.sequence], []
        for index, token in enumerate(feed.tokens):
            history.append(token)
            if index >= len(feed.tokens) - feed.rows:
                rows.append(np.asarray(self.logits(history, self.generated[feed.sequence]), dtype=np.float32))
                self.generated[feed.sequence] += 1
        return rows

    def rewind(self, sequence, keep):
        self.histories[sequence] = self.histories.get(sequence, [])[:keep]
        self.generated[sequence] = 0
        return keep

    def copy(self, source, target):
        self.histories[target] = list(self.histories[source])
        return True

    def memory_bytes(self):
        return 1

    def close(self):
        self.threads.add(threading.get_ident())
        self.closed = True

    def llm(self):
        return LLM(EngineRunner(lambda: self, ModelConfig()))


def saying(*pieces, chat_template=None, repeat=False, **options):
    """An engine that says these pieces and then ends. An exception among them is raised in its turn."""
    as_bytes = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
    vocabulary = ByteVocabulary([piece if isinstance(piece, bytes) else b"?" for piece in as_bytes], chat_template)

    def logits(_, count):
        count = count % len(pieces) if repeat else count
        if count < len(pieces) and isinstance(pieces[count], Exception):
            raise pieces[count]
        row = np.zeros(vocabulary.size)
        row[END + 1 + count if count < len(pieces) else END] = 30
        return row

    return ScriptedEngine(vocabulary, logits, **options)


def with_logits(row, size=257, **options):
    """An engine whose first ids always have these logits; the rest are impossible."""
    vocabulary = ByteVocabulary([b"?"] * (size - 257))
    full = np.full(vocabulary.size, -np.inf, dtype=np.float32)
    full[: len(row)] = row
    return ScriptedEngine(vocabulary, lambda *_: full, **options)


def hashing(**options):
    """An engine whose logits depend on the whole history, so any mistake in its cache changes the answer."""
    vocabulary = ByteVocabulary()

    def logits(history, _):
        row = np.full(vocabulary.size, -np.inf)
        row[97:123] = np.random.default_rng(np.array(history, np.uint32)).normal(size=26)
        return row

    return ScriptedEngine(vocabulary, logits, **options)


class LayeredEngine(ScriptedEngine):
    """Applies contexts, captures its stream, runs sweeps and runs ahead.

    As in a KV cache, each token is stored as the context of its feed left it. All numbers depend on all that is
    stored, so one token that was computed under another context changes them. Its logits come from its last layer.
    """

    LAYERS, WIDTH = 3, 4

    def __init__(self, *, mixes_contexts=False, letters=26, **options):
        def logits(history, _):
            return self.unembed([self.residual(history, self.LAYERS - 1)])[0]

        super().__init__(ByteVocabulary(), logits, **options)
        self._unembedding = np.random.default_rng(0).normal(size=(self.WIDTH, letters))
        self.mixes_contexts = mixes_contexts
        self.prepared, self.contexts, self.queued = [], {}, {}
        self.layers_given = self.open_sweeps = 0

    @staticmethod
    def stored(tokens, context):
        return [token + 257 * zlib.crc32(repr(context).encode()) for token in tokens]

    @classmethod
    def residual(cls, stored, layer):
        """After the last of the stored tokens."""
        return np.random.default_rng([layer, *stored]).normal(size=cls.WIDTH)

    def keep_adapters(self, digests):
        pass

    def prepare(self, context):
        self.threads.add(threading.get_ident())
        self.prepared.append(context)

    def feed(self, feeds):
        assert self.mixes_contexts or len({feed.context for feed in feeds}) == 1
        assert len({scales_of(feed.context) for feed in feeds}) == 1
        return super().feed(feeds)

    def _rows(self, feed):
        self.contexts[feed.sequence] = feed.context
        stored = self.queued.pop(feed.sequence, None) or self.stored(feed.tokens, feed.context)
        return super()._rows(feed._replace(tokens=stored))

    def queue(self, sequence, token):
        self.queued[sequence] = self.stored([int(token)], self.contexts[sequence])

    def rewind(self, sequence, keep):
        self.queued.pop(sequence, None)
        return super().rewind(sequence, keep)

    def unembed(self, stream):
        rows = np.full((len(stream), 257), -np.inf, np.float32)
        rows[:, 97 : 97 + self._unembedding.shape[1]] = stream @ self._unembedding
        return list(rows)

    def anatomy(self):
        return Anatomy(self.WIDTH, (2,) * self.LAYERS)

    def patched(self, sweep, cancelled):
        """A patch is a function that gives the ids of its batch's one run, from the sweep's."""
        self.open_sweeps += 1
        try:
            for patch in sweep.patches:
                self.threads.add(threading.get_ident())
                yield [self.logits(self.stored(patch(sweep.ids), sweep.context), 0)]
        finally:
            self.open_sweeps -= 1

    def captured(self, feed):
        history = self.histories[feed.sequence]
        for layer in feed.capture.layers:
            self.layers_given += 1
            ends = range(len(history) - feed.rows + 1, len(history) + 1)
            yield np.array([self.residual(history[:end], layer) for end in ends])


class PackedEngine(LayeredEngine):
    """As in llama.cpp, a token's numbers depend on what else is in the buffer. Captures have a buffer of their own."""

    def __init__(self, **options):
        super().__init__(**options)
        self._buffers = {}

    def buffer_of(self, context, capturing):
        return capturing

    def _rows(self, feed):
        self._buffers[feed.sequence] = own = feed.capture is not None
        others = (number for number, buffer in self._buffers.items() if number != feed.sequence and buffer == own)
        crowded = any(self.histories[number] for number in others)
        return super()._rows(feed._replace(context=(*feed.context, "crowded") if crowded else feed.context))


def gated(engine):
    """The engine's calls wait for the event, so that requests surely overlap."""
    gate, feed = threading.Event(), engine.feed
    engine.feed = lambda feeds: gate.wait(60) and feed(feeds)
    return gate
