"""A loaded language model."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbkit.backends.base import Capabilities
from nbkit.backends.local import EngineRunner
from nbkit.backends.runner import Runner
from nbkit.core import checks, interrupts
from nbkit.core.config import (
    TEMPLATE_OPTIONS,
    GenerationConfig,
    SamplerConfig,
    build,
    changed_options,
    with_temperature,
)
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.messages import Prompt, PromptLike, as_messages, checked_prompt, is_continued, token_ids
from nbkit.core.parts import Opened, PartReader
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import GenerationJob, ScoringJob
from nbkit.models.base import Model
from nbkit.models.batches import run_all
from nbkit.models.describing import with_descriptions
from nbkit.models.mapping.method import map_frame
from nbkit.models.run import Run
from nbkit.models.signatures import takes_fields_of
from nbkit.models.stream import Stream, wait_for
from nbkit.models.traffic import Stats, Traffic
from nbkit.results.generation import Generation
from nbkit.results.scores import Scores

_SCORE_OPTIONS = (*TEMPLATE_OPTIONS, "raw", "images", "detail", "top_logprobs")
_WORTH_A_THOUGHT = "Is 391 a prime number?"


class LLM(Model[Runner]):
    """A language model, from `nbkit.load`. Any thread may call it."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._capabilities = runner.capabilities
        self.recommended: SamplerConfig | None = runner.recommended
        """The sampling that the model's makers recommend, if its files say. Pass it as `config` to use it."""
        self._last: GenerationJob | None = None
        self.last_map: Any = None
        """The latest frame from `map`. After an interrupt or an error, it holds the rows that were finished."""
        self._last_batch: list[GenerationJob] = []
        self._max_pixels: int | None = None
        self._traffic = Traffic()

    @property
    def capabilities(self) -> Capabilities:
        return self._runner.capabilities if self._runner else self._capabilities

    @property
    def last(self) -> Generation | None:
        """The latest answer, if it has ended. After an interrupt or an error, it holds the text so far."""
        return self._last.result() if self._last and self._last.done else None

    @property
    def last_batch(self) -> list[Generation]:
        """What the latest `generate_batch` had when it ended, even by an interrupt or an error."""
        return [job.result() for job in self._last_batch if job.done]

    @property
    def stats(self) -> Stats:
        """The requests that are running and waiting, the use of the cache, and the throughput."""
        return self._traffic.stats(*(self._runner.cache_use() if self._runner else (None, None)))

    @takes_fields_of(GenerationConfig)
    @interrupts.watched()
    def generate(
        self, prompt: PromptLike, *, images: Any = None, config: SamplerConfig | None = None, **options: Any
    ) -> Generation:
        """Answer a prompt: text, chat messages, token ids, or text and image parts. Keywords override `config`."""
        job = self._start_generating(prompt, options, config, images=images)
        wait_for(job)
        return job.result()

    @takes_fields_of(GenerationConfig)
    @interrupts.watched()
    def stream(
        self, prompt: PromptLike, *, images: Any = None, config: SamplerConfig | None = None, **options: Any
    ) -> Stream:
        """Like `generate`, but gives each token as it arrives. Leaving the loop cancels."""
        return Stream(self._start_generating(prompt, options, config, images=images), self)

    @takes_fields_of(GenerationConfig)
    @interrupts.watched()
    def submit(
        self, prompt: PromptLike, *, images: Any = None, config: SamplerConfig | None = None, **options: Any
    ) -> Run:
        """Like `generate`, but returns at once. Requests that overlap are run as a batch."""
        return Run(self._start_generating(prompt, options, config, images=images), self)

    @takes_fields_of(GenerationConfig)
    @interrupts.watched()
    def generate_batch(
        self, prompts: Iterable[PromptLike], *, images: Any = None, config: SamplerConfig | None = None, **options: Any
    ) -> list[Generation]:
        """Answer many prompts at once, in order. Every prompt gets the same `images` and options.

        An answer that fails has the stop reason `error`, and the cause in its notes.
        """
        if (
            isinstance(prompts, (str, bytes, Mapping))
            or hasattr(prompts, "columns")
            or not isinstance(prompts, Iterable)
        ):
            checks.refuse("prompts", "a list of prompts", prompts)
        settings, listed = build(GenerationConfig, config, options), list(prompts)
        pictures = [] if images is None else [Opened(part["image"]) for part in self._reader().images(images)]

        def start(prompt: object) -> GenerationJob:
            try:
                return self._start_generating(prompt, options, config, images=pictures)
            except NbkitError as error:
                (refused := GenerationJob(self.info, settings)).finish(StopReason.ERROR, error)
                return refused

        jobs: list[GenerationJob] = []
        self._last_batch = jobs
        run_all(listed, start, jobs)
        if jobs and jobs[0].error and all(job.error for job in jobs):
            raise jobs[0].error
        for job in jobs:
            job.notes += [str(job.error)] if job.error else []
        return [job.result() for job in jobs]

    @interrupts.watched()
    def score(
        self,
        text: str,
        *,
        prompt: PromptLike | None = None,
        raw: bool = False,
        system: str | None = None,
        think: bool | str | None = None,
        template_args: Mapping[str, Any] | None = None,
        images: Any = None,
        detail: str = "auto",
        echo: bool = False,
        top_logprobs: int = 5,
        **unknown: Any,
    ) -> Scores:
        """How likely each token of `text` is, alone or as the answer to `prompt`. `echo` scores that too."""
        if unknown:
            raise InputError(f"score has no option {min(unknown)}. It takes prompt, echo, {', '.join(_SCORE_OPTIONS)}.")
        config = GenerationConfig(
            raw=raw, system=system, think=think, template_args=template_args, top_logprobs=top_logprobs, detail=detail
        )
        job = self._start_scoring(text, prompt, config, echo, images)
        wait_for(job)
        return job.result()

    @interrupts.watched()
    def branch(self, gen: Generation, at: int, token: int | str, **options: Any) -> Generation:
        """Keep `gen.tokens[:at]`, force `token` (an id or text), and go on with gen's settings, or with `options`."""
        if token is None or token == "":
            checks.refuse("token", "a token id or some text", token)
        job = self._start_branch(gen, at, token, options)
        wait_for(job)
        return job.result()

    map = map_frame

    def tokenize(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        return self._open_runner().tokenize(checks.text("The text", text))

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._open_runner().detokenize(token_ids(ids))

    def server_stats(self) -> dict[str, float]:
        """The figures that a server keeps about all its requests, under its own names."""
        return self._open_runner().server_stats()

    def close(self) -> None:
        self._capabilities = self.capabilities
        super().close()

    def _start_generating(
        self,
        prompt: object,
        options: dict[str, Any],
        base: SamplerConfig | None = None,
        *,
        images: Any = None,
        preferred: bool = False,
    ) -> GenerationJob:
        """If `base` is only `preferred`, what the model cannot honour of it is left out instead of refused."""
        runner, config = self._open_runner(), build(GenerationConfig, base, options)
        asked = set(options) if preferred or base is None else set(options) | changed_options(base)
        config = runner.settle(with_temperature(config), asked)
        if config.seed is None and "seed" in runner.capabilities.options:
            config = replace(config, seed=secrets.randbelow(2**31))
        checked = checked_prompt(prompt, images, self._reader())
        if config.schema and not config.raw and (runner.encoder is None or runner.encoder.has_template):
            checked = with_descriptions(checked, config.schema)
        if config.constraint or config.think is not None or is_continued(checked):
            self._find_out_if_it_thinks(checked, config)
        self._last = job = runner.start_generating(checked, config)
        self._traffic.watch(job)
        return job

    def _start_branch(self, gen: Generation, at: int, token: object, options: dict[str, Any]) -> GenerationJob:
        if not isinstance(gen, Generation):
            checks.refuse("gen", "a Generation", gen)
        if fixed := options.keys() & {*TEMPLATE_OPTIONS, "raw", "detail", "images"}:
            raise InputError(f"A branch keeps its prompt, so it takes no {min(fixed)}. Generate anew instead.")
        at, config = checks.whole("at", at, 0, len(gen.tokens)), build(GenerationConfig, gen.config, options)
        drew_as_usual = not gen.config.choices and gen.config.temperature == SamplerConfig.temperature
        if config.choices and drew_as_usual and "temperature" not in options:
            config = replace(config, temperature=0)
        if "max_tokens" in options and config.max_tokens <= at:
            raise InputError(f"max_tokens counts the {at} tokens that are kept. Raise it above that.")
        if token is None:
            return self._engine_runner().start_branch(gen, at, None, config)
        given = checks.text("token", token) if isinstance(token, str) else checks.whole("token", token, 0)
        self._last = job = self._engine_runner().start_branch(gen, at, given, config)
        self._traffic.watch(job)
        return job

    def _engine_runner(self) -> EngineRunner:
        if not isinstance(runner := self._open_runner(), EngineRunner):
            raise InputError(
                f"The {self.info.backend} backend cannot branch, map occlusion or give logits. Use an in-process one."
            )
        return runner

    def _start_scoring(
        self, text: str, prompt: object, config: GenerationConfig, echo: bool, images: Any = None
    ) -> ScoringJob:
        if not checks.text("The text", text):
            raise InputError("The text is empty. Give the model something to score.")
        alone = prompt is None and (images is None or (isinstance(images, (list, tuple)) and not images))
        if prompt is None and not alone:
            config = replace(config, raw=True)  # no template, as for a text alone
        checked = None if alone else self._with_thought(text, checked_prompt(prompt, images, self._reader()), config)
        job = self._open_runner().start_scoring(text, checked, config, checks.flag("echo", echo))
        self._traffic.watch(job)
        return job

    def _find_out_if_it_thinks(self, prompt: Prompt, config: GenerationConfig) -> None:
        """Once, for a model that has the tags for a thought, though its template shows none."""
        runner = self._open_runner()
        templated = not (config.raw or isinstance(prompt, tuple))
        if templated and (encoder := runner.encoder) and encoder.has_template and encoder.template.reasoning.possible:
            trial = runner.settle(GenerationConfig(temperature=0, max_tokens=6), ())
            wait_for(job := runner.start_generating(_WORTH_A_THOUGHT, trial))
            encoder.template.learn(job.result().text)

    def _with_thought(self, text: str, prompt: Prompt, config: GenerationConfig) -> Prompt:
        """Under `think`, the prompt with the model's own greedy thought, after which `text` is its answer."""
        runner = self._open_runner()
        self._find_out_if_it_thinks(prompt, config)
        if isinstance(prompt, tuple) or not (
            end := runner.encoder and runner.encoder.thought_before(text, prompt, config)
        ):
            return prompt
        greedy = replace(config, temperature=0, top_logprobs=0, max_tokens=self.info.n_ctx or 1, stop=end)
        self._traffic.watch(job := runner.start_generating(prompt, runner.settle(greedy, ())))
        wait_for(job)
        if not (reply := job.result()).answered and reply.stop_reason != StopReason.STOP_SEQUENCE:
            raise InputError(
                "The model's thought never came to an answer, so there is no place to score one. "
                "Leave out think, and the answer is scored with no thought before it."
            )
        thought = [{"role": "assistant", "content": "", "reasoning_content": reply.thinking}] if reply.thinking else []
        return [*as_messages(prompt, None), *thought]

    def _reader(self) -> PartReader:
        return PartReader(self._require, self._max_pixels)

    def _require(self, kind: str) -> None:
        if kind == "image" and self.capabilities.images is False:
            raise InputError(
                f"{self.info.name} takes no images on {self.info.backend}. Load a vision-language model: "
                '%model HuggingFaceTB/SmolVLM-256M-Instruct, or nbkit.load(task="vlm").'
            )
        if kind == "audio" and self.capabilities.audio is False:
            raise InputError(
                f"{self.info.name} takes no audio on {self.info.backend}. Load a model that does, "
                'or turn the audio into text first, with nbkit.load(task="transcribe").'
            )
