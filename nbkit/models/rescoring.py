"""Scoring an answer again under changed prompts, which attribution and occlusion share."""

from __future__ import annotations

import codecs
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nbkit.core import checks, progress
from nbkit.core.config import SCORE_OPTIONS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.messages import Prompt
from nbkit.core.options import derive
from nbkit.core.tokens import StopReason, Token
from nbkit.decoding.control_tokens import as_reply
from nbkit.decoding.jobs import ScoringJob
from nbkit.decoding.prompts import EncodedPrompt, PromptEncoder
from nbkit.engines.engine_runner import EngineRunner
from nbkit.models.client import LLMClient
from nbkit.models.partial import Kept, keeping
from nbkit.models.stream import wait_for
from nbkit.models.window import require_completed
from nbkit.results.attribution import Attribution
from nbkit.results.display import draw
from nbkit.results.generation import Generation, reply_format
from nbkit.results.occlusion import Occlusion
from nbkit.results.profile import ProfilingData
from nbkit.views.live import LiveOutput

Result = TypeVar("Result", Attribution, Occlusion)


class Rescorer:
    """Gives the logprob of each token of one answer, after any prompt.

    Attributes:
        tokens: Their texts. They are the answer's own, unless it has no ids or the backend scores only text.
    """

    def __init__(self, client: LLMClient, gen: Generation) -> None:
        if not isinstance(gen, Generation):
            checks.refuse("gen", "a Generation", gen)
        if not gen.tokens:
            raise InputError("That generation has no answer. Generate one with at least a token.")
        require_scoring(client)
        self._client, self._gen, self._runner = client, gen, client.runner()
        self._offsets = [token.offset for token in gen.tokens]
        self.tokens = [token.text for token in gen.tokens]
        for kind, media in (("image", gen.images), ("audio", gen.audio)):
            if media:
                client.reader().require(kind)
        reads_ids = isinstance(self._runner, EngineRunner) or not (gen.images or gen.audio)
        self._encoder = self._runner.encoder if reads_ids else None
        self._ids = self._answer_ids(self._encoder) if self._encoder else []

    def after(self, prompt: Prompt, config: GenerationConfig, *, resumes: bool = False) -> NDArray[np.float64]:
        """If it `resumes`, whatever this prompt shares with the last one is not read again."""
        if (encoder := self._encoder) is None:
            options = GenerationConfig(**{name: getattr(config, name) for name in SCORE_OPTIONS})
            job = self._runner.start_scoring(self._gen.text, prompt, derive(options, top_logprobs=0), echo=False)
            return self._by_token(_scored(job))
        if prompt == "" and (config.raw or not encoder.has_template):
            return self.after_ids(_empty_text(encoder))
        return self.after_ids(self._encoded(encoder, prompt, config).ids, resumes=resumes)

    def rendered(self, prompt: Prompt, config: GenerationConfig) -> str | None:
        """The prompt in its chat template, or `None` if none is applied here. The template may refuse it."""
        if self._encoder is None or config.raw or not self._encoder.has_template:
            return None
        return self._encoded(self._encoder, prompt, config).text

    def after_ids(self, ids: list[int], *, resumes: bool = False) -> NDArray[np.float64]:
        job = self._runner.start_scoring_ids([*ids, *self._ids], len(ids), resumes=resumes)
        return np.array([_logprob(token) for token in _scored(job)])

    def _encoded(self, encoder: PromptEncoder, prompt: Prompt, config: GenerationConfig) -> EncodedPrompt:
        self._client.prepare_template(prompt, config)
        return encoder.encode(prompt, config)

    def _answer_ids(self, encoder: PromptEncoder) -> list[int]:
        gen, vocabulary = self._gen, encoder.vocabulary
        ids = [token.id for token in gen.tokens if token.id is not None]
        if len(ids) < len(gen.tokens):
            ids = encoder.continuation(as_reply(gen.text, reply_format(gen)))
            decode = codecs.getincrementaldecoder("utf-8")("replace").decode
            self.tokens = [decode(vocabulary.piece(token)) for token in ids]
            return ids
        encoder.require_own(ids, gen.text, gen.model.name)
        return ids

    def _by_token(self, scored: list[Token]) -> NDArray[np.float64]:
        """A backend that scores text may split it in its own way. Each of its tokens counts where it begins."""
        places = np.searchsorted(self._offsets, [token.offset for token in scored], side="right") - 1
        return np.bincount(places, [_logprob(token) for token in scored], len(self.tokens)).astype(np.float64)


def require_scoring(client: LLMClient) -> None:
    if not client.capabilities.score:
        raise InputError(
            f"The {client.info.backend} backend cannot score a text, which this needs. Load the same model on an "
            "in-process backend, vLLM or llama-server, and pass the answer to its attribute()."
        )


@contextmanager
def filling(result: Result, output: LiveOutput, store: Callable[[Result], object]) -> Iterator[Kept[Result]]:
    """For a block that fills in `result`'s arrays. However it ends, `store` gets them with a profile.

    `output` is finished only at an interrupt, with what there is.
    """
    started = time.perf_counter()

    def ended(reason: StopReason) -> Result:
        profile = ProfilingData(total_time_s=time.perf_counter() - started, generated_tokens=0, stop_reason=reason)
        return replace(result, profile=profile)

    def keep(ended: Result) -> None:
        store(ended)
        if ended.profile.stop_reason is StopReason.USER:
            output.finish(draw(ended))

    with keeping(ended, keep) as kept:
        output.update(draw(result))
        yield kept


def filled(label: str, *arrays: NDArray[Any]) -> progress.Progress:
    """How far `filling` is, by the numbers that are no longer NaN."""
    return progress.Progress(label, sum(int((~np.isnan(a)).sum()) for a in arrays), sum(a.size for a in arrays))


def _scored(job: ScoringJob) -> list[Token]:
    with progress.listening(lambda _: None):
        wait_for(job)
    require_completed(job)
    return list(job.tokens)


def _logprob(token: Token) -> float:
    return math.nan if token.logprob is None else token.logprob


def _empty_text(encoder: PromptEncoder) -> list[int]:
    """A first token has no logprob, so the answer follows the token that begins or ends a document."""
    special = encoder.vocabulary.special_tokens
    mark = special.get("bos_token") or special.get("eos_token") or "\n"
    return encoder.opening or encoder.continuation(mark)
