"""The runner of every in-process engine: the shared decode loop, on the engine's own thread."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from nbkit.backends.base import OPTIONS, Capabilities
from nbkit.backends.runner import Runner
from nbkit.backends.sources import Source
from nbkit.core import progress
from nbkit.core.chat_template import template_text
from nbkit.core.config import FLOAT_QUANTS, GenerationConfig, ModelConfig
from nbkit.core.errors import InputError
from nbkit.core.messages import Prompt
from nbkit.decoding.engine import Engine
from nbkit.decoding.jobs import GenerationJob, ScoringJob
from nbkit.decoding.prompts import PromptEncoder
from nbkit.decoding.sequences import Generating, Scoring, TokenSequence
from nbkit.decoding.worker import Worker

DEFAULT_N_CTX = 8192
CPU_CHUNK = 64
GPU_CHUNK = 512
IN_PROCESS = Capabilities(logprobs=True, entropy=True, token_ids=True, score=True, tokenize=True, options=OPTIONS)


def context_length(config: ModelConfig, trained: int | None) -> int:
    if config.n_ctx is None:
        return min(trained or DEFAULT_N_CTX, DEFAULT_N_CTX)
    if trained and config.n_ctx > trained:
        raise InputError(f"n_ctx is {config.n_ctx}, but this model's context ends at {trained}. Lower n_ctx.")
    return config.n_ctx


def dtype_for(config: ModelConfig) -> str | None:
    """The float type asked for, whether as `dtype` or as a `quant` such as f32."""
    implied = next((dtype for dtype, quant in FLOAT_QUANTS.items() if quant == config.quant), None)
    if config.quant and config.dtype and implied != config.dtype:
        raise InputError(f"quant is {config.quant} but dtype is {config.dtype}. Pass only one of them.")
    return config.dtype or implied


def with_variant(source: Source, config: ModelConfig) -> ModelConfig:
    """The config, with the quant that follows the colon in the source."""
    if not source.variant:
        return config
    named = replace(config, quant=source.variant)
    if config.quant not in (None, named.quant):
        raise InputError(f"{source.name} already names a quantization. Leave out quant.")
    return named


class EngineRunner(Runner):
    def __init__(self, open_engine: Callable[[], Engine], config: ModelConfig) -> None:
        template = template_text(config.chat_template) if config.chat_template else None
        progress.report(progress.Progress("Loading the model"))
        started = time.perf_counter()
        self._worker = Worker(open_engine)
        engine = self._worker.engine()
        self._load_time_s: float | None = time.perf_counter() - started
        self.info = engine.info
        self._ops, self._n_ctx, self._vocabulary = engine.ops, engine.n_ctx, engine.vocabulary
        self._max_prompt = engine.max_prompt
        self._encoder = PromptEncoder(engine.vocabulary, engine.n_ctx, template)

    @property
    def capabilities(self) -> Capabilities:
        return IN_PROCESS

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        return config if self._encoder.has_template or "system" in asked else replace(config, system=None)

    def start_generating(self, prompt: Prompt, config: GenerationConfig) -> GenerationJob:
        job = GenerationJob(self.info, config)
        self._encoder.check_ids(config.stop_ids)
        encoded = self._encoder.encode(prompt, config)
        job.prompt, job.prompt_ids = encoded.text, encoded.ids
        self._submit(Generating(job, encoded.ids, self._ops, self._vocabulary, self._n_ctx), encoded.note)
        return job

    def start_scoring(self, text: str, prompt: Prompt | None, config: GenerationConfig, echo: bool) -> ScoringJob:
        job = ScoringJob(self.info, config.top_logprobs)
        plan = self._encoder.plan_scoring(text, prompt, config, echo)
        job.prompt = plan.prompt
        self._submit(Scoring(job, plan, self._ops, self._vocabulary), plan.note)
        return job

    def tokenize(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._encoder.decode(ids)

    def close(self) -> None:
        self._worker.close()

    def _submit(self, sequence: TokenSequence, note: str | None) -> None:
        job = sequence.job
        if len(sequence.ids) > self._max_prompt:
            raise InputError(
                f"There are {len(sequence.ids)} tokens to read, and this model takes {self._max_prompt}. Use fewer."
            )
        job.prompt_tokens = len(sequence.ids)
        job.load_time_s, self._load_time_s = self._load_time_s, None
        job.notes += [note] if note else []
        self._worker.submit(sequence)
