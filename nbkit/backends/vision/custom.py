"""The user's own function as a vision engine."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.backends.vision.options import InferOptions
from nbkit.backends.vision.runner import Found, Result, VisionEngine
from nbkit.core import checks, machine
from nbkit.core.errors import EngineError, InputError, NbkitError, detached, did_you_mean
from nbkit.core.identity import ModelInfo
from nbkit.results.vision import BoundingBox, CVResult

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_RESULTS = 10_000
_FIELDS = [each.name for each in fields(CVResult)]
_PIPELINE_NAMES = {"score": "confidence", "box": "bbox"}
_PIPELINE_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class InPlace:
    """Runs on the caller's thread, so that prints, breakpoints and interrupts reach the function as usual."""

    def __init__(self, engine: VisionEngine) -> None:
        self._engine: VisionEngine | None = engine
        self._lock = threading.RLock()

    def call(self, function: Callable[[VisionEngine], Result]) -> Result:
        with self._lock:
            if self._engine is None:
                raise NbkitError("This model has been closed. Load it again.")
            return function(self._engine)

    def close(self) -> None:
        self._engine = None


class CustomEngine:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.info = ModelInfo(source=str(getattr(function, "__name__", type(function).__name__)), backend="python")

    def run(self, image: Image, options: InferOptions) -> Found:
        try:
            given = _listed(self._function(image.copy()))
        except Exception as error:
            own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
            doing = f"{self.info.name} failed" + (f" at line {own[0].lineno}" if own else "")
            raise detached(error, EngineError, doing, "It is given one PIL image.") from error
        if len(given) > MAX_RESULTS:
            raise InputError(f"{self.info.name} gave over {MAX_RESULTS:,} results, which is the limit. Return fewer.")
        try:
            return Found(options.kept([_checked(each, image.size) for each in given]))
        except InputError as error:
            raise InputError(f"In what {self.info.name} returned: {error}") from None

    def memory_bytes(self) -> int:
        return machine.resident_memory()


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
