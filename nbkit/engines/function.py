"""The engine of the task "custom": the user's own function, which finds things in an image."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from nbkit.core import checks
from nbkit.core.errors import EngineError, InputError, detached, did_you_mean
from nbkit.core.identity import ModelInfo
from nbkit.engines.spec import EngineSpec, Opener
from nbkit.engines.vision import VisionEngine, VisionOutput, VisionRequest, most_confident
from nbkit.results.vision import BoundingBox, CVResult

MAX_RESULTS = 10_000
_FIELDS = [each.name for each in fields(CVResult)]
_PIPELINE_NAMES = {"score": "confidence", "box": "bbox"}
_PIPELINE_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class FunctionEngine(VisionEngine):
    def __init__(self, function: object) -> None:
        if not callable(function):
            checks.refuse("The source of a custom task", "a function that takes a PIL image", function)
        self._function = function
        self.info = ModelInfo(source=str(getattr(function, "__name__", type(function).__name__)), backend="python")

    def run(self, request: VisionRequest) -> VisionOutput:
        try:
            given = _listed(self._function(request.image.copy()))
        except Exception as error:
            own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
            doing = f"{self.info.name} failed" + (f" at line {own[0].lineno}" if own else "")
            raise detached(error, EngineError, doing, "It is given one PIL image.") from error
        if len(given) > MAX_RESULTS:
            raise InputError(f"{self.info.name} gave over {MAX_RESULTS:,} results, which is the limit. Return fewer.")
        try:
            results = [_checked(each, request.image.size) for each in given]
            if request.threshold_given and any(result.confidence is None for result in results):
                raise InputError("These results have no confidence, so threshold cannot apply. Leave it out.")
        except InputError as error:
            raise InputError(f"In what {self.info.name} returned: {error}") from None
        results = [result for result in results if (result.confidence or 0) >= request.threshold]
        return VisionOutput(most_confident(results, request.top_k))


def _listed(given: object) -> list[object]:
    if given is None:
        return []
    if isinstance(given, (Sequence, Iterator)) and not isinstance(given, (str, bytes)):
        return list(islice(given, MAX_RESULTS + 1))
    return [given]


def _checked(given: object, size: tuple[int, int]) -> CVResult:
    """A copy in plain types, whatever library made the values."""
    if isinstance(given, (str, CVResult)):
        given = {"label": given} if isinstance(given, str) else vars(given)
    if not isinstance(given, Mapping):
        checks.refuse("A result", "a CVResult, a dict of its fields or a label", given)
    values = {_PIPELINE_NAMES.get(name, str(name)): value for name, value in given.items() if value is not None}
    for name in values:
        if name not in _FIELDS:
            hint = did_you_mean(name, _FIELDS) or f" The fields are {', '.join(_FIELDS)}."
            raise InputError(f"A result has no field {name[:60]}.{hint}")
    readers: dict[str, Callable[[Any], Any]] = {
        "label": lambda value: checks.text("label", value),
        "text": lambda value: checks.text("text", value),
        "class_id": lambda value: checks.whole("class_id", _number(value), 0, 2**63 - 1),
        "confidence": lambda value: checks.real("confidence", _number(value), 0, 1),
        "bbox": _box,
        "mask": lambda value: _mask(value, size),
        "embedding": _embedding,
    }
    return CVResult(**{name: readers[name](value) for name, value in values.items()})


def _number(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) in ((), (1,)) else value


def _array(name: str, value: Any) -> Any:
    if hasattr(value, "detach"):  # a tensor, perhaps on a GPU or in bfloat16
        value = value.detach().cpu().float().numpy()
    array = None
    with suppress(ValueError):  # ragged
        array = np.asarray(value)
    if array is None or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        checks.refuse(name, "an array of finite numbers", value)
    return array


def _box(value: Any) -> BoundingBox:
    if isinstance(value, BoundingBox):
        return value
    if isinstance(value, Mapping) and value.keys() == set(_PIPELINE_CORNERS):
        return BoundingBox.from_corners(*_array("bbox", [value[name] for name in _PIPELINE_CORNERS]).tolist())
    if (numbers := _array("bbox", value)).shape != (4,):
        checks.refuse("bbox", "a BoundingBox or (x, y, width, height)", value)
    return BoundingBox(*numbers.tolist())


def _mask(value: Any, size: tuple[int, int]) -> Any:
    mask = _array("mask", value)
    if mask.shape != size[::-1]:
        raise InputError(f"A mask has the shape {mask.shape}, and the upright image has {size[::-1]}. Resize it.")
    if not ((mask == 0) | (mask == 1) | (mask == 255)).all():
        raise InputError("A mask has values other than on and off. Compare it with a threshold, as in mask > 0.5.")
    return mask != 0


def _embedding(value: Any) -> Any:
    vector = _array("embedding", value)
    if not vector.size or vector.size != max(vector.shape, default=1):
        raise InputError(f"An embedding has the shape {vector.shape}. Return one vector a result.")
    return vector.astype(np.float32).ravel()


_OPENER: Opener[Any] = Opener(lambda source, config: partial(FunctionEngine, source.model))
SPEC = EngineSpec(name="python", sources=(), vision=_OPENER, vision_tasks=("custom",))
