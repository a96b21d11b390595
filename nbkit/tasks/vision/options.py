"""What one call of `infer` may ask for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkit.core.errors import InputError
from nbkit.core.options import Options, option
from nbkit.engines.vision import SEGMENTATIONS, VisionRequest

TOP_LABELS = 5
THRESHOLDS = {"detect": 0.5, "segment": 0.9, "ocr": 0.5}
"""The defaults of transformers' pipelines and of rapidocr."""
_LISTED_THRESHOLDS = ", ".join(f"{task} {threshold}" for task, threshold in THRESHOLDS.items())


@dataclass(frozen=True, kw_only=True)
class InferOptions(Options):
    top_k: int | None = option(
        None, f"Keep this many of the most confident results (classify {TOP_LABELS}).", bounds=(1,), metavar="K"
    )
    threshold: float | None = option(
        None, f"The least confidence that is kept ({_LISTED_THRESHOLDS}).", bounds=(0, 1), metavar="P"
    )
    segmentation: str | None = option(
        None,
        "The kind of masks: panoptic, instance or semantic. Without it, the first of these that the model has.",
        one_of=SEGMENTATIONS,
        metavar="KIND",
    )

    def require_fit(self, task: str) -> None:
        unfit = {"segment": (), "embed-image": tuple(vars(self))}.get(task, ("segmentation",))
        for name in unfit:
            if getattr(self, name) is not None:
                raise InputError(f"The task {task} has no {name}. Leave it out.")

    def request(self, task: str, image: Any) -> VisionRequest:
        return VisionRequest(
            image=image,
            top_k=self.top_k or (TOP_LABELS if task == "classify" and self.threshold is None else None),
            threshold=THRESHOLDS.get(task, 0.0) if self.threshold is None else self.threshold,
            threshold_given=self.threshold is not None,
            segmentation=self.segmentation,
        )
