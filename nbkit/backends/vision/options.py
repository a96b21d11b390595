"""What one call of `infer` may ask for."""

from __future__ import annotations

from dataclasses import dataclass

from nbkit.core import checks
from nbkit.core.config import Validated
from nbkit.core.errors import InputError
from nbkit.results.vision import CVResult

SEGMENTATIONS = ("panoptic", "instance", "semantic")
TOP_LABELS = 5
THRESHOLDS = {"detect": 0.5, "segment": 0.9, "ocr": 0.5}
"""The defaults of transformers' pipelines and of rapidocr."""


@dataclass(frozen=True, kw_only=True)
class InferOptions(Validated):
    top_k: int | None = None
    threshold: float | None = None
    segmentation: str | None = None

    def __post_init__(self) -> None:
        self._check_if_set("top_k", checks.whole, 1)
        self._check_if_set("threshold", checks.real, 0, 1)
        if self.segmentation is not None and self.segmentation not in SEGMENTATIONS:
            checks.refuse("segmentation", "panoptic, instance or semantic", self.segmentation)

    def require_fit(self, task: str) -> None:
        unfit = {"segment": (), "embed-image": tuple(vars(self))}.get(task, ("segmentation",))
        for name in unfit:
            if getattr(self, name) is not None:
                raise InputError(f"The task {task} has no {name}. Leave it out.")

    def threshold_for(self, task: str) -> float:
        return THRESHOLDS.get(task, 0.0) if self.threshold is None else self.threshold

    def kept(self, results: list[CVResult]) -> list[CVResult]:
        """The surest `top_k` of those that reach `threshold`, in the order they came."""
        if self.threshold is not None:
            if any(result.confidence is None for result in results):
                raise InputError("These results have no confidence, so threshold cannot apply. Leave it out.")
            results = [result for result in results if (result.confidence or 0) >= self.threshold]
        surest = sorted(range(len(results)), key=lambda index: -(results[index].confidence or 0))
        return [results[index] for index in sorted(surest[: self.top_k])]
