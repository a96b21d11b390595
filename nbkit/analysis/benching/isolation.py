"""Measuring a model in a process of its own, where all the memory is that model's.

Both ends are here. They exchange pickles, one a line, over the child's standard input and output.
"""

from __future__ import annotations

import base64
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from nbkit.analysis.benching.measuring import Workload, measure
from nbkit.backends.children import Child
from nbkit.core import progress
from nbkit.core.config import ModelConfig
from nbkit.core.errors import EngineError, InputError, NbkitError
from nbkit.decoding.worker import POLL_S
from nbkit.models.llm import LLM
from nbkit.models.loading import load
from nbkit.results.benchmark import BenchRow

_CLOSING_S = 15.0


def measure_alone(
    name: str, source: Any, config: ModelConfig, work: Workload, on_run: Callable[[int, int], None]
) -> Generator[BenchRow, None, None]:
    """Like `measure`. If the model does not load or its process dies, that is raised."""
    path = {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    child = Child([sys.executable, "-c", f"from {__name__} import serve; serve()"], path, talks=True)
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_pump, args=(child.process.stdout, lines), name="nbkit-bench", daemon=True).start()
    try:
        with suppress(OSError):  # if it has died, its log says why
            print(_packed((name, source, config, work)), file=child.process.stdin, flush=True)
        for message in _messages(lines):
            if isinstance(message, BenchRow):
                yield message
            elif isinstance(message, progress.Progress):
                progress.report(message)
            elif isinstance(message, NbkitError):
                raise message
            elif message is None:
                child.wait(_CLOSING_S)
                return
            else:
                on_run(*message)
        outcome = child.outcome()
        why = f"signal {-outcome.code}" if outcome.code < 0 else outcome.complaint()
        raise EngineError(f"The process that ran it ended ({why}). It may be out of memory: unload other models.")
    finally:
        child.stop()


def serve() -> None:
    """The child's side. It ends at once if its input closes, so it never outlives the kernel."""
    channel, lock = os.fdopen(os.dup(1), "w"), threading.Lock()
    os.dup2(2, 1)  # what an engine prints goes to the log

    def send(message: object) -> None:
        with lock:
            print(_packed(message), file=channel, flush=True)

    name, source, config, work = _unpacked(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        with progress.listening(send):
            llm = load(source, config=config)
        with llm, progress.listening(lambda _: None):
            if not isinstance(llm, LLM):
                raise InputError(f"{source} is of the kind {type(llm).__name__}. Name a model that generates text.")
            for row in measure(name, llm, work, lambda *run: send(run), alone=llm.capabilities.logits):
                send(row)
    except NbkitError as error:
        send(error)
    send(None)
    os._exit(0)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _pump(stream: IO[str], lines: queue.SimpleQueue[str]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put("")


def _messages(lines: queue.SimpleQueue[str]) -> Iterator[Any]:
    while True:
        try:
            line = lines.get(timeout=POLL_S)
        except queue.Empty:
            continue
        if not line:
            return
        # Start-up hooks may have printed before the channel was set apart.
        if (start := line.find("nbkit:")) >= 0 and line.endswith("\n"):
            yield _unpacked(line[start:])


def _packed(message: object) -> str:
    return "nbkit:" + base64.b64encode(pickle.dumps(message)).decode()


def _unpacked(line: str) -> Any:
    return pickle.loads(base64.b64decode(line.removeprefix("nbkit:")))
