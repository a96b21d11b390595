"""Running one image through a vision engine, and timing it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from nbkit.backends.peak import PeakMemory
from nbkit.backends.vision.options import InferOptions
from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.results.profile import ProfilingData
from nbkit.results.vision import BoundingBox, CVResult

if TYPE_CHECKING:
    from PIL.Image import Image

Result = TypeVar("Result")


class Found(NamedTuple):
    results: list[CVResult]
    rotation: int = 0


class VisionEngine(Protocol):
    info: ModelInfo

    def run(self, image: Image, options: InferOptions) -> Found: ...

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

    def infer(self, image: Image, options: InferOptions) -> tuple[Found, ProfilingData]:
        return self._holder.call(lambda engine: self._profiled(engine, image, options))

    def close(self) -> None:
        self._holder.close()

    def _profiled(self, engine: VisionEngine, image: Image, options: InferOptions) -> tuple[Found, ProfilingData]:
        started = time.perf_counter()
        with PeakMemory(engine.memory_bytes) as peak:
            found = engine.run(image, options)
        load_time_s, self._load_time_s = self._load_time_s, None
        return found, ProfilingData(
            load_time_s=load_time_s,
            total_time_s=time.perf_counter() - started,
            peak_memory_bytes=peak.bytes,
            stop_reason=StopReason.COMPLETED,
        )


def box_within(size: tuple[int, int], corners: list[float]) -> BoundingBox:
    """Models overshoot the image's edge, and a negative index would crop from the other side."""
    return BoundingBox.from_corners(*(min(max(value, 0), size[axis % 2]) for axis, value in enumerate(corners)))
