"""What an engine implements to run a vision task on one image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from nbkit.core import machine
from nbkit.core.identity import ModelInfo
from nbkit.results.vision import BoundingBox, CVResult

if TYPE_CHECKING:
    from PIL.Image import Image

SEGMENTATIONS = ("panoptic", "instance", "semantic")


@dataclass(frozen=True, kw_only=True)
class VisionRequest:
    """An upright RGB image and the checked options of `infer`, with the task's defaults filled in."""

    image: Image
    top_k: int | None
    threshold: float
    threshold_given: bool
    """The user set `threshold`, so results that have no confidence must refuse it."""
    segmentation: str | None


class VisionOutput(NamedTuple):
    results: list[CVResult]
    rotation: int = 0
    """The degrees by which the text on a page is turned anticlockwise."""
    notes: tuple[str, ...] = ()


class VisionEngine(Protocol):
    info: ModelInfo

    def run(self, request: VisionRequest) -> VisionOutput: ...

    def memory_bytes(self) -> int:
        """Called from another thread, while `run` goes on."""
        return machine.resident_memory()


def most_confident(results: list[CVResult], top_k: int | None) -> list[CVResult]:
    """The `top_k` most confident results, in their original order."""
    ranked = sorted(range(len(results)), key=lambda index: -(results[index].confidence or 0))
    return [results[index] for index in sorted(ranked[:top_k])]


def box_within(size: tuple[int, int], corners: list[float]) -> BoundingBox:
    """Clips a box to the image. Models overshoot its edge, and a negative index would crop from the other side."""
    return BoundingBox.from_corners(*(min(max(value, 0), size[axis % 2]) for axis, value in enumerate(corners)))
