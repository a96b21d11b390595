"""What a vision model found in one image."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.files import user_path, write_bytes
from nbkit.core.identity import ModelInfo
from nbkit.media.images import open_image
from nbkit.media.reading import read_media
from nbkit.results.codec import NOT_STORED, require_shape
from nbkit.results.display import draw
from nbkit.results.profile import ProfilingData
from nbkit.results.saving import Result

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import NDArray
    from PIL.Image import Image

_FAR = 1e9
_SAVED_AS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


@dataclass(frozen=True)
class BoundingBox:
    """A rectangle, in pixels of the upright image.

    Attributes:
        x: From the image's left edge to the box's.
        y: From the image's top edge to the box's.
        width: The box's width, which is not negative.
        height: The box's height, which is not negative.

    Examples:
        >>> nbkit.BoundingBox(10, 20, 30, 40)
        BoundingBox(x=10.0, y=20.0, width=30.0, height=40.0)
    """

    x: float
    y: float
    width: float
    height: float

    def __post_init__(self) -> None:
        for name, low in (("x", -_FAR), ("y", -_FAR), ("width", 0), ("height", 0)):
            object.__setattr__(self, name, checks.real(f"A box's {name}", getattr(self, name), low, _FAR))

    @classmethod
    def from_corners(cls, left: float, top: float, right: float, bottom: float) -> BoundingBox:
        """Make a box from its edges, in pixels.

        Args:
            left: The x of its left edge.
            top: The y of its top edge.
            right: The x of its right edge.
            bottom: The y of its bottom edge.

        Examples:
            >>> nbkit.BoundingBox.from_corners(10, 20, 40, 60)
            BoundingBox(x=10.0, y=20.0, width=30.0, height=40.0)
        """
        return cls(left, top, right - left, bottom - top)

    @property
    def corners(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom, as PIL's `crop` takes them.

        Examples:
            >>> nbkit.open_image("cat.png").crop(nbkit.BoundingBox(10, 20, 30, 40).corners).size
            (30, 40)
        """
        return self.x, self.y, self.x + self.width, self.y + self.height


@dataclass(frozen=True, eq=False, repr=False)
class CVResult(Result, format="cv-result"):
    """One label, object, segment, line of text or embedding. What the task does not give is `None`.

    A function passed to `nbkit.load` may return these.

    Attributes:
        label: The name of the class.
        class_id: The model's number for that class.
        confidence: From 0 to 1.
        bbox: Where it is in the upright image.
        text: The text that was read.
        mask: A boolean array of shape (height, width), the size of the upright image.
        embedding: A float32 array of shape (dimensions,).

    Examples:
        >>> nbkit.CVResult("cat", confidence=0.9)
        CVResult(label='cat', confidence=0.9)
    """

    label: str | None = None
    _: KW_ONLY
    class_id: int | None = None
    confidence: float | None = None
    bbox: BoundingBox | None = None
    text: str | None = None
    mask: NDArray[np.bool_] | None = None
    embedding: NDArray[np.float32] | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CVResult):
            return NotImplemented
        return all(np.array_equal(getattr(self, each.name), getattr(other, each.name)) for each in fields(self))

    def __repr__(self) -> str:
        known = (
            f"{name}=<{value.dtype} array {value.shape}>" if isinstance(value, np.ndarray) else f"{name}={value!r}"
            for name, value in vars(self).items()
            if value is not None
        )
        return f"CVResult({', '.join(known)})"


@dataclass(frozen=True, kw_only=True, repr=False)
class CVResults(Result, Sequence[CVResult], format="cv-results"):
    """What a vision model found in one image, as a sequence of `CVResult`. `CVModel.infer` returns it.

    A slice is a `CVResults` too. A notebook shows the image with the results drawn on it.

    Attributes:
        task: The model's task, such as `"classify"` or `"ocr"`.
        image: The upright PIL image that boxes and masks refer to.
        model: The `ModelInfo` of the model that ran.
        profile: The time and memory that it took.
        notes: Remarks that are shown with the result.
        rotation: The degrees by which the text that was read is turned anticlockwise in `image`: 0, 90, 180 or 270.

    Examples:
        >>> results = classifier.infer("cat.png", top_k=2)
        >>> len(results), "cat" in results[0].label
        (2, True)
    """

    _found: tuple[CVResult, ...]
    task: str
    image: Image
    model: ModelInfo
    profile: ProfilingData
    notes: tuple[str, ...] = ()
    rotation: int = 0
    _source: str | None = field(default=None, compare=False, metadata=NOT_STORED)
    """The file that the image came from, if that is known."""

    @property
    def text(self) -> str:
        """All the text that was read, a line at a time. Pieces that stand side by side share a line.

        Examples:
            >>> def read(image):
            ...     return [{"text": "Hello", "bbox": (0, 0, 50, 20)}, {"text": "there", "bbox": (60, 0, 50, 20)}]
            >>> nbkit.load(read).infer("page.png").text
            'Hello there'
        """
        text, previous = "", None
        for result in self:
            if result.text is not None:
                box = result.bbox and _as_read(result.bbox, self.rotation)
                text += (" " if _follows(box, previous) else "\n") + result.text
                previous = box
        return text[1:]

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with a row for each result, and the same columns for every task.

        Returns:
            The columns `label`, `class_id`, `confidence`, the box's `x`, `y`, `width` and `height`, `text`, `mask` and
            `embedding`. What the task does not give is missing.

        Examples:
            >>> results = classifier.infer("cat.png", top_k=2)
            >>> results.to_frame()["confidence"].is_monotonic_decreasing
            True
        """
        import pandas as pd

        kinds: dict[str, Any] = {"label": "string", "class_id": "Int64", "confidence": "float64"}
        kinds |= dict.fromkeys(("x", "y", "width", "height"), "float64")
        kinds |= {"text": "string", "mask": object, "embedding": object}
        rows = [vars(result) | (vars(result.bbox) if result.bbox else {}) for result in self]
        return pd.DataFrame({name: pd.Series([row.get(name) for row in rows], dtype=kinds[name]) for name in kinds})

    def annotated(self) -> Image:
        """A copy of the PIL image at its full size, with the masks, boxes and labels drawn on it.

        Examples:
            >>> results = classifier.infer("cat.png", top_k=2)
            >>> results.annotated().size == results.image.size
            True
        """
        return cast("Image", draw(self, "annotated"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the annotated image, these results as data, or a page. The original image is never replaced.

        Args:
            path: A file name that ends in `.png`, `.jpg`, `.jpeg` or `.webp` for the annotated image; in `.json`
                for what `nbkit.open_result` reopens; or in `.html` for a self-contained page.

        Examples:
            >>> results = classifier.infer("cat.png", top_k=2)
            >>> results.save("labelled.png")
            >>> nbkit.open_image("labelled.png").size == results.image.size
            True
        """
        require_other_file(path, self._source)
        if user_path(path).suffix.lower() in (".json", ".html", ".htm"):
            super().save(path)
            return
        kind, file = picture_format(path, " For data, use .json; for a page, .html."), io.BytesIO()
        if self.task == "embed-image":
            raise InputError("An embedding cannot be drawn on its image. Use numpy.save(path, results[0].embedding).")
        try:
            self.annotated().save(file, kind, quality=92)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot save this image as {kind} ({error}). Use .png.") from None
        if not (self._source and Path(self._source).exists()) and self._is_in(path, file.getvalue()):
            raise _original_error(path)
        write_bytes(path, file.getvalue())

    def _check(self) -> None:
        for each in self:
            if each.mask is not None:
                require_shape("a mask", each.mask, self.image.height, self.image.width)
        if self.rotation not in (0, 90, 180, 270):
            raise ValueError("its rotation is not a quarter turn")

    def _is_in(self, path: str | os.PathLike[str], annotated: bytes) -> bool:
        """Whether `path` holds the original. An image from an array or bytes has no file name, so compare pixels."""
        with suppress(ValueError):  # InputError is a ValueError
            data = read_media(Path(os.path.realpath(user_path(path))), "image")
            return data != annotated and open_image(data, max_pixels=self.image.width * self.image.height) == self.image
        return False

    @overload
    def __getitem__(self, index: int) -> CVResult: ...
    @overload
    def __getitem__(self, index: slice) -> CVResults: ...
    def __getitem__(self, index: int | slice) -> CVResult | CVResults:
        return replace(self, _found=self._found[index]) if isinstance(index, slice) else self._found[index]

    def __len__(self) -> int:
        return len(self._found)

    def __repr__(self) -> str:
        return f"<CVResults of {self.model.name}: {self.task}, {len(self)} found>"


def picture_format(path: str | os.PathLike[str], others: str = "") -> str:
    if (kind := _SAVED_AS.get(user_path(path).suffix.lower())) is None:
        cure = f"An annotated image is saved as one of those.{others}"
        raise InputError(f"{path} does not end in .png, .jpg or .webp. {cure}")
    return kind


def require_other_file(path: str | os.PathLike[str], source: str | None) -> None:
    try:
        same = source is not None and Path(os.path.realpath(user_path(path))).samefile(source)
    except (OSError, ValueError):
        return
    if same:
        raise _original_error(path)


def _original_error(path: object) -> InputError:
    return InputError(f"{path} is the original image, which the annotated one would replace. Choose another name.")


def _as_read(box: BoundingBox, rotation: int) -> BoundingBox:
    """The box in the frame in which its text is upright: turned clockwise about the origin."""
    for _ in range(rotation // 90):
        box = BoundingBox(-box.y - box.height, box.x, box.height, box.width)
    return box


def _follows(box: BoundingBox | None, previous: BoundingBox | None) -> bool:
    if box is None or previous is None:
        return False
    return box.x > previous.x and previous.y < box.y + box.height / 2 < previous.y + previous.height
