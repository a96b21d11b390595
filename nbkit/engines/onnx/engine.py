"""An ONNX Runtime GenAI model under the decode loop. Each sequence is a generator that never samples."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as og

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.decoding.arrays import Array, ArrayOps, NumpyOps
from nbkit.decoding.engine import Feed, Vocabulary
from nbkit.decoding.multimodal import MediaProcessor
from nbkit.engines.onnx.external_data import with_external_data
from nbkit.engines.onnx.families import short_context
from nbkit.engines.settings import CPU_CHUNK, GPU_CHUNK, context_length
from nbkit.engines.transformers.tokenizer import TokenizerVocabulary, load_tokenizer
from nbkit.sources import weights
from nbkit.sources.private_copies import private_copy
from nbkit.sources.required_files import GENAI_CONFIG
from nbkit.sources.source import Source

_PROVIDERS = {name.lower(): name for name in ("cuda", "dml", "webgpu", "QNN", "OpenVINO", "VitisAI", "NvTensorRtRtx")}
_PLAIN_SEARCH = {
    "batch_size": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "do_sample": False,
    "min_length": 0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
}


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
        self.media_processor: MediaProcessor | None = None
        self.short_context = short_context(source.folder if precision else folder, settings)
        decoder = settings.get("decoder", {})
        paths = {path for path in folder.iterdir() if ".onnx" in path.suffixes}
        graphs = {*folder.glob("*.onnx"), folder / decoder.get("filename", "")}
        mapped = with_external_data(filter(Path.is_file, graphs))
        paths |= mapped
        for path in paths:
            weights.refuse_pointer(path)
        self.weight_bytes = sum(path.stat().st_size for path in paths)
        if config.check_memory and config.device in (None, "auto", "cpu"):
            values = weights.cache_values_per_token({**decoder, "head_dim": decoder.get("head_size")})
            cache = 4 * values * self.n_ctx * self.n_sequences
            machine.require_memory(self.weight_bytes, cache, machine.available_memory(), "use quant int8 or int4")
        self._model = _load(folder, mapped, config)
        self._generators: dict[int, Any] = {}
        self._tokens: dict[int, list[int]] = {}
        self._pad = settings.get("pad_token_id")
        # NPU models pad whatever is appended to whole windows.
        window = decoder.get("sliding_window")
        self._windowed = bool(window and window.get("slide_inputs", True))
        self._appends = not self._windowed
        """Whether a running sequence takes more tokens. Other providers say no when they are first asked."""
        device = str(self._model.device_type).lower()
        npu_limit = _npu_prompt_limit(folder)
        self.max_prompt = npu_limit or self.n_ctx
        self.chunk = npu_limit or config.n_batch or (CPU_CHUNK if device == "cpu" else GPU_CHUNK)
        if self._windowed:
            self.chunk = self.max_prompt
        end_ids |= weights.declared_end_ids(settings.get("eos_token_id"))
        tokenizer = load_tokenizer(folder, config.trust_remote_code)
        self.vocabulary: Vocabulary = TokenizerVocabulary(tokenizer, settings["vocab_size"], end_ids)
        self.info = source.info("onnx", precision, device, self.n_ctx)

    def feed(self, feeds: Sequence[Feed]) -> list[Sequence[Array]]:
        return [self._rows(feed) for feed in feeds]

    def rewind(self, sequence: int, keep: int) -> int:
        if sequence in self._generators and self._appends:
            with suppress(RuntimeError):  # a sliding window or recurrent state
                self._generators[sequence].rewind_to(keep)
                del self._tokens[sequence][keep:]
                return keep
        self._start(sequence)
        return 0

    def copy(self, source: int, target: int) -> bool:
        return False

    def rescale(self, sequence: int, long: bool) -> int:
        """The graph picks its factors by the length so far, so a long sequence must be long from its first call."""
        return self.short_context + 1 if long and self.short_context else 0

    def memory_bytes(self) -> int:
        return machine.resident_memory()

    def close(self) -> None:
        self._generators.clear()
        self._model = None

    def _start(self, sequence: int) -> None:
        self._generators.pop(sequence, None)
        params = og.GeneratorParams(self._model)
        params.set_search_options(max_length=self.n_ctx, **_PLAIN_SEARCH)  # or it allocates the whole window
        self._generators[sequence], self._tokens[sequence] = og.Generator(self._model, params), []

    def _rows(self, feed: Feed) -> Sequence[Array]:
        number, tokens, rows = feed.sequence, feed.tokens, feed.rows
        if self._windowed and rows > 1:  # its output holds one window, with the padding
            parts = [tokens[: 1 - rows], *([token] for token in tokens[1 - rows :])]
            return [self._rows(Feed(number, part, 1))[0].copy() for part in parts]
        read = self._extend(number, tokens)
        generator = self._generators[number]
        # get_logits passes over tokens at the end that have the id of padding, which may be that of the end of a turn.
        if rows == 0 or (rows == 1 and (read == 1 or tokens[-1] != self._pad or self._windowed)):
            return [generator.get_logits()[0, -1] for _ in range(rows)]
        logits = generator.get_output("logits")[0]
        if len(logits) < rows:
            raise InputError("This ONNX model gives logits for its last token only, so it can neither score nor draft.")
        return list(logits[-rows:].astype(np.float32, copy=False))

    def _extend(self, sequence: int, tokens: Sequence[int]) -> int:
        """Add the tokens, by reading the sequence afresh if there is no other way. Returns how many were read."""
        held = [*self._tokens[sequence], *tokens]
        if self._appends or len(held) == len(tokens):
            added = self._append(sequence, tokens)
        else:
            added = len(tokens) == 1 and self._force(sequence, tokens[0])
        if not added:
            self._start(sequence)
            self._generators[sequence].append_tokens(np.array(held, dtype=np.int32))
        self._tokens[sequence] = held
        return len(tokens if added else held)

    def _append(self, sequence: int, tokens: Sequence[int]) -> bool:
        try:
            self._generators[sequence].append_tokens(np.array(tokens, dtype=np.int32))
        except RuntimeError as error:
            if "Continuous decoding is not supported" not in str(error):  # as on DirectML and QNN
                raise
            self._appends, self.chunk = False, self.max_prompt
            return False
        return True

    def _force(self, sequence: int, token: int) -> bool:
        """Have the generator choose the token itself. It will not go on after an end token."""
        generator = self._generators[sequence]
        logits = np.zeros((1, 1, self.vocabulary.size), np.float32)
        logits[0, 0, token] = 1
        generator.set_logits(logits)
        generator.generate_next_token()
        if generator.is_done() or generator.get_next_tokens()[0] != token:  # Phi-3 reads afresh as its RoPE changes
            return False
        generator.get_logits()  # which runs the model
        return True


def _load(folder: Path, mapped: set[Path], config: ModelConfig) -> Any:
    with private_copy(folder, mapped) as copy:
        settings = _settings(copy, config)
        try:
            return og.Model(settings)
        except RuntimeError as error:
            reason = str(error).replace(str(copy), str(folder))[:300].strip()
    on_provider = (config.device or "").partition(":")[0] in _PROVIDERS
    cure = "Install the onnxruntime-genai package for that provider" if on_provider else "Download it again"
    raise LoadError(f"ONNX Runtime cannot load {folder} ({reason}). {cure}.")


def _settings(folder: Path, config: ModelConfig) -> Any:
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
    return settings


def _npu_prompt_limit(folder: Path) -> int | None:
    """Models for AMD NPUs state one, perhaps for each release of the runtime."""
    limit = weights.read_settings(folder / "rai_config.json").get("max_prompt_length")
    return int(min(limit.values()) if isinstance(limit, dict) else limit) if limit else None
