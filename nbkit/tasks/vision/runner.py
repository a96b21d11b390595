"""Running one image at a time through a vision engine, and timing it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from nbkit.core.errors import NbkitError
from nbkit.core.peak_memory import PeakMemory
from nbkit.core.tokens import StopReason
from nbkit.engines.vision import VisionEngine, VisionOutput, VisionRequest
from nbkit.processes.owner import CLOSED, Owner
from nbkit.results.profile import ProfilingData

Result = TypeVar("Result")


class VisionRunner:
    def __init__(self, load: Callable[[], VisionEngine], *, own_thread: bool) -> None:
        started = time.perf_counter()
        self._owner = Owner(load) if own_thread else _CallerThread(load())
        assert self._owner.owned is not None
        self.info = self._owner.owned.info
        self._load_time_s: float | None = time.perf_counter() - started

    def infer(self, request: VisionRequest) -> tuple[VisionOutput, ProfilingData]:
        return self._owner.call(lambda engine: self._profiled(engine, request))

    def close(self) -> None:
        self._owner.close()

    def _profiled(self, engine: VisionEngine, request: VisionRequest) -> tuple[VisionOutput, ProfilingData]:
        started = time.perf_counter()
        with PeakMemory(engine.memory_bytes) as peak:
            output = engine.run(request)
        load_time_s, self._load_time_s = self._load_time_s, None
        return output, ProfilingData(
            load_time_s=load_time_s,
            total_time_s=time.perf_counter() - started,
            peak_memory_bytes=peak.bytes,
            stop_reason=StopReason.COMPLETED,
        )


class _CallerThread:
    """An `Owner` without the thread, so that prints, breakpoints and interrupts reach a user's function as usual."""

    def __init__(self, engine: VisionEngine) -> None:
        self.owned: VisionEngine | None = engine
        self._lock = threading.RLock()

    def call(self, function: Callable[[VisionEngine], Result]) -> Result:
        with self._lock:
            if self.owned is None:
                raise NbkitError(CLOSED)
            return function(self.owned)

    def close(self) -> None:
        self.owned = None
