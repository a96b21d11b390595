"""Measuring a model in a process of its own, where all the memory is that model's."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbkit.analysis.bench.measuring import OnRow, OnRun, Workload, measure
from nbkit.core import progress
from nbkit.core.config import ModelConfig
from nbkit.core.errors import EngineError, InputError
from nbkit.decoding.context import Context
from nbkit.models.llm import LLM
from nbkit.models.loading import load_in_context
from nbkit.processes.child import Child, ChildError
from nbkit.processes.parent import Parent
from nbkit.results.benchmark import BenchRow

_CURES = {
    "SIGKILL": "Unload other models",
    "SIGILL": "Build the engine again on this machine, or try another backend",
    "SIGTERM": "Run it again",
}


class LoadArgs(NamedTuple):
    source: Any
    config: ModelConfig
    context: Context = ()


def measure_alone(name: str, model: LoadArgs, work: Workload, on_run: OnRun, on_row: OnRow) -> None:
    """Like `measure`. If the model does not load or its process dies, that is raised."""
    try:
        with Child(__name__, measure_here.__name__, name, model, work) as child:
            for message in child.messages():
                if isinstance(message, BenchRow):
                    on_row(message)
                else:
                    on_run(*message)
    except ChildError as error:
        cure = _CURES.get(error.signal or "", "Upgrade the engine, or try another backend")
        raise EngineError(f"The process that ran it ended ({error.cause()}). {cure}.") from None


def measure_here(parent: Parent, name: str, model: LoadArgs, work: Workload) -> None:
    """Runs in the child. Sends the load's progress, the arguments of `on_run`, and the rows."""
    with progress.listening(parent.send):
        llm = load_in_context(*model)
    with llm:
        if not isinstance(llm, LLM):
            raise InputError(f"{model.source} is of the kind {type(llm).__name__}. Name a model that generates text.")
        measure(name, llm, work, lambda *run: parent.send(run), parent.send, alone=llm.capabilities.logits)
