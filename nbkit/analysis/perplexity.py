"""The perplexity of a text of any length, window by window."""

from __future__ import annotations

import math
import os
import time
from array import array
from collections.abc import Iterator
from contextlib import suppress

from nbkit.core import checks, files, progress
from nbkit.core.errors import InputError
from nbkit.core.machine import size_text
from nbkit.core.tokens import StopReason
from nbkit.decoding.corpus import Corpus, tokenized
from nbkit.decoding.jobs import ScoringJob
from nbkit.decoding.prompts import PromptEncoder
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.models.partial import keeping
from nbkit.models.window import job_window, require_completed
from nbkit.results.perplexity import Perplexity
from nbkit.results.profile import ProfilingData
from nbkit.views.live import passing_progress

_MAX_FILE_BYTES = 4 * checks.MAX_TEXT_CHARS + 4
_QUIET_S = 0.5
_METHODS = ("sliding", "llama.cpp")
_LLAMA_WINDOW = 512


def perplexity(
    llm: LLM,
    text: str | os.PathLike[str],
    *,
    window: int | None = None,
    stride: int | None = None,
    method: str = "sliding",
) -> Perplexity:
    """Measure a model's perplexity on a text of any length, in sliding windows.

    Each token is scored at most once, and the first never. It needs an in-process engine, vLLM or llama-server. After
    an interrupt or an error, `Perplexity.last` holds what was scored.

    Args:
        llm: The model.
        text: The text itself, or the `Path` of a text file. A string is never taken for a file's name.
        window: The tokens read at a time. By default, the model's context length.
        stride: The tokens from the start of one window to that of the next. By default the window; a smaller one gives
            each token more context, and takes longer.
        method: With `"llama.cpp"`, the tokens that `llama-perplexity` scores: the second half of each whole window.
            `window` is then its `-c`, by default 512, and there is no `stride`.

    Returns:
        The perplexity, with each token's logprob.

    Examples:
        >>> usual = nbkit.perplexity(llm, "The cat sat on the mat.")
        >>> shuffled = nbkit.perplexity(llm, "The mat the on sat cat.")
        >>> usual.perplexity < shuffled.perplexity
        True
    """
    if not isinstance(llm, LLM):
        checks.refuse("llm", "a language model from nbkit.load", llm)
    runner = client_of(llm).runner()
    longest = runner.max_scored_tokens()
    if method not in _METHODS:
        checks.refuse("method", " or ".join(map(repr, _METHODS)), method)
    halves = method == "llama.cpp"
    if halves and stride is not None:
        raise InputError("llama.cpp's windows do not overlap. Leave out stride, or method.")
    window = (_LLAMA_WINDOW if halves else longest) if window is None else checks.whole("window", window, 2 + halves)
    if window > longest:
        raise InputError(
            f"window is {window:,}, and this model scores {longest:,} tokens at a time. "
            "Lower it, or load the model with a larger n_ctx."
        )
    stride = window if stride is None else checks.whole("stride", stride, 1, window)
    content, started = _content(text), time.perf_counter()
    content = content.removesuffix("\n") if halves else content  # as llama.cpp reads a file
    assert runner.encoder is not None
    with passing_progress():
        corpus = tokenized(content, runner.encoder)
    if (total := len(corpus.ids)) < 2:
        raise InputError("The text has fewer than two tokens, and the first is never scored. Give a longer one.")
    if halves and total < window:
        raise InputError(
            f"The text has {total:,} tokens, and llama.cpp scores only whole windows of {window:,}. Lower window."
        )
    remarks = _llama_notes(corpus, runner.encoder) if halves else []
    if corpus.opening and total > window and not halves:
        remarks.append("Only the first window begins with the tokenizer's start token.")
    tally = _Tally(total)

    def result(reason: StopReason) -> Perplexity:
        notes = [
            isinstance(text, str) and _names_a_file(text) and "This is the name of a file. To score it, pass a Path.",
            not corpus.text.endswith(content) and "The tokenizer changed or dropped characters.",
            *remarks,
        ]
        return Perplexity(
            text=corpus.text,
            window=window,
            stride=stride,
            model=llm.info,
            profile=tally.profile(time.perf_counter() - started, reason),
            notes=tuple(note for note in notes if isinstance(note, str)),
            _ids=corpus.ids,
            _offsets=corpus.offsets,
            _sizes=corpus.sizes,
            _logprobs=tally.logprobs,
        )

    with keeping(result, lambda last: setattr(Perplexity, "last", last), show=True) as kept, passing_progress():
        for start, first, end in _second_halves(total, window) if halves else _windows(total, window, stride):
            ids = corpus.ids[start:end].tolist()
            if halves and corpus.opening:
                ids[0] = corpus.ids[0]  # the start token takes the place of the window's first
            tally.wait_for(runner.start_scoring_ids(ids, first - start), first)
    return kept.result


class _Tally:
    """The logprobs and timings so far. Only one window's tokens are ever held as objects."""

    def __init__(self, total: int) -> None:
        self.logprobs = array("d", [math.nan]) * total
        self._profiles: list[ProfilingData] = []
        self._started = time.perf_counter()
        self._loss, self._count = 0.0, 0

    def wait_for(self, job: ScoringJob, first: int) -> None:
        """Wait for a window whose first scored token is at `first`. However it ends, its logprobs are kept."""

        def keep(_: ScoringJob) -> None:
            for position, token in enumerate(job.tokens, first):
                if token.logprob is not None:
                    self.logprobs[position] = token.logprob
                    self._loss, self._count = self._loss - token.logprob, self._count + 1
            self._profiles = [_summed([*self._profiles, job.result().profile])]

        with job_window(tick=lambda: self._report(first + len(job.tokens))) as jobs:
            jobs.add(job, keep)
        require_completed(job)

    def profile(self, total_time_s: float, reason: StopReason) -> ProfilingData:
        sums = vars(self._profiles[0]) if self._profiles else {}
        return ProfilingData(**{**sums, "total_time_s": total_time_s, "generated_tokens": 0, "stop_reason": reason})

    def _report(self, done: int) -> None:
        if (elapsed := time.perf_counter() - self._started) < _QUIET_S:
            return
        label, total = "Scoring", len(self.logprobs)
        if self._count:
            left = elapsed * (total - done) / done
            time_left = f"{left / 60:.0f} min" if left > 90 else f"{left:.0f} s"
            label += f" (perplexity {math.exp(min(self._loss / self._count, 700)):,.2f} so far, {time_left} left)"
        progress.report(progress.Progress(label, done, total, "tokens"))


def _summed(profiles: list[ProfilingData]) -> ProfilingData:
    """A window that was cut short has no prompt time, and is left out."""
    timed = [profile for profile in profiles if profile.prompt_time_s is not None]
    return ProfilingData(
        load_time_s=profiles[0].load_time_s,
        prompt_time_s=sum(profile.prompt_time_s or 0 for profile in timed) or None,
        prompt_tokens=sum(profile.prompt_tokens or 0 for profile in timed or profiles),
        cached_tokens=sum(profile.cached_tokens or 0 for profile in timed) if timed else None,
        peak_memory_bytes=max(profile.peak_memory_bytes or 0 for profile in profiles) or None,
    )


def _windows(total: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """Each window's start, its first token that is new and has another before it, and its end."""
    done = 0
    for start in range(0, total, stride):
        first, end = max(done, start + 1), min(start + window, total)
        if first >= end:
            return
        yield start, first, end
        done = end


def _second_halves(total: int, window: int) -> Iterator[tuple[int, int, int]]:
    """Like `_windows`, as llama-perplexity makes them. Its first logits are those after the middle token."""
    for start in range(0, total - window + 1, window):
        yield start, start + window // 2 + 1, start + window


def _llama_notes(corpus: Corpus, encoder: PromptEncoder) -> list[str]:
    notes = ["Scored as llama-perplexity does: the second half of each whole window."]
    if spelt := encoder.vocabulary.special_ids().intersection(corpus.ids[corpus.opening :]).difference(encoder.closing):
        notes.append(
            f"The text has {encoder.decode([min(spelt)])}, which is one special token here and plain text to "
            "llama-perplexity. Take it out, for the two to agree."
        )
    return notes


def _content(text: object) -> str:
    if isinstance(text, os.PathLike):
        with suppress(OSError):  # reading it gives the error
            if (size := files.user_path(text).stat().st_size) > _MAX_FILE_BYTES:
                raise InputError(
                    f"{text} has {size_text(size)}, and the limit is {checks.MAX_TEXT_CHARS:,} characters. "
                    "Split it into parts."
                )
        text = files.read_text(text, "text")
    if not isinstance(text, str):
        checks.refuse("text", "one string, or the Path of a text file", text)
    return checks.text("The text", text)


def _names_a_file(text: str) -> bool:
    return len(text) < 4096 and os.path.isfile(files.user_path(text))  # noqa: PTH113 (Path raises on a long name)
