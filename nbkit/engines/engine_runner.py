"""The runner of every in-process engine: the shared decode loop, on the engine's own thread."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, cast

from nbkit.core import interrupts, machine, progress
from nbkit.core.config import GenerationConfig, ModelConfig
from nbkit.core.errors import InputError
from nbkit.core.messages import Prompt, media_in
from nbkit.core.options import derive
from nbkit.core.schemas.enums import has_enums
from nbkit.core.templates.chat_template import template_text
from nbkit.core.thinking import ReplyFormat, detect_format
from nbkit.core.tokens import StopReason
from nbkit.decoding.beam_job import BeamJob
from nbkit.decoding.beam_search import BeamSearch
from nbkit.decoding.beam_sequences import BeamSequence
from nbkit.decoding.captures import Anatomy, Capture, Reduce
from nbkit.decoding.choices import ChoiceSequence, are_continuations, encoded_choices, spaced
from nbkit.decoding.context import Context
from nbkit.decoding.detokenizer import Detokenizer, Step
from nbkit.decoding.edits import Sweep
from nbkit.decoding.engine import Engine, Feed, Inspects, Rescales, Vocabulary
from nbkit.decoding.fields import FieldSequence
from nbkit.decoding.guessing import DraftModel, ModelDrafter
from nbkit.decoding.jobs import GenerationJob, Job, ScoringJob
from nbkit.decoding.likelihoods import Continuation, LikelihoodJob, LikelihoodSequence, by_length
from nbkit.decoding.multimodal import Attachments, MediaCache, MediaProcessor, tile_at
from nbkit.decoding.packing import ReadsTrees, read_packed
from nbkit.decoding.prompts import EncodedPrompt, PromptEncoder, require_room
from nbkit.decoding.rules import Rules, Suppression
from nbkit.decoding.scheduler import Scheduler
from nbkit.decoding.scoring import ScoringPlan, plan_ids
from nbkit.decoding.sequences import (
    CaptureSequence,
    GenerationSequence,
    ModelFacts,
    NextLogitsSequence,
    ScoringSequence,
    TokenSequence,
)
from nbkit.decoding.thoughts import OpenThought
from nbkit.engines import branches
from nbkit.engines.backend import OPTIONS, Capabilities
from nbkit.engines.runner import Runner
from nbkit.processes.owner import Owner
from nbkit.results.generation import Generation, fields_of, reply_format
from nbkit.sources.generation_config import recommended

if TYPE_CHECKING:
    from nbkit.decoding.grammars import Grammars

IN_PROCESS = Capabilities(
    logprobs=True,
    entropy=True,
    token_ids=True,
    score=True,
    tokenize=True,
    logits=True,
    inside=True,
    images=None,
    audio=None,
    detail=True,
    options=OPTIONS,
)


class EngineRunner(Runner):
    encoder: PromptEncoder
    context: Context = ()
    draft: DraftModel | None = None
    vocabularies: Mapping[str, Vocabulary] = MappingProxyType({})
    """By digest, those of its adapters that read text otherwise than the base does."""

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
        keeps = config.n_seq_max or 1
        self._owner = Owner(lambda: Scheduler(open_engine(), reuse=reuse, keeps=keeps), Scheduler.step)
        self._load_time_s: float | None = time.perf_counter() - started
        self._reuse, self._checks_memory = reuse, config.check_memory
        self._adapted: dict[object, set[str]] = {}  # for each open variant, its adapters' digests
        try:
            self._describe(self._owner.call(lambda scheduler: scheduler.engine), template, declared or {})
        except BaseException:
            self._owner.close(wait=False)
            raise

    def _describe(self, engine: Engine, template: str | None, declared: Mapping[str, Any]) -> None:
        self.info, self.weight_bytes = engine.info, engine.weight_bytes
        self._n_ctx, self._max_prompt, self._pool = engine.n_ctx, engine.max_prompt, engine.pool
        self.chunk, self._n_sequences = engine.chunk, engine.n_sequences
        self.growth_bytes: int = getattr(engine, "growth_bytes", 0)
        """A full context's KV cache, if that is allocated only as it fills."""
        self._template, self._declared = template, {**getattr(engine.vocabulary, "declared", {}), **declared}
        self.recommended = recommended(self._declared)
        self.base_vocabulary = engine.vocabulary
        self._read_with(ModelFacts(engine.ops, engine.vocabulary, engine.n_ctx), engine.media_processor)
        kinds = engine.media_processor.kinds if engine.media_processor else frozenset()
        self._capabilities = replace(
            IN_PROCESS, inside=isinstance(engine, Inspects), images="image" in kinds, audio="audio" in kinds
        )

    def _read_with(self, model: ModelFacts, media: MediaProcessor | None) -> None:
        self.model, self._vocabulary = model, model.vocabulary
        self._suppression = Suppression(self._declared, model.vocabulary.size, model.vocabulary.end_ids)
        self.suppresses_tokens = self._suppression.active
        self._media = MediaCache(media, remember=self._reuse) if media else None
        self.encoder = PromptEncoder(model.vocabulary, self._n_ctx, self._template, self._media)
        self._grammars = cache(partial(_grammars, self.encoder))

    @property
    def capabilities(self) -> Capabilities:
        return self._capabilities

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        encoder = self.encoder
        kept = config.system is None or "system" in asked or (encoder.has_template and encoder.template.has_system_role)
        return config if kept else derive(config, system=None)

    def check(self, config: GenerationConfig) -> None:
        self.encoder.check_ids(config.stop_ids)
        self.encoder.check_template_options(config)
        if config.choices:
            encoded_choices(config, self.encoder, 0, self._n_ctx)
        elif config.constraint:
            self._grammars().constraint(config)

    def start_generating(self, prompt: Prompt, config: GenerationConfig) -> GenerationJob:
        encoded = self._encoded(prompt, config := self._with_detail(prompt, config))
        sequence = self._generating(prompt, encoded, config)
        sequence.given = None if config.beams else prompt  # a tree would let others in before the beams have slots
        self._submit(sequence, encoded.note)
        return cast(GenerationJob, sequence.job)

    def start_samples(self, prompt: Prompt, config: GenerationConfig, seeds: Sequence[int]) -> list[GenerationJob]:
        """A job for each seed. The prompt is encoded and read once."""
        encoded = self._encoded(prompt, config := self._with_detail(prompt, config))
        sequences = [self._generating(prompt, encoded, derive(config, seed=seed)) for seed in seeds]
        with interrupts.held():
            for sequence in sequences:
                self._prepare(sequence, encoded.note)
            for sequence in sequences[:-1]:
                self._start(sequence.job, lambda _: None)
            self._start(sequences[-1].job, lambda scheduler: scheduler.add_samples(sequences))
        return [cast(GenerationJob, sequence.job) for sequence in sequences]

    def _encoded(self, prompt: Prompt, config: GenerationConfig) -> EncodedPrompt:
        self.encoder.check_ids(config.stop_ids)
        return self.encoder.encode(prompt, config)

    def _generating(self, prompt: Prompt, encoded: EncodedPrompt, config: GenerationConfig) -> TokenSequence:
        job = (BeamJob if config.beams else GenerationJob)(self.info, config)
        job.prompt, job.prompt_ids = encoded.text, list(map(int, encoded.ids))
        job.images, job.audio = media_in(prompt, "image"), media_in(prompt, "audio")
        job.reply_format = encoded.format
        job.space = self._space(prompt, config, encoded.format)
        continuations = are_continuations(prompt, config, self.encoder, encoded.format)
        return self._sequence(job, encoded.ids, [], [], continuations=continuations)

    def start_branch(
        self, parent: Generation, at: int, token: int | str | None, config: GenerationConfig
    ) -> GenerationJob:
        """With no `token`, the job only fetches the logits at that position, into its `rows`."""
        kept = branches.kept_steps(self.encoder, parent, at)
        kept_text = "".join(each.text for each in parent.tokens[:at])
        known = detect_format(replace(reply_format(parent), calls=self.encoder.call_format(config)), kept_text)
        if config.constraint:
            free = reply_format(parent).begins == "thought" or not parent.config.constraint  # of the constraint
            known = replace(known, begins="thought" if free and known.split(kept_text).thought else "answer")
        space = branches.first_space(self.encoder, parent) and self._space("", config, known)
        if isinstance(token, str) and token and not (at or token[:1].isspace()):
            token = (space or branches.hidden_space(self.encoder, parent)) + token
        forced = [] if token is None else branches.forced_ids(self.encoder, token)
        kind = BeamJob if config.beams and forced else GenerationJob
        job = kind(self.info, derive(config, max_tokens=max(config.max_tokens, at + len(forced))))
        job.prompt, job.prompt_ids, ids = parent.prompt, parent.prompt_ids, self.prompt_of(parent)
        job.images, job.audio = parent.images, parent.audio
        require_room(len(ids) + at + max(0, len(forced) - 1), self._n_ctx)
        job.reply_format, job.space = known, space
        if config.schema != parent.config.schema:  # other tokens were allowed
            kept = [replace(step, constrained_logprob=None) for step in kept]
        elif fields := fields_of(parent):
            job.option_shares = fields.shares_within(at)
        unended = bool(parent.choice_probs) and parent.stop_reason == StopReason.EOS and parent.end_token is None
        continuations = unended or config.raw or not self.encoder.has_template
        sequence = self._sequence(job, ids, kept, forced or None, continuations=continuations)
        sequence.resumes = self._reuse and not config.choices
        job.notes += branches.notes_on_kept(parent, at, self.info)
        self._submit(sequence)
        return job

    def prompt_of(self, answer: Generation, images: Sequence[Any] | None = None) -> list[int]:
        """The ids of an answer's prompt, with its media, or with other images of the same sizes."""
        items = {kind: each for kind, each in (("image", images or answer.images), ("audio", answer.audio)) if each}
        if not items:
            return answer.prompt_ids or []
        takes = self._media is not None and items.keys() <= self._media.processor.kinds
        ids = self.encoder.with_media(answer.prompt, Attachments(items, answer.config.detail)) if takes else []
        if len(ids) != len(answer.prompt_ids or ()):
            raise InputError(f"That answer's media were read by {answer.model}. Use that model.")
        return ids

    def start_scoring(self, text: str, prompt: Prompt | None, config: GenerationConfig, echo: bool) -> ScoringJob:
        return self._score(ScoringJob(self.info, config.top_logprobs), self.plan_scoring(text, prompt, config, echo))

    def plan_scoring(
        self, text: str, prompt: Prompt | None, config: GenerationConfig, echo: bool = False
    ) -> ScoringPlan:
        return self.encoder.plan_scoring(text, prompt, self._with_detail(prompt, config), echo)

    def max_scored_tokens(self) -> int:
        return min(self._n_ctx, self._max_prompt)

    def start_scoring_ids(self, ids: list[int], first: int, *, resumes: bool = False) -> ScoringJob:
        job = ScoringJob(self.info, top_logprobs=0)
        return self._score(job, plan_ids(ids, first), resumes=resumes and self._reuse)

    def start_scoring_with_logits(self, ids: list[int], first: int, *, resumes: bool) -> ScoringJob:
        """Like `start_scoring_ids`, and the job's `rows` get each token's whole row of logits."""
        return self._score(ScoringJob(self.info, 5), plan_ids(ids, first), keep_logits=True, resumes=resumes)

    def tree_limits(self) -> tuple[int, int]:
        """The engine's `tree_cells` and its `short_context`, or 0 for one that it lacks."""

        def limits(engine: Engine) -> tuple[int, int]:
            short = engine.short_context if isinstance(engine, Rescales) else None
            return engine.tree_cells() if isinstance(engine, ReadsTrees) else 0, short or 0

        return self._owner.call(lambda scheduler: limits(scheduler.engine))

    def plan_likelihoods(self, continuations: Sequence[Continuation]) -> list[tuple[LikelihoodJob, Callable[[], None]]]:
        """Jobs that score them all, each with the call that starts it. LongRoPE's long sequences are kept apart."""

        def start(job: LikelihoodJob, packs: bool) -> None:
            if packs:
                self._start(job, lambda it: it.add_task(job, read_packed(job, cast(ReadsTrees, it.engine), context)))
            else:
                self._submit(LikelihoodSequence(job, self.model))

        context, (cells, short) = self.context, self.tree_limits()
        groups = by_length(continuations, [cells, short, self.max_scored_tokens()])
        jobs = {limit: LikelihoodJob(self.info, group) for limit, group in groups.items()}
        return [(job, partial(start, job, limit == cells)) for limit, job in jobs.items()]

    def encode(self, prompt: Prompt) -> list[int]:
        """The ids that an answer to this prompt would follow, with its media."""
        if isinstance(prompt, tuple):
            self.encoder.check_ids(prompt)
            return list(prompt)
        return self.encoder.encode(prompt, self._with_detail(prompt, GenerationConfig())).ids

    def ids_of(self, answer: Generation) -> list[int]:
        """The ids of an answer's prompt, with its media, and then its own."""
        kept = branches.kept_steps(self.encoder, answer, len(answer.tokens))
        return [*self.prompt_of(answer), *(step.id or 0 for step in kept)]

    def anatomy(self) -> Anatomy:
        """This and the next three methods are only for an engine that `Inspects`."""
        return self._owner.call(lambda scheduler: cast(Inspects, scheduler.engine).anatomy())

    def start_capturing(self, ids: list[int], capture: Capture, reduce: Reduce, first: int = 0) -> Job:
        """Read activations from position `first` on. What comes before it may be taken from the KV cache."""
        if not 0 <= first < len(ids) or tile_at(ids, -1):  # it would never end
            raise InputError("There is no text to read there. Give one that ends with a token of text.")
        sequence = CaptureSequence(Job(self.info, Detokenizer()), ids, first, capture, reduce)
        sequence.resumes = self._reuse and first > 0  # a whole text is read as in a cold run
        self._submit(sequence)
        return sequence.job

    def start_sweep(self, sweep: Sweep, answer: int, foil: int) -> Job:
        """The job's `rows` get each run's lead: the logit of `answer` minus that of `foil`."""
        job = Job(self.info, Detokenizer())

        def run(engine: Inspects) -> Generator[None, None, None]:
            with closing(engine.patched(sweep, lambda: job.done)) as batches:
                for rows in batches:
                    job.rows += [] if job.done else [float((row[answer] - row[foil]).item()) for row in rows]
                    yield

        self._start(job, lambda scheduler: scheduler.add_task(job, run(cast(Inspects, scheduler.engine))))
        return job

    def start_guessing(self, sequence: TokenSequence) -> None:
        """As another model's draft."""
        sequence.context = self.context
        self._start(sequence.job, lambda scheduler: scheduler.add(sequence))

    def open_jobs(self) -> int:
        """Its own, its parent's and its variants'."""
        return self._owner.open_jobs()

    def can_rewind(self) -> bool:
        """Whether its cache can forget a token. Ask only before its first request."""

        def tried(scheduler: Scheduler) -> bool:
            (engine := scheduler.engine).rewind(0, 0)
            engine.feed([Feed(0, [0, 0], 1)])
            kept = engine.rewind(0, 1)
            engine.rewind(0, 0)
            return kept == 1

        return self._owner.call(tried)

    def piece(self, token: int) -> bytes:
        return self._vocabulary.piece(token)

    def tokenize(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.encoder.decode(ids)

    def cache_use(self) -> tuple[int, int]:
        return scheduler.cached_tokens() if (scheduler := self._owner.owned) else 0, self._pool

    def close(self) -> None:
        if self._media:
            self._media.clear()
        try:
            self._owner.close()
        finally:
            if self.draft:
                self.draft.close()

    def _with_detail(self, prompt: Prompt | None, config: GenerationConfig) -> GenerationConfig:
        if config.detail != "auto" or not media_in(prompt, "image"):
            return config
        return derive(config, detail="low" if self.info.device == "cpu" else "high")

    def _sequence(
        self, job: GenerationJob, ids: list[int], kept: list[Step], forced: list[int] | None, *, continuations: bool
    ) -> TokenSequence:
        """With `None` for `forced`, it only fetches the logits after the kept tokens."""
        config = job.config
        rules = Rules(
            self.encoder.end_ids(config),
            self._grammars().constraint(config, job.space) if config.constraint and not config.choices else None,
            self._open_thought(job),
            self._suppression.besides(self.encoder.banned_ids(config)),
        )
        shared = job, ids, self.model, rules
        if forced is None:
            return NextLogitsSequence(*shared, kept, [])
        if isinstance(job, BeamJob):
            self._require_memory_for_beams(config, len(ids))
            return BeamSequence(BeamSearch(job, ids, self.model, rules, kept, forced))
        if config.schema and has_enums(config.schema):
            return self._drafting(FieldSequence(*shared, kept, forced, encoder=self.encoder), rules)
        if not config.choices:
            return self._drafting(GenerationSequence(*shared, kept, forced), rules)
        # A branch keeps what it has of the thought, and picks among the choices that begin as the rest does.
        given, thought, split = [*(step.id or 0 for step in kept), *forced], self._open_thought(job), 0
        while thought and not thought.over and split < len(given) and thought.take(self.piece(given[split])):
            split += 1
        choices = encoded_choices(config, self.encoder, len(ids), self._n_ctx, job.space)
        begun = b"".join(self.piece(token) for token in given[split:] if token not in rules.end_ids)
        whole = not rules.end_ids.isdisjoint(given[split:])
        texts = [text.encode() for text in spaced(config.choices, job.space)]
        allowed = [text == begun if whole else text.startswith(begun) for text in texts]
        if not any(allowed):
            raise InputError(f"None of the choices begins with {begun.decode(errors='replace')!r}. Branch on another.")
        thinking = kept[:split], given[len(kept) : split]
        return ChoiceSequence(*shared, *thinking, choices=choices, allowed=allowed, continuations=continuations)

    def _require_memory_for_beams(self, config: GenerationConfig, prompt_tokens: int) -> None:
        """Loading allowed for the pool. Where each beam has a cache that grows, they may need more."""
        length = min(prompt_tokens + config.max_tokens, self._n_ctx)
        tokens = min(config.beams or 1, self._n_sequences) * length
        if self._checks_memory and tokens > self._pool and not (self.info.device or "").startswith("cuda"):
            token_bytes = self.growth_bytes // self._n_ctx
            needed, free = tokens * token_bytes, machine.available_memory() + self.cache_use()[0] * token_bytes
            if needed > free:
                raise InputError(
                    f"{config.beams} beams of up to {length:,} tokens need {machine.size_text(needed)} of KV cache, "
                    f"and {machine.size_text(free)} is free. Use fewer beams, a lower max_tokens or a shorter prompt."
                )

    def _drafting(self, sequence: GenerationSequence, rules: Rules) -> GenerationSequence:
        if self.draft:
            sequence.drafter = ModelDrafter(self.draft, sequence.job, rules, self._vocabulary.size)
        sequence.job.drafts = sequence.drafter is not None
        return sequence

    def _score(self, job: ScoringJob, plan: ScoringPlan, **options: bool) -> ScoringJob:
        job.prompt = plan.prompt
        self._submit(ScoringSequence(job, plan, self.model, **options), plan.note)
        return job

    def _space(self, prompt: Prompt, config: GenerationConfig, known: ReplyFormat) -> str:
        """The template's space before an answer, where the constraint would keep the model from writing it."""
        if not config.constraint or known.begins != "answer":
            return ""
        space = self.encoder.space_before_answer(prompt, config)
        if space and not config.choices and self._grammars().constraint(config).allows(self.encoder.data_ids(space)):
            return ""
        return space

    def _open_thought(self, job: GenerationJob) -> OpenThought | None:
        waits = job.config.constraint and job.reply_format.begins == "thought"
        return OpenThought(job.reply_format, self.encoder.continuation) if waits else None

    def _submit(self, sequence: TokenSequence, note: str | None = None) -> None:
        self._prepare(sequence, note)
        self._start(sequence.job, lambda scheduler: scheduler.add(sequence))

    def _prepare(self, sequence: TokenSequence, note: str | None) -> None:
        if sequence.n_prefill > (limit := self.max_scored_tokens()):
            raise InputError(f"There are {sequence.n_prefill} tokens to read, and this model takes {limit}. Use fewer.")
        job, sequence.context = sequence.job, self.context
        job.prompt_tokens = len(sequence.ids)
        if not sequence.capture:  # which has no profile to show it in
            job.load_time_s, self._load_time_s = self._load_time_s, None
        job.notes += [note] if note else []

    def _start(self, job: Job, start: Callable[[Scheduler], object]) -> None:
        self._owner.submit(job, start)


def _grammars(encoder: PromptEncoder) -> Grammars:
    from nbkit.decoding.grammars import Grammars  # llguidance is slow to import

    return Grammars(encoder)
