"""Running one image through a vision engine, and timing it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

from nbkit.backends.vision.options import InferOptions
from nbkit.core import machine
from nbkit.core.errors import LoadError
from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.results.profile import ProfilingData
from nbkit.results.vision import BoundingBox, CVResult

if TYPE_CHECKING:
    from PIL.Image import Image

Result = TypeVar("Result")
_MEMORY_SAMPLE_S = 0.02


class VisionEngine(Protocol):
    info: ModelInfo

    def run(self, image: Image, options: InferOptions) -> list[CVResult]: ...

    def memory_bytes(self) -> int:
        """Called from another thread, while `run` goes on."""


class Holder(Protocol):
    """Lets one caller at a time at an engine."""

    def call(self, function: Callable[[VisionEngine], Result]) -> Result: ...

    def close(self) -> None: ...


class VisionRunner:
    def __init__(self, hold: Callable[[], Holder]) -> None:
        started = time.perf_counter()
        self._holder = hold()
        self.info = self._holder.call(lambda engine: engine.info)
        self._load_time_s: float | None = time.perf_counter() - started

    def infer(self, image: Image, options: InferOptions) -> tuple[list[CVResult], ProfilingData]:
        return self._holder.call(lambda engine: self._profiled(engine, image, options))

    def close(self) -> None:
        self._holder.close()

    def _profiled(
        self, engine: VisionEngine, image: Image, options: InferOptions
    ) -> tuple[list[CVResult], ProfilingData]:
        used, ended = [engine.memory_bytes()], threading.Event()

        def sample() -> None:
            while not ended.wait(_MEMORY_SAMPLE_S):
                used[0] = max(used[0], engine.memory_bytes())

        threading.Thread(target=sample, name="nbkit-memory", daemon=True).start()
        started = time.perf_counter()
        try:
            results = engine.run(image, options)
        finally:
            ended.set()
        load_time_s, self._load_time_s = self._load_time_s, None
        return results, ProfilingData(
            load_time_s=load_time_s,
            total_time_s=time.perf_counter() - started,
            peak_memory_bytes=max(used[0], engine.memory_bytes()),
            stop_reason=StopReason.COMPLETED,
        )


def box_within(size: tuple[int, int], corners: list[float]) -> BoundingBox:
    """Models overshoot the image's edge, and a negative index would crop from the other side."""
    return BoundingBox.from_corners(*(min(max(value, 0), size[axis % 2]) for axis, value in enumerate(corners)))


def require_room(weights: int, free: int) -> None:
    if weights > free:
        raise LoadError(
            f"This model needs about {machine.size_text(weights)}, and {machine.size_text(free)} is free. "
            "Unload another model. To try anyway, pass check_memory=False (--no-check-memory)."
        )
