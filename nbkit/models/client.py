"""The edge of a language model: here a prompt and its options are checked, and become a running job."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Sequence
from typing import Any

from nbkit.core import checks, interrupts
from nbkit.core.config import PROMPT_OPTIONS, GenerationConfig, SamplerConfig, changed_options, with_temperature
from nbkit.core.errors import InputError
from nbkit.core.messages import Prompt, as_messages, is_continued
from nbkit.core.options import build, derive
from nbkit.core.tokens import StopReason
from nbkit.decoding.context import Context
from nbkit.decoding.jobs import GenerationJob, ScoringJob
from nbkit.engines.backend import Capabilities
from nbkit.engines.engine_runner import EngineRunner
from nbkit.engines.runner import Runner
from nbkit.media.parts import PartReader
from nbkit.media.prompts import checked_prompt
from nbkit.models.base import Client
from nbkit.models.schema_prompt import with_descriptions
from nbkit.models.stats import Stats, StatsRecorder
from nbkit.models.stream import wait_for
from nbkit.results.attribution import Attribution
from nbkit.results.generation import Generation, messages_of
from nbkit.results.samples import Samples

_THINKING_PROBE = "Is 391 a prime number?"


class LLMClient(Client[Runner]):
    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.context: Context = runner.context if isinstance(runner, EngineRunner) else ()
        self.last: GenerationJob | None = None
        self.last_map: Any = None
        self.last_samples: Samples | None = None
        self.last_attribution: Attribution | None = None
        self._capabilities = runner.capabilities
        self._recorder = StatsRecorder()

    @property
    def capabilities(self) -> Capabilities:
        return self._runner.capabilities if self._runner else self._capabilities

    def stats(self) -> Stats:
        return self._recorder.stats(*(self._runner.cache_use() if self._runner else (None, None)))

    def close(self) -> None:
        self._capabilities = self.capabilities
        super().close()

    def start_generating(
        self, prompt: object, options: dict[str, Any], base: SamplerConfig | None = None, *, images: Any = None
    ) -> GenerationJob:
        """Check a request and submit it."""
        config = self.check_options(options, base)
        return self.submit(self.check_prompt(prompt, images), config)

    def check_options(
        self, options: dict[str, Any], base: SamplerConfig | None = None, *, preferred: bool = False
    ) -> GenerationConfig:
        """If `base` is only `preferred`, what the model cannot honour of it is left out instead of refused."""
        config = build(GenerationConfig, base, options)
        asked = set(options) if preferred or base is None else set(options) | changed_options(base)
        return self.settle(config, asked)

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        """A checked config as this model will run it. Of what it cannot honour, the `asked` options are refused."""
        return self.runner().settle(with_temperature(config), asked)

    def check_prompt(self, prompt: object, images: Any = None) -> Prompt:
        """The prompt in its one form, with its media opened."""
        return checked_prompt(prompt, images, self.reader())

    def submit(self, prompt: Prompt, config: GenerationConfig) -> GenerationJob:
        """Start generating from the results of `check_prompt` and `check_options`. Nothing is checked again."""
        runner = self.runner()
        if config.seed is None and "seed" in runner.capabilities.options:
            config = derive(config, seed=secrets.randbelow(2**31))
        prompt = self._as_sent(prompt, config)
        return self._started(runner.start_generating(prompt, config), prompt)

    def submit_samples(self, prompt: Prompt, config: GenerationConfig, seeds: Sequence[int]) -> list[GenerationJob]:
        """Like `submit`, for each seed. An engine reads the prompt once for them all."""
        runner, prompt = self.runner(), self._as_sent(prompt, config)
        if isinstance(runner, EngineRunner):
            return [self._started(job, prompt) for job in runner.start_samples(prompt, config, seeds)]
        configs = [derive(config, seed=seed if "seed" in runner.capabilities.options else None) for seed in seeds]
        with interrupts.held():
            return [self._started(runner.start_generating(prompt, each), prompt) for each in configs]

    def _as_sent(self, prompt: Prompt, config: GenerationConfig) -> Prompt:
        encoder = self.runner().encoder
        if config.schema and not config.raw and (encoder is None or encoder.has_template):
            prompt = with_descriptions(prompt, config.schema)
        self.prepare_template(prompt, config)
        return prompt

    def _started(self, job: GenerationJob, prompt: Prompt) -> GenerationJob:
        job.messages = None if isinstance(prompt, tuple) else as_messages(prompt, None)
        self.last = self._recorder.watch(job)
        return job

    def prepare_template(self, prompt: Prompt, config: GenerationConfig) -> None:
        """Find out what rendering this prompt depends on."""
        if config.constraint or config.think is not None or is_continued(prompt):
            self._probe_thinking(prompt, config)

    def start_branch(self, gen: Generation, at: int, token: object, options: dict[str, Any]) -> GenerationJob:
        """With no `token`, the job only fetches the logits at that position."""
        if not isinstance(gen, Generation):
            checks.refuse("gen", "a Generation", gen)
        if fixed := options.keys() & {*PROMPT_OPTIONS, "images"}:
            raise InputError(f"A branch keeps its prompt, so it takes no {min(fixed)}. Generate anew instead.")
        default_temperature = not gen.config.choices and gen.config.temperature == SamplerConfig.temperature
        if default_temperature and any(options.get(name) is not None for name in ("choices", "beams")):
            options = {"temperature": 0.0, **options}
        at, config = checks.whole("at", at, 0, len(gen.tokens)), build(GenerationConfig, gen.config, options)
        if "max_tokens" in options and config.max_tokens <= at:
            raise InputError(f"max_tokens counts the {at} tokens that are kept. Raise it above that.")
        if token is None:
            return self.engine_runner().start_branch(gen, at, None, config)
        given = checks.text("token", token) if isinstance(token, str) else checks.whole("token", token, 0)
        job = self.engine_runner().start_branch(gen, at, given, config)
        job.messages = messages_of(gen)
        self.last = self._recorder.watch(job)
        return job

    def engine_runner(self) -> EngineRunner:
        if not isinstance(runner := self.runner(), EngineRunner):
            raise InputError(
                f"The {self.info.backend} backend cannot branch, map occlusion or give logits. Use an in-process one."
            )
        return runner

    def start_scoring(
        self, text: str, prompt: object, config: GenerationConfig, echo: bool, images: Any = None
    ) -> ScoringJob:
        if not checks.text("The text", text):
            raise InputError("The text is empty. Give the model something to score.")
        alone = prompt is None and (images is None or (isinstance(images, (list, tuple)) and not images))
        if prompt is None and not alone:
            config = derive(config, raw=True)  # no template, as for a text alone
        checked = None if alone else self.check_prompt(prompt, images)
        return self.submit_scoring(text, checked, config, checks.flag("echo", echo))

    def submit_scoring(self, text: str, prompt: Prompt | None, config: GenerationConfig, echo: bool) -> ScoringJob:
        """Start scoring a checked text after a checked prompt."""
        prompt = None if prompt is None else self.with_thought(text, prompt, config)
        return self._recorder.watch(self.runner().start_scoring(text, prompt, config, echo))

    def _probe_thinking(self, prompt: Prompt, config: GenerationConfig) -> None:
        """Find out, once, whether a model thinks if it has the tags for a thought but its template shows none."""
        root, own = self.root.runner(), self.runner()
        runner = root if own.encoder is root.encoder else own  # variants share it, but an adapter may have a template
        templated = not (config.raw or isinstance(prompt, tuple))
        if templated and (encoder := runner.encoder) and encoder.has_template and encoder.template.reasoning.possible:
            trial = runner.settle(GenerationConfig(temperature=0, max_tokens=6), ())
            wait_for(job := runner.start_generating(_THINKING_PROBE, trial))
            encoder.template.learn(job.result().text)

    def with_thought(self, text: str, prompt: Prompt, config: GenerationConfig) -> Prompt:
        """Under `think`, the prompt with the model's own greedy thought, after which `text` is its answer."""
        runner = self.runner()
        self._probe_thinking(prompt, config)
        end = runner.encoder and runner.encoder.thought_before(text, prompt, config)
        if isinstance(prompt, tuple) or not end:
            return prompt
        greedy = derive(config, temperature=0.0, top_logprobs=0, max_tokens=self.info.n_ctx or 1, stop=(end,))
        wait_for(job := self._recorder.watch(runner.start_generating(prompt, runner.settle(greedy, ()))))
        if not (reply := job.result()).answered and reply.stop_reason != StopReason.STOP_SEQUENCE:
            raise InputError(
                "The model's thought never came to an answer, so there is no place to score one. "
                "Leave out think, and the answer is scored with no thought before it."
            )
        thought = [{"role": "assistant", "content": "", "reasoning_content": reply.thinking}] if reply.thinking else []
        return [*as_messages(prompt, None), *thought]

    def reader(self) -> PartReader:
        return PartReader(self._require, self.max_pixels)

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
