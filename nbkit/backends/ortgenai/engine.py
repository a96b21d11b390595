"""An ONNX Runtime GenAI model under the decode loop. Each sequence is a generator that never samples."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as og

from nbkit.backends import weights
from nbkit.backends.settings import CPU_CHUNK, GPU_CHUNK, context_length
from nbkit.backends.sources import GENAI_CONFIG, Source
from nbkit.backends.tokenizer import TokenizerVocabulary, load_tokenizer
from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.core.identity import ModelInfo
from nbkit.decoding.arrays import Array, ArrayOps, NumpyOps
from nbkit.decoding.engine import Feed, Vocabulary
from nbkit.decoding.media import Senses

_PROVIDERS = {name.lower(): name for name in ("cuda", "dml", "webgpu", "QNN", "OpenVINO", "VitisAI", "NvTensorRtRtx")}


class OnnxEngine:
    def __init__(
        self, source: Source, folder: Path, precision: str | None, end_ids: frozenset[int], config: ModelConfig
    ) -> None:
        settings = weights.read_settings(folder / GENAI_CONFIG).get("model", {})
        self.ops: ArrayOps = NumpyOps()
        self.n_ctx = context_length(config, settings.get("context_length"))
        # A generator's batch is fixed when it is made, so requests could neither join nor leave one.
        self.n_sequences = config.n_seq_max or 1
        self.pool = self.n_ctx * self.n_sequences
        self.senses: Senses | None = None
        paths = [path for path in folder.iterdir() if ".onnx" in path.suffixes]
        for path in paths:
            weights.refuse_pointer(path)
        self.weight_bytes = sum(path.stat().st_size for path in paths)
        if config.check_memory and config.device in (None, "auto", "cpu"):
            decoder = settings.get("decoder", {})
            values = weights.cache_values_per_token({**decoder, "head_dim": decoder.get("head_size")})
            cache = 4 * values * self.n_ctx * self.n_sequences
            machine.require_memory(self.weight_bytes, cache, machine.available_memory(), "use quant int8 or int4")
        self._model = _load(folder, config)
        self._generators: dict[int, Any] = {}
        device = str(self._model.device_type).lower()
        npu_limit = _npu_prompt_limit(folder)
        self.max_prompt = npu_limit or self.n_ctx
        self.chunk = npu_limit or config.n_batch or (CPU_CHUNK if device == "cpu" else GPU_CHUNK)
        end_ids |= weights.declared_end_ids(settings.get("eos_token_id"))
        tokenizer = load_tokenizer(folder, config.trust_remote_code)
        self.vocabulary: Vocabulary = TokenizerVocabulary(tokenizer, settings["vocab_size"], end_ids)
        self.info = ModelInfo(
            source=source.name,
            backend="onnx",
            precision=precision,
            device=device,
            n_ctx=self.n_ctx,
            revision=source.revision,
        )

    def feed(self, feeds: Sequence[Feed]) -> list[Sequence[Array]]:
        return [self._rows(feed) for feed in feeds]

    def rewind(self, sequence: int, keep: int) -> int:
        if sequence in self._generators:
            try:
                self._generators[sequence].rewind_to(keep)
            except RuntimeError:  # a sliding window or recurrent state
                del self._generators[sequence]
            else:
                return keep
        params = og.GeneratorParams(self._model)
        params.set_search_options(max_length=self.n_ctx, batch_size=1)  # or it allocates the whole window
        self._generators[sequence] = og.Generator(self._model, params)
        return 0

    def copy(self, source: int, target: int) -> bool:
        return False

    def memory_bytes(self) -> int:
        return machine.resident_memory()

    def close(self) -> None:
        self._generators.clear()
        self._model = None

    def _rows(self, feed: Feed) -> Sequence[Array]:
        generator = self._generators[feed.sequence]
        generator.append_tokens(np.array(feed.tokens, dtype=np.int32))
        if feed.rows <= 1:
            return [generator.get_logits()[0, -1] for _ in range(feed.rows)]
        logits = generator.get_output("logits")[0]
        if len(logits) < len(feed.tokens):
            raise InputError("This ONNX model gives logits for its last token only, so it can neither score nor draft.")
        return list(logits[-feed.rows :].astype(np.float32, copy=False))


def _load(folder: Path, config: ModelConfig) -> Any:
    settings = og.Config(str(folder))
    threads = {"intra_op_num_threads": config.n_threads or machine.cpu_count()}
    settings.overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
    device, _, index = (config.device or "auto").partition(":")
    if device != "auto":  # otherwise, the provider that the model was built for
        if device != "cpu" and device not in _PROVIDERS:
            raise InputError(f"ONNX Runtime has no provider {device}. Choose from cpu, {', '.join(_PROVIDERS)}.")
        settings.clear_providers()
    if device in _PROVIDERS:
        settings.append_provider(_PROVIDERS[device])
        if index:
            settings.set_provider_option(_PROVIDERS[device], "device_id", index)
    try:
        return og.Model(settings)
    except RuntimeError as error:
        cure = (
            "Install the onnxruntime-genai package for that provider" if device in _PROVIDERS else "Download it again"
        )
        raise LoadError(f"ONNX Runtime cannot load {folder} ({str(error)[:300].strip()}). {cure}.") from None


def _npu_prompt_limit(folder: Path) -> int | None:
    """Models for AMD NPUs state one, perhaps for each release of the runtime."""
    limit = weights.read_settings(folder / "rai_config.json").get("max_prompt_length")
    return int(min(limit.values()) if isinstance(limit, dict) else limit) if limit else None
