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
CLASS_LOGITS, MASK_LOGITS = ("logits", "class_queries_logits"), ("pred_masks", "masks_queries_logits")
_NOTED_OVERFLOW = 0.2  # of the image


def kinds(processor: Any) -> list[str]:
    """EoMT's processor tiles an image or pads it. It joins tiles only for semantic masks, and unpads only others."""
    offered = [kind for kind in SEGMENTATIONS if hasattr(processor, f"post_process_{kind}_segmentation")]
    if hasattr(processor, "do_split_image") and (processor.do_split_image or processor.do_pad):
        return [kind for kind in offered if (kind == "semantic") == bool(processor.do_split_image)]
    return offered


def chosen_kind(processor: Any, request: VisionRequest) -> str:
    offered = kinds(processor)
    if (kind := request.segmentation or offered[0]) not in offered:
        raise InputError(f"This model has no {kind} segmentation. Use {' or '.join(offered)}.")
    if kind == "semantic" and request.threshold_given:
        raise InputError("Semantic segmentation labels every pixel, so it has no threshold. Leave it out.")
    return kind


def whole_image(processor: Any, image: Image.Image) -> Any:
    """The model's inputs. Masks are stretched over the whole image, so where a processor would crop, it resizes."""
    uncropped = {}
    if getattr(processor, "do_center_crop", False):
        size = {side: processor.crop_size[side] for side in ("height", "width")}
        uncropped = {"do_center_crop": False, "do_resize": True, "size": size}
    if getattr(processor, "do_split_image", False):  # the tiles' places are worked out again from the masks' size
        image = image.resize(_working_size(image.size), Image.Resampling.LANCZOS)
    return processor(images=[image], return_tensors="pt", **uncropped)


def cut_padding(outputs: Any, inputs: Any) -> None:
    """A processor's `pad_size` adds to the right and below, which its post-processing takes for part of the image."""
    if (real := inputs.get("pixel_mask")) is None:
        return
    down, across = (float(edge.float().mean()) for edge in (real[0, :, 0], real[0, 0]))
    for name in outputs.keys() & MASK_LOGITS:
        height, width = outputs[name].shape[-2:]
        outputs[name] = outputs[name][..., : max(1, round(height * down)), : max(1, round(width * across))]


def overflow_notes(
    processor: Any, outputs: Any, kind: str, threshold: float, found: list[dict[str, Any]]
) -> tuple[str, ...]:
    """DETR's and MaskFormer's post-processing gives each pixel to the likeliest segment, however unlikely that is."""
    keeps_own_masks = "return_binary_maps" in _parameters(processor, "instance")
    shares_out = "label_ids_to_fuse" in _parameters(processor, "panoptic")
    if not (found and shares_out) or kind == "semantic" or (kind == "instance" and keeps_own_masks):
        return ()
    classes, masks = (outputs[min(outputs.keys() & names)][0] for names in (CLASS_LOGITS, MASK_LOGITS))
    scores, labels = classes.softmax(-1).max(-1)
    kept = (scores > threshold) & (labels != classes.shape[-1] - 1)  # the last class is "no object"
    unclaimed = (masks[kept] < 0).all(0).numpy()
    sides = zip(found[0]["mask"].shape, unclaimed.shape, strict=True)
    grid = np.ix_(*(np.linspace(0, side - 1, count, dtype=int) for side, count in sides))
    if (share := (unclaimed & np.any([fields["mask"][grid] for fields in found], 0)).mean()) < _NOTED_OVERFLOW:
        return ()
    cure = "Lower threshold" + (", or use instance segmentation." if keeps_own_masks else ".")
    return (
        f"The masks may be too large: in {share:.0%} of the image, they cover pixels where the model sees none of "
        f"these segments. {cure}",
    )


def segments(
    processor: Any, outputs: Any, kind: str, request: VisionRequest, *, check_memory: bool
) -> list[dict[str, Any]]:
    """The fields of each result: the most confident first, or the largest where there is no confidence."""
    size, working = request.image.size, _working_size(request.image.size)
    process = getattr(processor, f"post_process_{kind}_segmentation")
    settings = {**_SETTINGS, "threshold": request.threshold, "label_ids_to_fuse": set()}
    settings = {name: settings[name] for name in settings.keys() & _parameters(processor, kind)}
    processed = process(outputs, target_sizes=[working[::-1]], **settings)[0]
    found = (_classes(processed.numpy()) if kind == "semantic" else _instances(processed))[: request.top_k]
    if check_memory and (needed := len(found) * math.prod(size)) > (free := machine.available_memory()):
        raise InputError(
            f"{len(found)} masks of this image need {machine.size_text(needed)}, and {machine.size_text(free)} is "
            "free. Scale it down, or pass top_k."
        )
    for fields in found:
        if working != size:
            fields["mask"] = np.asarray(Image.fromarray(fields["mask"]).resize(size, Image.Resampling.NEAREST)) != 0
        fields["bbox"] = _box_around(fields["mask"])
    return found


def _parameters(processor: Any, kind: str) -> set[str]:
    process = getattr(processor, f"post_process_{kind}_segmentation", None)
    return set(inspect.signature(process).parameters) if process else set()


def _working_size(size: tuple[int, int]) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(WORKING_PIXELS / math.prod(size)))
    return round(size[0] * scale), round(size[1] * scale)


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
