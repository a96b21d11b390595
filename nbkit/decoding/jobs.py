"""A request in flight: a backend's thread fills it in, and the caller's thread reads it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from nbkit.core import interrupts
from nbkit.core.audio import Audio
from nbkit.core.calls.reading import note_on_stray_call
from nbkit.core.config import GenerationConfig
from nbkit.core.identity import ModelInfo
from nbkit.core.messages import Message
from nbkit.core.options import derive
from nbkit.core.progress import Progress
from nbkit.core.thinking import ReplyFormat
from nbkit.core.tokens import StopReason, Token
from nbkit.decoding.detokenizer import Detokenizer, Step
from nbkit.results.fields import Shares
from nbkit.results.generation import Generation, unanswered
from nbkit.results.profile import ProfilingData
from nbkit.results.scores import Scores

AnyJob = TypeVar("AnyJob", bound="Job")


class Job:
    """What generating and scoring share: timing, progress, and ending exactly once."""

    def __init__(self, model: ModelInfo, detokenizer: Detokenizer) -> None:
        self.model = model
        self.notes: list[str] = []
        self.stop_reason: StopReason | None = None
        self.ending: StopReason | None = None
        """Why its text ended, while it is not yet done."""
        self.error: BaseException | None = None
        self.load_time_s: float | None = None
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.prefilled: int | None = None
        self.prompt_time_s: float | None = None
        self.peak_memory_bytes: int | None = None
        self.admitted = False
        """It is running, not waiting for its turn."""
        self.drafted = 0
        """Tokens whose logits came with those of an earlier one."""
        self.rows: list[Any] = []
        """For the few jobs that ask for them: whole rows of logits, or what a sweep keeps of each run's."""
        self._detokenizer = detokenizer
        self._started = time.perf_counter()
        self._total_time_s: float | None = None
        # Two conditions, so that a caller who waits for the end is not woken by every token.
        self._lock = threading.RLock()
        self._grew = threading.Condition(self._lock)
        self._ended = threading.Condition(self._lock)
        self._callbacks: list[Callable[[], object]] = []

    @property
    def tokens(self) -> Sequence[Token]:
        """The tokens so far. The list only grows."""
        return self._detokenizer.tokens

    @property
    def done(self) -> bool:
        return self.stop_reason is not None

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def progress(self) -> Progress:
        if self.prefilled is None:
            return Progress("Waiting for the model")
        return Progress("Reading the text", self.prefilled, self.prompt_tokens, "tokens")

    def wait(self, timeout: float) -> bool:
        """Whether the job has ended, after waiting at most `timeout` seconds for that."""
        with interrupts.watched(), self._lock:
            return self._ended.wait_for(lambda: self.done, timeout)

    def wait_for_token(self, index: int, timeout: float) -> bool:
        with interrupts.watched(), self._lock:
            return self._grew.wait_for(lambda: self.done or index < len(self.tokens), timeout)

    def finish(self, reason: StopReason, error: BaseException | None = None) -> None:
        """End the job, from any thread. The first call wins."""
        with self._lock:
            if not self.done:
                if self._detokenizer.close() and reason not in (StopReason.USER, StopReason.ERROR):
                    reason = StopReason.STOP_SEQUENCE
                self._total_time_s = self.elapsed()
                self.error = error
                self.stop_reason = reason
                self._grew.notify_all()
                self._ended.notify_all()
            while self._callbacks:
                self._callbacks.pop()()

    def when_done(self, callback: Callable[[], object]) -> None:
        with self._lock:
            self._callbacks.append(callback)
            if self.stop_reason is not None:
                self.finish(self.stop_reason)

    def cancel(self) -> None:
        """End the job at once with what it has. The backend notices after its current call."""
        if not self.done:
            with interrupts.held():
                self.finish(StopReason.USER)

    def _profile(self) -> ProfilingData:
        return ProfilingData(
            load_time_s=self.load_time_s,
            prompt_time_s=self.prompt_time_s,
            total_time_s=self._total_time_s,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            generated_tokens=0,
            peak_memory_bytes=self.peak_memory_bytes,
            stop_reason=self.stop_reason,
        )


class GenerationJob(Job):
    def __init__(self, model: ModelInfo, config: GenerationConfig) -> None:
        super().__init__(
            model, Detokenizer(config.stop_strings, config.min_tokens, constrained=bool(config.constraint))
        )
        self.config = config
        self.reply_format = ReplyFormat()
        self.prompt = ""
        self.prompt_ids: list[int] | None = None
        self.messages: list[Message] | None = None
        self.images: list[Any] = []
        self.audio: list[Audio] = []
        self.choice_probs: dict[str, float] | None = None
        self.generated_tokens: int | None = None
        self.decoding_speed: float | None = None
        """With `generated_tokens`, a server's own figures, which win over what is seen here."""
        self.drafts = False
        """It may guess tokens, from earlier text or with a draft model."""
        self.chunked = False
        self.kept = 0
        self.paced = True
        """Tokens arrive as they are computed, so the gaps between them mean something."""
        self.holds_end = False
        """When the text ends, it gets its `ending` and waits for `end`, so that its fields' options can be scored."""
        self.option_shares: dict[int, Shares] = {}
        self.end_token: Token | None = None
        self._ttft_s: float | None = None

    @property
    def count(self) -> int:
        """Tokens generated, including those that are held back."""
        return self._detokenizer.count

    @property
    def counted(self) -> int:
        """Those that count toward `max_tokens` and `min_tokens`."""
        return self._detokenizer.counted

    def is_last(self, step: Step) -> bool:
        """Whether this token, as the next, would reach `max_tokens`."""
        return self._detokenizer.reaches(step, self.config.max_tokens)

    @property
    def reply_format(self) -> ReplyFormat:
        return self._detokenizer.format

    @reply_format.setter
    def reply_format(self, known: ReplyFormat) -> None:
        self._detokenizer.format = known

    @property
    def space(self) -> str:
        return self._detokenizer.space

    @space.setter
    def space(self, space: str) -> None:
        self._detokenizer.space = space

    def stops_at(self, step: Step) -> bool:
        with self._lock:
            return self._detokenizer.stops_at(step, self.config.stop_ids)

    def progress(self) -> Progress:
        progress = super().progress()
        label = "Reading the prompt and its images" if self.images else "Reading the prompt"
        return progress if self.prefilled is None else replace(progress, label=label)

    def add(self, step: Step, then: StopReason | None = None) -> None:
        """Take a token. `then` is the reason to end, if it is known to be the last."""
        with self._lock:
            if self.done:
                return
            if self._detokenizer.add(step, self._tick(), last=then is not None):
                self.finish(StopReason.STOP_SEQUENCE)
            elif then is not None:
                self.finish(then)
            self._grew.notify_all()

    def finish(self, reason: StopReason, error: BaseException | None = None) -> None:
        """A failure or an interrupt after the text has ended costs only the shares that are still open."""
        with self._lock:
            if self.ending and not self.done:
                cause = "It was interrupted." if reason == StopReason.USER else error
                self.notes += [f"Some fields' options could not be scored. {cause}"] if cause else []
                super().finish(reason if reason == StopReason.USER else self.ending)  # so that a map does it again
            elif self.holds_end and not self.done and reason not in (StopReason.USER, StopReason.ERROR):
                self.ending = StopReason.STOP_SEQUENCE if self._detokenizer.close() else reason
                self._grew.notify_all()
            else:
                super().finish(reason, error)

    def end(self) -> None:
        """Finish a job that has its `ending`."""
        self.finish(StopReason.EOS)

    def set_shares(self, start: int, shares: Shares) -> None:
        with self._lock:
            if not self.done:
                self.option_shares[start] = shares

    def keep(self, step: Step) -> None:
        """Take a token that an earlier answer made. It has no time, and is not counted as generated."""
        self.kept += 1
        if self._detokenizer.add(step):
            self.finish(StopReason.STOP_SEQUENCE)

    def end_with(self, step: Step, reason: StopReason) -> None:
        """End on a token that is not part of the text."""
        with self._lock:
            if not self.done:
                time_s = self._tick()
                self.finish(reason)
                if (self.ending or self.stop_reason) == reason:
                    self.end_token = step.token(step.piece.decode(errors="replace"), self._detokenizer.length, time_s)

    def result(self) -> Generation:
        with self._lock:
            assert self.stop_reason is not None
            tokens = list(self.tokens)
            times = tuple(token.time_s for token in tokens if token.time_s is not None)
            count = len(times) if self.generated_tokens is None else self.generated_tokens
            seen_s = times[-1] - times[0] if times and self.paced else None
            answer = Generation(
                tokens=tokens,
                stop_reason=(ended := self.ending or self.stop_reason),
                profile=replace(
                    self._profile(),
                    stop_reason=ended,
                    ttft_s=self._ttft_s,
                    decode_time_s=(count - 1) / self.decoding_speed if self.decoding_speed and count else seen_s,
                    generated_tokens=None if self.chunked and self.generated_tokens is None else count,
                    guessed_tokens=min(self.drafted, len(times)) if self.drafts else None,
                    token_times_s=times if self.paced else (),
                ),
                prompt=self.prompt,
                prompt_ids=self.prompt_ids,
                config=derive(self.config, accept=None),
                model=self.model,
                images=list(self.images),
                audio=list(self.audio),
                end_token=self.end_token,
                _format=self.reply_format,
                _messages=self.messages,
                _shares=dict(self.option_shares) or None,
                choice_probs=self.choice_probs,
                notes=tuple(self.notes),
            )
        note = None if answer.answered or not tokens else unanswered(answer)
        if self.config.tools and self.reply_format.calls and not (note or answer.tool_calls):
            note = note_on_stray_call(answer.answer, self.config.tools)
        return replace(answer, notes=(*answer.notes, note)) if note else answer

    def _tick(self) -> float:
        now = self.elapsed()
        if self._ttft_s is None:
            self._ttft_s = now
        return now


class ScoringJob(Job):
    def __init__(self, model: ModelInfo, top_logprobs: int) -> None:
        super().__init__(model, Detokenizer())
        self.top_logprobs = top_logprobs
        self.prompt: str | None = None

    def add(self, step: Step) -> None:
        with self._lock:
            if not self.done:
                self._detokenizer.add(step)

    def result(self) -> Scores:
        with self._lock:
            return Scores(
                tokens=list(self.tokens),
                prompt=self.prompt,
                profile=self._profile(),
                model=self.model,
                notes=tuple(self.notes),
            )
