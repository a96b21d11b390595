"""Timing one loaded model at each prompt length."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nbkit.core import machine, progress
from nbkit.core.errors import InputError, NbkitError
from nbkit.engines import registry
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.results.benchmark import BenchRow
from nbkit.results.profile import ProfilingData

OnRun = Callable[[int, int], None]
OnRow = Callable[[BenchRow], None]

_SAMPLE_S = 0.002
# Each is one token in the usual vocabularies, so a prompt's length is near even where there is no tokenizer.
_WORDS = """
    time year people way day man thing woman life child world school state family student group country problem hand
    part place case week company system program question work government number night point home water room mother
    area money story fact month lot right study book eye job word business issue side kind head house service friend
    father power hour game line end member law car city name team minute idea body back face level office door health
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Workload:
    lengths: tuple[int, ...]
    """Shortest first, so that what a long prompt leaves allocated is not charged to a short one."""
    new_tokens: int
    repeats: int


def measure(name: str, llm: LLM, work: Workload, on_run: OnRun, on_row: OnRow, *, alone: bool = False) -> None:
    """Give `on_row` a row for each length. `on_run` gets the length and the run's number, which is 0 for the warm-up.

    Memory is measured only if the model is `alone` in this process.
    """
    options = timing_options(llm, work.new_tokens)

    def run(length: int, number: int) -> ProfilingData:
        on_run(length, number)
        with progress.listening(lambda _: None):  # a display would take time from the run
            return llm.generate(_fresh_prompt(llm, length), **options).profile

    decoding, prefill = threads_of(llm)
    for length in work.lengths:
        row = BenchRow(name=name, model=llm.info, prompt_tokens=length, n_threads=decoding, n_threads_batch=prefill)
        try:
            _require_room(llm, length, work.new_tokens)
            with _MemorySampler(alone and llm.info.device == "cpu") as sampler:
                warm_up = run(length, 0)
            profiles = tuple(run(length, number + 1) for number in range(work.repeats))
        except NbkitError as error:
            on_row(replace(row, error=str(error)))
        else:
            peak = max(sampler.peak, *(profile.peak_memory_bytes or 0 for profile in (warm_up, *profiles)))
            on_row(replace(row, profiles=profiles, peak_memory_bytes=(peak or None) if alone else None))


def timing_options(llm: LLM, new_tokens: int) -> dict[str, Any]:
    """For a greedy answer of just this length, as far as the backend honours that."""
    wanted = {"temperature": 0, "min_tokens": new_tokens}
    return {"max_tokens": new_tokens} | {name: wanted[name] for name in wanted if name in llm.capabilities.options}


def threads_of(llm: LLM) -> tuple[int | None, int | None]:
    """The CPU threads for decoding and prefill. They are unknown on MLX, a server or a plugin: nbkit sets none."""
    spec, loaded_as = registry.find(llm.info.backend), client_of(llm).root.loaded_as
    if not (loaded_as and spec and spec.sources and "n_threads" in spec.options):
        return None, None
    decoding = loaded_as[1].n_threads or spec.default_threads()
    return decoding, loaded_as[1].n_threads_batch or decoding


def _require_room(llm: LLM, length: int, new_tokens: int) -> None:
    if (n_ctx := llm.info.n_ctx) and length + new_tokens > n_ctx:
        raise InputError(
            f"{length:,} prompt tokens and {new_tokens:,} new ones do not fit in a context of {n_ctx:,}. "
            "Use fewer, or load the model with a larger n_ctx."
        )


def _fresh_prompt(llm: LLM, length: int) -> str | list[int]:
    """Words in a new random order each time, so that no cache has them: not even a server's, from an earlier call."""
    text = " ".join(random.Random().choices(_WORDS, k=length))
    return llm.tokenize(text)[:length] if llm.capabilities.tokenize else text


class _MemorySampler:
    """The peak of resident memory, inside forward passes too. It costs time, so it watches only a warm-up."""

    def __init__(self, active: bool) -> None:
        self.peak = 0
        self._active = active
        self._over = threading.Event()

    def __enter__(self) -> _MemorySampler:
        if self._active:
            machine.release_memory()
            threading.Thread(target=self._sample, name="nbkit-memory", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def _sample(self) -> None:
        while not self._over.wait(_SAMPLE_S):
            self.peak = max(self.peak, machine.resident_memory())
