"""The runner of every in-process engine: the shared decode loop, on the engine's own thread."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nbkit.backends.base import OPTIONS, Capabilities
from nbkit.backends.generation_config import recommended
from nbkit.backends.runner import Runner
from nbkit.core import progress
from nbkit.core.chat_template import template_text
from nbkit.core.config import GenerationConfig, ModelConfig
from nbkit.core.errors import InputError
from nbkit.core.messages import Prompt, media_in
from nbkit.core.tokens import StopReason
from nbkit.decoding.choosing import Choosing, are_continuations, encoded_choices
from nbkit.decoding.engine import Engine
from nbkit.decoding.jobs import GenerationJob, ScoringJob
from nbkit.decoding.media import Attachments, Layouts
from nbkit.decoding.prompts import PromptEncoder, ScoringPlan, require_room
from nbkit.decoding.rules import OpenThought, Rules, Suppression
from nbkit.decoding.sequences import Generating, Peeking, Reading, Scoring, TokenSequence
from nbkit.decoding.transcript import Step
from nbkit.decoding.worker import Worker
from nbkit.results.generation import Generation

if TYPE_CHECKING:
    from nbkit.decoding.grammars import Grammars

IN_PROCESS = Capabilities(
    logprobs=True,
    entropy=True,
    token_ids=True,
    score=True,
    tokenize=True,
    logits=True,
    images=None,
    audio=None,
    detail=True,
    options=OPTIONS,
)


class EngineRunner(Runner):
    def __init__(
        self,
        open_engine: Callable[[], Engine],
        config: ModelConfig,
        *,
        reuse: bool = True,
        declared: Mapping[str, Any] | None = None,
    ) -> None:
        """`declared` is the model's generation config. A vocabulary that is read from a GGUF file has its own."""
        template = template_text(config.chat_template) if config.chat_template else None
        progress.report(progress.Progress("Loading the model"))
        started = time.perf_counter()
        self._worker = Worker(open_engine, reuse=reuse, keeps=config.n_seq_max or 1)
        engine = self._worker.engine()
        self._load_time_s: float | None = time.perf_counter() - started
        self.info = engine.info
        self._ops, self._n_ctx, self._vocabulary = engine.ops, engine.n_ctx, engine.vocabulary
        self._reuse = reuse
        self.weight_bytes = engine.weight_bytes
        self._max_prompt = engine.max_prompt
        self._pool = engine.pool
        declared = {**getattr(engine.vocabulary, "declared", {}), **(declared or {})}
        self.recommended = recommended(declared)
        self._suppression = Suppression(declared, engine.vocabulary.size, engine.vocabulary.end_ids)
        self._layouts = Layouts(engine.senses, remember=reuse) if engine.senses else None
        self._encoder = PromptEncoder(engine.vocabulary, engine.n_ctx, template, self._layouts)
        kinds = engine.senses.kinds if engine.senses else frozenset()
        self._capabilities = replace(IN_PROCESS, images="image" in kinds, audio="audio" in kinds)

    @property
    def capabilities(self) -> Capabilities:
        return self._capabilities

    @property
    def encoder(self) -> PromptEncoder:
        return self._encoder

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        kept = config.system is None or "system" in asked or self._encoder.takes_system
        return config if kept else replace(config, system=None)

    def start_generating(self, prompt: Prompt, config: GenerationConfig) -> GenerationJob:
        job = GenerationJob(self.info, config := self._with_detail(prompt, config))
        self._encoder.check_ids(config.stop_ids)
        encoded = self._encoder.encode(prompt, config)
        job.prompt, job.prompt_ids = encoded.text, list(map(int, encoded.ids))
        job.images, job.audio = media_in(prompt, "image"), media_in(prompt, "audio")
        job.reply_format = encoded.format
        continuations = are_continuations(prompt, config, self._encoder, encoded.format)
        self._submit(self._generating(job, encoded.ids, continuations=continuations), encoded.note)
        return job

    def start_branch(
        self, parent: Generation, at: int, token: int | str | None, config: GenerationConfig
    ) -> GenerationJob:
        """With no `token`, the job only fetches the logits at that position, into its `rows`."""
        kept, forced = self._kept(parent, at), [] if token is None else self._forced_ids(token)
        job = GenerationJob(self.info, replace(config, max_tokens=max(config.max_tokens, at + len(forced))))
        job.prompt, job.prompt_ids, ids = parent.prompt, parent.prompt_ids, self.prompt_of(parent)
        job.images, job.audio = parent.images, parent.audio
        require_room(len(ids) + at + max(0, len(forced) - 1), self._n_ctx)
        kept_text = "".join(each.text for each in parent.tokens[:at])
        job.reply_format = known = parent._format.of(kept_text)
        if config.constraint:
            free = parent._format.begins == "thought" or not parent.config.constraint  # the thought was not held
            job.reply_format = replace(known, begins="thought" if free and known.split(kept_text).thought else "answer")
        unended = bool(parent.choice_probs) and parent.stop_reason == StopReason.EOS and parent.end_token is None
        continuations = unended or config.raw or not self._encoder.has_template
        sequence = self._generating(job, ids, kept, forced, peeking=token is None, continuations=continuations)
        sequence.resumes = self._reuse and not config.choices
        other = at and (parent.model.source, parent.model.engine) != (self.info.source, self.info.engine)
        self._submit(sequence, f"The numbers of the first {at} tokens are from {parent.model}." if other else None)
        return job

    def prompt_of(self, answer: Generation, images: Sequence[Any] | None = None) -> list[int]:
        """The ids of an answer's prompt, with its media, or with other images of the same sizes."""
        items = {kind: each for kind, each in (("image", images or answer.images), ("audio", answer.audio)) if each}
        if not items:
            return answer.prompt_ids or []
        takes = self._layouts is not None and items.keys() <= self._layouts.senses.kinds
        ids = self._encoder.with_media(answer.prompt, Attachments(items, answer.config.detail)) if takes else []
        if len(ids) != len(answer.prompt_ids or ()):
            raise InputError(f"That answer's media were read by {answer.model}. Use that model.")
        return ids

    def start_rescoring(self, answer: Generation, images: Sequence[Any]) -> ScoringJob:
        """Score an answer's own tokens, with these images in place of its own."""
        kept, prompt = self._kept(answer, len(answer.tokens)), self.prompt_of(answer, images)
        plan = ScoringPlan([*prompt, *(step.id or 0 for step in kept)], len(prompt), [step.piece for step in kept])
        require_room(len(plan.ids) - 1, self._n_ctx)
        job = ScoringJob(self.info, top_logprobs=0)
        self._submit(Scoring(job, plan, self._ops, self._vocabulary), None)
        return job

    def plan_scoring(self, text: str, prompt: Prompt | None, config: GenerationConfig) -> ScoringPlan:
        return self._encoder.plan_scoring(text, prompt, self._with_detail(prompt, config), echo=False)

    def start_reading(self, ids: list[int], first: int, *, resumes: bool) -> ScoringJob:
        """Score `ids[first:]`, keeping their whole rows. The tokens have numbers, but no text."""
        job = ScoringJob(self.info, top_logprobs=5)
        sequence = Reading(job, ScoringPlan(ids, first, [b""] * (len(ids) - first)), self._ops, self._vocabulary)
        sequence.resumes = resumes
        self._submit(sequence, None)
        return job

    def next_in_choices(self, choices: Sequence[str], start: Sequence[int | None]) -> list[int | None]:
        """For each choice, the token that follows `start` in it; `None` if it does not begin so."""
        whole = [[*self._encoder.data_ids(text), *sorted(self._vocabulary.end_ids)[:1]] for text in choices]
        return [ids[len(start)] if ids[: len(start)] == list(start) and ids[len(start) :] else None for ids in whole]

    def piece(self, token: int) -> bytes:
        return self._vocabulary.piece(token)

    def start_scoring(self, text: str, prompt: Prompt | None, config: GenerationConfig, echo: bool) -> ScoringJob:
        job = ScoringJob(self.info, config.top_logprobs)
        plan = self._encoder.plan_scoring(text, prompt, self._with_detail(prompt, config), echo)
        job.prompt = plan.prompt
        self._submit(Scoring(job, plan, self._ops, self._vocabulary), plan.note)
        return job

    def tokenize(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._encoder.decode(ids)

    def cache_use(self) -> tuple[int, int]:
        return self._worker.cached_tokens(), self._pool

    def close(self) -> None:
        if self._layouts:
            self._layouts.clear()
        self._worker.close()

    def _with_detail(self, prompt: Prompt | None, config: GenerationConfig) -> GenerationConfig:
        if config.detail != "auto" or not media_in(prompt, "image"):
            return config
        return replace(config, detail="low" if self.info.device == "cpu" else "high")

    def _generating(
        self,
        job: GenerationJob,
        ids: list[int],
        kept: Sequence[Step] = (),
        forced: Sequence[int] = (),
        *,
        continuations: bool,
        peeking: bool = False,
    ) -> Generating:
        config, choosing = job.config, bool(job.config.choices) and not peeking
        rules = Rules(
            self._encoder.answer_end_ids if config.constraint else self._vocabulary.end_ids,
            self._grammars.constraint(config) if config.constraint and not config.choices else None,
            self._open_thought(job),
            self._suppression,
        )
        shared = job, ids, self._ops, self._vocabulary, self._n_ctx, rules
        if not choosing:
            return (Peeking if peeking else Generating)(*shared, kept, forced)
        # A branch keeps what it has of the thought, and picks among the choices that begin as the rest does.
        given, thought, split = [*(step.id or 0 for step in kept), *forced], self._open_thought(job), 0
        while thought and not thought.over and split < len(given) and thought.take(self.piece(given[split])):
            split += 1
        choices = encoded_choices(config, self._encoder, len(ids), self._n_ctx)
        begun = b"".join(self.piece(token) for token in given[split:] if token not in rules.end_ids)
        whole = not rules.end_ids.isdisjoint(given[split:])
        allowed = [
            text.encode() == begun if whole else text.encode().startswith(begun) for text in config.choices or ()
        ]
        if not any(allowed):
            raise InputError(f"None of the choices begins with {begun.decode(errors='replace')!r}. Branch on another.")
        thinking = kept[:split], given[len(kept) : split]
        return Choosing(*shared, *thinking, choices=choices, allowed=allowed, continuations=continuations)

    def _open_thought(self, job: GenerationJob) -> OpenThought | None:
        waits = job.config.constraint and job.reply_format.begins == "thought"
        return OpenThought(job.reply_format, self._encoder.continuation) if waits else None

    @cached_property
    def _grammars(self) -> Grammars:
        from nbkit.decoding.grammars import Grammars

        return Grammars(self._vocabulary, self._encoder.data_ids, self._encoder.answer_end_ids)

    def _forced_ids(self, token: int | str) -> list[int]:
        ids = [token] if isinstance(token, int) else self._encoder.data_ids(token)
        self._encoder.check_ids(ids)
        if not ids:
            raise InputError(f"This tokenizer has no tokens for {token!r}. Use other text.")
        return ids

    def _kept(self, parent: Generation, at: int) -> list[Step]:
        ids = [token.id for token in parent.tokens]
        if not parent.prompt_ids or None in ids:
            raise InputError("That answer has no token ids to branch from. Generate it with an in-process backend.")
        known = [token for token in ids if token is not None]
        readable = max([*([] if parent.images else parent.prompt_ids), *known], default=0) < self._vocabulary.size
        if not (readable and b"".join(map(self.piece, known)).decode(errors="replace").startswith(parent.text)):
            raise InputError(f"That answer is in the tokens of {parent.model.name}. Branch it with that model.")
        return [Step.of(token, self.piece(i)) for i, token in zip(known, parent.tokens[:at], strict=False)]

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
