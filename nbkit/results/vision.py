"""What a vision model found in one image."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.files import user_path, write_bytes
from nbkit.core.identity import ModelInfo
from nbkit.core.images import open_image
from nbkit.core.media import read_media
from nbkit.results.profile import ProfilingData

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import NDArray
    from PIL.Image import Image

_FAR = 1e9
_SAVED_AS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


@dataclass(frozen=True)
class BoundingBox:
    """In pixels of the upright image, from its top left corner."""

    x: float
    y: float
    width: float
    height: float

    def __post_init__(self) -> None:
        for name, low in (("x", -_FAR), ("y", -_FAR), ("width", 0), ("height", 0)):
            object.__setattr__(self, name, checks.real(f"A box's {name}", getattr(self, name), low, _FAR))

    @classmethod
    def from_corners(cls, left: float, top: float, right: float, bottom: float) -> BoundingBox:
        return cls(left, top, right - left, bottom - top)

    @property
    def corners(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom, as PIL's `crop` takes them."""
        return self.x, self.y, self.x + self.width, self.y + self.height


@dataclass(frozen=True, eq=False, repr=False)
class CVResult:
    """One label, object, segment, line of text or embedding. What the task does not give is `None`."""

    label: str | None = None
    _: KW_ONLY
    class_id: int | None = None
    confidence: float | None = None
    bbox: BoundingBox | None = None
    text: str | None = None
    mask: NDArray[np.bool_] | None = None
    """Of the upright image's height and width."""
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
class CVResults(Sequence[CVResult]):
    """A sequence of `CVResult`, with the upright `image` that they refer to."""

    _found: tuple[CVResult, ...]
    task: str
    image: Image
    model: ModelInfo
    profile: ProfilingData
    notes: tuple[str, ...] = ()
    """Remarks that are shown with the result."""
    rotation: int = 0
    """The degrees by which the text that was read is turned anticlockwise in `image`: 0, 90, 180 or 270."""
    _source: str | None = field(default=None, compare=False)
    """The file that the image came from, if that is known."""

    @property
    def text(self) -> str:
        """All the text that was read. Pieces that stand side by side share a line."""
        text, previous = "", None
        for result in self:
            if result.text is not None:
                box = result.bbox and _as_read(result.bbox, self.rotation)
                text += (" " if _follows(box, previous) else "\n") + result.text
                previous = box
        return text[1:]

    def to_frame(self) -> pd.DataFrame:
        """One row a result, with the same columns for every task."""
        import pandas as pd

        kinds: dict[str, Any] = {"label": "string", "class_id": "Int64", "confidence": "float64"}
        kinds |= dict.fromkeys(("x", "y", "width", "height"), "float64")
        kinds |= {"text": "string", "mask": object, "embedding": object}
        rows = [vars(result) | (vars(result.bbox) if result.bbox else {}) for result in self]
        return pd.DataFrame({name: pd.Series([row.get(name) for row in rows], dtype=kinds[name]) for name in kinds})

    def annotated(self) -> Image:
        """A copy of the image at its full size, with the masks, boxes and labels drawn on it."""
        from nbkit.results.views.annotating import annotated

        return annotated(self.image, self, self.image.size, captions=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the annotated image, as PNG, JPEG or WebP. The original is never replaced."""
        kind, file = picture_format(path), io.BytesIO()
        require_other_file(path, self._source)
        if self.task == "embed-image":
            raise InputError("An embedding cannot be drawn on its image. Use numpy.save(path, results[0].embedding).")
        try:
            self.annotated().save(file, kind, quality=92)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot save this image as {kind} ({error}). Use .png.") from None
        if not (self._source and Path(self._source).exists()) and self._is_in(path, file.getvalue()):
            raise _original_error(path)
        write_bytes(path, file.getvalue())

    def _is_in(self, path: str | os.PathLike[str], annotated: bytes) -> bool:
        """An array or bytes do not say which file they came from, so its pixels must."""
        with suppress(ValueError):  # which an InputError is
            data = read_media(Path(os.path.realpath(user_path(path))), "image")
            return data != annotated and open_image(data, max_pixels=self.image.width * self.image.height) == self.image
        return False

    @overload
    def __getitem__(self, index: int) -> CVResult: ...
    @overload
    def __getitem__(self, index: slice) -> CVResults: ...
    def __getitem__(self, index: int | slice) -> CVResult | CVResults:
        return replace(self, _found=self._found[index]) if isinstance(index, slice) else self._found[index]

    def __iter__(self) -> Iterator[CVResult]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def __repr__(self) -> str:
        return f"<CVResults of {self.model.name}: {self.task}, {len(self)} found>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from nbkit.results.views.findings import findings_view

        return findings_view(self)._repr_mimebundle_()


def picture_format(path: str | os.PathLike[str]) -> str:
    if (kind := _SAVED_AS.get(user_path(path).suffix.lower())) is None:
        raise InputError(f"{path} does not end in .png, .jpg or .webp. An annotated image is saved as one of those.")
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
    """Turned clockwise about the origin."""
    for _ in range(rotation // 90):
        box = BoundingBox(-box.y - box.height, box.x, box.height, box.width)
    return box


def _follows(box: BoundingBox | None, previous: BoundingBox | None) -> bool:
    if box is None or previous is None:
        return False
    return box.x > previous.x and previous.y < box.y + box.height / 2 < previous.y + previous.height
