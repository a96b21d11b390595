"""From a segmentation model's outputs to masks, through its own image processor."""

from __future__ import annotations

import inspect
import math
from typing import Any

import numpy as np
from PIL import Image

from nbkit.core import machine
from nbkit.core.errors import InputError
from nbkit.engines.vision import SEGMENTATIONS, VisionRequest
from nbkit.results.vision import BoundingBox

WORKING_PIXELS = 1024 * 1024
"""Post-processing holds a float for each class and pixel, so a larger image's masks are made at this size."""
# The first two are the defaults of transformers' pipeline. Binary maps let instances overlap.
_SETTINGS = {"mask_threshold": 0.5, "overlap_mask_area_threshold": 0.5, "return_binary_maps": True}


def segmentations(processor: Any) -> list[str]:
    return [kind for kind in SEGMENTATIONS if hasattr(processor, f"post_process_{kind}_segmentation")]


def segmentation_kind(processor: Any, request: VisionRequest) -> str:
    offered = segmentations(processor)
    if (kind := request.segmentation or offered[0]) not in offered:
        raise InputError(f"This model has no {kind} segmentation. Use {' or '.join(offered)}.")
    if kind == "semantic" and request.threshold_given:
        raise InputError("Semantic segmentation labels every pixel, so it has no threshold. Leave it out.")
    return kind


def segments(
    processor: Any, outputs: Any, kind: str, request: VisionRequest, *, check_memory: bool
) -> list[dict[str, Any]]:
    """The fields of each result: the most confident first, or the largest where there is no confidence."""
    size = request.image.size
    scale = min(1.0, math.sqrt(WORKING_PIXELS / math.prod(size)))
    process = getattr(processor, f"post_process_{kind}_segmentation")
    settings = {**_SETTINGS, "threshold": request.threshold, "label_ids_to_fuse": set()}
    settings = {name: settings[name] for name in settings.keys() & inspect.signature(process).parameters}
    processed = process(outputs, target_sizes=[tuple(round(side * scale) for side in size[::-1])], **settings)[0]
    found = (_classes(processed.numpy()) if kind == "semantic" else _instances(processed))[: request.top_k]
    if check_memory and (needed := len(found) * math.prod(size)) > (free := machine.available_memory()):
        raise InputError(
            f"{len(found)} masks of this image need {machine.size_text(needed)}, and {machine.size_text(free)} is "
            "free. Scale it down, or pass top_k."
        )
    for fields in found:
        if scale < 1:
            fields["mask"] = np.asarray(Image.fromarray(fields["mask"]).resize(size, Image.Resampling.NEAREST)) != 0
        fields["bbox"] = _box_around(fields["mask"])
    return found


def _classes(labels: Any) -> list[dict[str, Any]]:
    ids, areas = np.unique(labels, return_counts=True)
    return [{"class_id": int(each), "mask": labels == each} for each in ids[np.argsort(-areas, kind="stable")]]


def _instances(processed: dict[str, Any]) -> list[dict[str, Any]]:
    if not processed["segments_info"]:
        return []
    maps = processed["segmentation"].numpy()
    found = [
        {
            "class_id": int(segment["label_id"]),
            "confidence": float(segment["score"]),
            "mask": maps[index] != 0 if maps.ndim == 3 else maps == segment["id"],
        }
        for index, segment in enumerate(processed["segments_info"])
    ]
    return sorted((fields for fields in found if fields["mask"].any()), key=lambda fields: -fields["confidence"])


def _box_around(mask: Any) -> BoundingBox:
    columns, rows = (np.flatnonzero(mask.any(axis=axis)) for axis in (0, 1))
    return BoundingBox.from_corners(columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)
