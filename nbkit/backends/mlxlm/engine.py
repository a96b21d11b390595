"""An mlx-lm model under the decode loop. It starts on each token before the host has read that token."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_reduce
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache
from mlx_lm.utils import load_model

from nbkit.backends import weights
from nbkit.backends.settings import CPU_CHUNK, GPU_CHUNK, context_length
from nbkit.backends.mlxlm.ops import MlxOps
from nbkit.backends.sources import Source
from nbkit.backends.tokenizer import TokenizerVocabulary, load_tokenizer
from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.core.identity import ModelInfo
from nbkit.decoding.arrays import Array, ArrayOps
from nbkit.decoding.engine import Feed, Vocabulary


class MlxEngine:
    def __init__(self, source: Source, folder: Path, dtype: str | None, config: ModelConfig) -> None:
        self._on_gpu = _uses_gpu(config.device)
        settings = weights.read_settings(folder / "config.json")
        text = {**settings, **settings.get("text_config", {})}
        bits = settings.get("quantization", {}).get("bits")
        dtype = dtype or (None if self._on_gpu else "float32")
        self.ops: ArrayOps = MlxOps()
        self.n_ctx = self.max_prompt = context_length(config, text.get("max_position_embeddings") or text.get("n_ctx"))
        self.n_sequences = config.n_seq_max or 1
        self.chunk = config.n_batch or (GPU_CHUNK if self._on_gpu else CPU_CHUNK)
        if config.check_memory:
            width = 4 if dtype == "float32" else 2
            size = weights.weight_bytes(folder) if bits else weights.parameter_count(folder) * width
            cache = weights.cache_values_per_token(text) * self.n_ctx * self.n_sequences * width
            machine.require_memory(size, cache, machine.available_memory(), "use a quant such as 4bit")
        if "model_file" in settings and not config.trust_remote_code:
            raise weights.refuse_remote_code(source.name)

        self._resources = ExitStack()
        self._resources.enter_context(mx.stream(mx.new_stream(mx.Device(mx.gpu if self._on_gpu else mx.cpu))))
        self._model = _load(folder, dtype, config)
        self.weight_bytes = tree_reduce(lambda total, array: total + array.nbytes, self._model.parameters(), 0)
        self._caches: dict[int, list[Any]] = {}
        self._lengths: dict[int, int] = {}
        self._queued: dict[int, Array] = {}
        # Shapes are known without computing anything.
        logits = self._model(mx.array([[0]]), cache=make_prompt_cache(self._model))
        tokenizer = load_tokenizer(folder, config.trust_remote_code)
        self.vocabulary: Vocabulary = TokenizerVocabulary(tokenizer, logits.shape[-1], weights.folder_end_ids(folder))
        self.info = ModelInfo(
            source=source.name,
            backend="mlx",
            precision=f"{bits}bit" if bits else str(logits.dtype).rpartition(".")[2],
            device="gpu" if self._on_gpu else "cpu",
            n_ctx=self.n_ctx,
            revision=source.revision,
        )

    def feed(self, feeds: Sequence[Feed]) -> list[Sequence[Array]]:
        return [self._rows(feed) for feed in feeds]

    def queue(self, sequence: int, token: Array) -> None:
        self._queued[sequence] = self._forward(sequence, token.reshape(1))[-1].astype(mx.float32)
        mx.async_eval(self._queued[sequence])

    def rewind(self, sequence: int, keep: int) -> int:
        self._queued.pop(sequence, None)
        mx.clear_cache()
        if keep and can_trim_prompt_cache(self._caches[sequence]):
            trim_prompt_cache(self._caches[sequence], self._lengths[sequence] - keep)
        else:
            self._caches[sequence], keep = make_prompt_cache(self._model), 0
        self._lengths[sequence] = keep
        return keep

    def memory_bytes(self) -> int:
        return mx.get_active_memory() if self._on_gpu else machine.resident_memory()

    def close(self) -> None:
        mx.synchronize()
        self._model = None
        self._caches.clear()
        self._queued.clear()
        machine.release_memory()
        mx.clear_cache()
        self._resources.close()

    def _rows(self, feed: Feed) -> Sequence[Array]:
        if feed.sequence in self._queued:
            return [self._queued.pop(feed.sequence)]
        logits = self._forward(feed.sequence, mx.array(list(feed.tokens)))
        rows = logits[-feed.rows :].astype(mx.float32) if feed.rows else []
        # With no rows wanted, the output layer is never computed.
        mx.eval(rows, [cache.state for cache in self._caches[feed.sequence]])
        return [rows[index] for index in range(feed.rows)]

    def _forward(self, sequence: int, tokens: Array) -> Array:
        self._lengths[sequence] += len(tokens)
        return self._model(tokens[None], cache=self._caches[sequence])[0]


def _load(folder: Path, dtype: str | None, config: ModelConfig) -> Any:
    try:
        model, _ = load_model(folder, lazy=True, trust_remote_code=config.trust_remote_code)
    except (ValueError, FileNotFoundError) as error:
        reason = str(error).partition("\n")[0][:200].rstrip(".:")
        raise LoadError(f"mlx-lm cannot load this model ({reason}). Use the transformers backend.") from None
    if dtype:
        model.set_dtype(getattr(mx, dtype))
    mx.eval(model.parameters())
    return model


def _uses_gpu(device: str | None) -> bool:
    has_gpu = mx.is_available(mx.Device(mx.gpu))
    if device in (None, "auto", "cpu"):
        return has_gpu and device != "cpu"
    if not has_gpu or device not in ("gpu", "metal", "mps", "cuda"):
        raise InputError(f"MLX has no device {device} here. Use {'gpu or ' if has_gpu else ''}cpu.")
    return True
