"""Measuring a model in a process of its own, where all the memory is that model's. Both ends are here."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

from nbkit.analysis.benching.measuring import Workload, measure
from nbkit.backends.channel import Channel
from nbkit.core import progress
from nbkit.core.config import ModelConfig
from nbkit.core.errors import EngineError, InputError, NbkitError
from nbkit.models.llm import LLM
from nbkit.models.loading import load
from nbkit.results.benchmark import BenchRow

_CURES = {
    "SIGKILL": "Unload other models",
    "SIGILL": "Build the engine again on this machine, or try another backend",
    "SIGTERM": "Run it again",
}


def measure_alone(
    name: str, source: Any, config: ModelConfig, work: Workload, on_run: Callable[[int, int], None]
) -> Generator[BenchRow, None, None]:
    """Like `measure`. If the model does not load or its process dies, that is raised."""
    with Channel(__name__, (name, source, config, work)) as channel:
        for message in channel.messages():
            if isinstance(message, BenchRow):
                yield message
            elif isinstance(message, progress.Progress):
                progress.report(message)
            elif isinstance(message, NbkitError):
                raise message
            elif message is None:
                return
            else:
                on_run(*message)
        outcome = channel.child.outcome()
    cure = _CURES.get(outcome.signal or "", "Upgrade the engine, or try another backend")
    raise EngineError(f"The process that ran it ended ({outcome.complaint()}). {cure}.")


def serve(request: tuple[str, Any, ModelConfig, Workload], send: Callable[[object], None], _: object) -> None:
    name, source, config, work = request
    try:
        with progress.listening(send):
            llm = load(source, config=config)
        with llm:
            if not isinstance(llm, LLM):
                raise InputError(f"{source} is of the kind {type(llm).__name__}. Name a model that generates text.")
            for row in measure(name, llm, work, lambda *run: send(run), alone=llm.capabilities.logits):
                send(row)
    except NbkitError as error:
        send(error)
    send(None)
