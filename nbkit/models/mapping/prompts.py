"""The prompt of each row of a frame."""

from __future__ import annotations

import io
import itertools
import mimetypes
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from nbkit.core import placeholders
from nbkit.core.errors import InputError, NbkitError, did_you_mean
from nbkit.core.messages import is_image
from nbkit.core.placeholders import Placeholder
from nbkit.core.tables.kinds import table_of
from nbkit.core.tables.reading import Stored, file_in, is_column, is_stored_file
from nbkit.media import reading, video
from nbkit.media.images import open_image
from nbkit.media.parts import MAX_MEDIA, Opened, PartReader
from nbkit.models.mapping.cells import CellWriter
from nbkit.models.mapping.template import Picture, Piece, Template, TemplateLike, Turn, last_user_content

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image

_PICTURES = ("Image", "Video")  # among a dataset's features


class ImageFile(NamedTuple):
    """A picture that has been read but not decoded, so it is cheap to identify and to send."""

    name: str
    data: bytes


Parts: TypeAlias = "list[str | ImageFile | Image | Turn]"
"""A row's text and images. In chat messages, each message's follow its `Turn`."""


def decoded(image: ImageFile | Image, max_pixels: int | None) -> Image:
    if not isinstance(image, ImageFile):
        return image
    try:
        return open_image(image.data, max_pixels=max_pixels)
    except InputError as error:
        raise InputError(str(error).replace("the image", image.name, 1)) from None


class _Slot(NamedTuple):
    """The place of a column in the template."""

    placeholder: Placeholder
    cells: Any
    writer: CellWriter
    pictures: bool
    """It is named as a column of images, or has one in it. Then a string in it is a path or a URL."""


class RowPrompts:
    """A template bound to a frame. What is wrong for every row is refused here, and what is wrong for one by `parts`.

    `images` are columns, or images for every row. A name that is no column is looked for in `variables`, if given.
    """

    def __init__(
        self,
        frame: Any,
        template: TemplateLike,
        reader: PartReader,
        *,
        images: Any = None,
        variables: Mapping[str, Any] | None = None,
        literal: bool = False,
    ) -> None:
        self._table, self.template = table_of(frame), Template.of(template)
        self.index = self._table.index
        self._reader = reader
        # An empty list lacks no column.
        self._names = self._table.names or ([] if len(self._table) else list(dict.fromkeys(self.template.columns(()))))
        listed = [] if images is None else list(images) if isinstance(images, (list, tuple)) else [images]
        named = [str(each) for each in listed if self._is_column(each)]
        pieces = [each for piece in self.template.pieces for each in self._split(piece, literal)]
        self._pieces = [self._bound(piece, named, variables) for piece in pieces]
        placed = {piece.placeholder.name for piece in self._pieces if isinstance(piece, _Slot)}
        unplaced: list[Parts | _Slot] = []
        for each in listed:
            if not self._is_column(each):
                unplaced.append(self._shared_images(each))
            elif str(each) not in placed:
                unplaced.append(self._slot(Placeholder(str(each), str(each), ""), pictures=True))
        start = last_user_content(pieces).start
        self._pieces[start:start] = unplaced
        self._slots = [piece for piece in self._pieces if isinstance(piece, _Slot)]
        if any(slot.pictures for slot in self._slots):
            reader.require("image")
        self.hints = self._hints("" if literal else "\n".join(self.template.texts), variables or {})

    def __len__(self) -> int:
        return len(self.index)

    def parts(self, position: int) -> Parts:
        """One row's text and images, in order, with no two texts side by side."""
        return self._joined(self._pieces, position)

    def question(self, position: int) -> Parts:
        """Like `parts`, but of chat messages only the last user's and those that name a column, as paragraphs."""
        messages: list[list[Parts | _Slot]] = [[]]
        last_user = 0
        for piece in self._pieces:
            if isinstance(piece, list) and piece and isinstance(turn := piece[0], Turn):
                messages.append([])
                last_user = len(messages) - 1 if turn.fields["role"] == "user" else last_user
            else:
                messages[-1].append(piece)
        own = [each for each in messages[:last_user] if any(isinstance(piece, _Slot) for piece in each)]
        before: list[Parts | _Slot] = []
        for each in own:
            before += [*each, ["\n\n"]]
        return self._joined([*before, *messages[last_user]], position)

    def _joined(self, pieces: Iterable[Parts | _Slot], position: int) -> Parts:
        filled = (self._filled(piece, position) if isinstance(piece, _Slot) else piece for piece in pieces)
        groups = itertools.groupby(itertools.chain.from_iterable(filled), lambda part: isinstance(part, str))
        return [part for is_text, group in groups for part in (placeholders.as_parts(group) if is_text else group)]

    def images(self, position: int, most: int = 1) -> list[Image]:
        """The first images that one row puts into the template, for display. One that cannot be read ends the list."""
        images = []
        with suppress(NbkitError):
            parts = (part for slot in self._slots for part in self._filled(slot, position))
            for part in itertools.islice((part for part in parts if not isinstance(part, (str, Turn))), most):
                images.append(decoded(part, self._reader.max_pixels))
        return images

    def texts(self, position: int) -> list[str]:
        """The texts that one row puts into the template, for display. An image is its name. It never fails."""
        texts = []
        for slot in self._slots:
            with suppress(InputError):
                value = self._value(slot, position)
                if not slot.pictures and not _is_images(value):
                    texts += _as_text(slot, value)
                elif isinstance(value, (str, os.PathLike)):
                    texts.append(re.split(r"[/\\]", reading.name_of(value, "image"))[-1])
        return texts

    def _is_column(self, name: object) -> bool:
        return isinstance(name, (str, int)) and str(name) in self._names

    def _split(self, piece: Piece, literal: bool) -> Sequence[Piece | Placeholder]:
        return placeholders.split(piece, self._names) if isinstance(piece, str) and not literal else [piece]

    def _bound(
        self, piece: Piece | Placeholder, images: list[str], variables: Mapping[str, Any] | None
    ) -> Parts | _Slot:
        if isinstance(piece, (str, Turn)):
            return [piece]
        if isinstance(piece, Picture):
            return self._picture(piece.source)
        if piece.name in self._names:
            return self._slot(piece, pictures=piece.name in images)
        if variables is None or piece.name not in variables:
            raise self._no_column(piece.text, piece.name, "column" if variables is None else "column or variable")
        value = piece.value(variables)
        with _naming_errors(piece):
            parts = placeholders.as_parts([placeholders.filled_in(value)])
        return [part if isinstance(part, str) else self._opened(part)[0] for part in parts]

    def _picture(self, source: Any) -> Parts | _Slot:
        """An image part names a column, whose strings are then paths or URLs, or holds an image for every row."""
        pieces = placeholders.split(source, self._names) if isinstance(source, str) else []
        if not (found := next((each for each in pieces if isinstance(each, Placeholder)), None)):
            if isinstance(source, str) and source in self._names:
                raise InputError(f"An image part names its column in braces. Write {{{{{source}}}}}.")
            return self._shared_images(source)
        if len(pieces) > 1:
            raise InputError(f"An image part takes {found.text} alone. Put each row's whole path or URL in a column.")
        if found.name not in self._names:
            raise self._no_column(found.text, found.name, "column")
        return self._slot(found, pictures=True)

    def _slot(self, placeholder: Placeholder, *, pictures: bool) -> _Slot:
        if self._names.count(placeholder.name) > 1:
            raise InputError(f"The frame has several columns called {placeholder.name}. Rename or drop all but one.")
        column = self._table.column(placeholder.name)
        if not placeholder.steps and (kind := _stored_kind(column)) not in (None, "dict", *_PICTURES):
            cure = "Transcribe it first." if kind == "Audio" else "Turn it into one of those first."
            raise InputError(f"{placeholder.name} is a column of {kind}, and a template takes text and images. {cure}")
        pictures = pictures or (not placeholder.steps and _column_has_images(column))
        return _Slot(placeholder, column.array, CellWriter(column, placeholder), pictures)

    def _shared_images(self, source: Any) -> Parts:
        if isinstance(source, str) and not reading.is_url(source) and not set(source) & set("./\\"):
            raise self._no_column(f"The image {source}", source, "column")
        if hasattr(source, "iloc") or is_column(source):
            raise InputError("images takes the name of a column, not the column itself. Pass its name.")
        return self._opened(source)

    def _no_column(self, typed: str, name: str, kind: str) -> InputError:
        columns = ", ".join(self._names[:20]) + (", …" if len(self._names) > 20 else "")
        return InputError(f"{typed} names no {kind}.{did_you_mean(name, self._names)} The columns are: {columns}.")

    def _value(self, slot: _Slot, position: int) -> Any:
        name, value = slot.placeholder.name, slot.cells[position]
        value = value.read() if isinstance(value, Stored) else value
        if _is_missing(value) or _is_missing(value := slot.placeholder.value({name: value})):
            raise InputError(f"{name}{slot.placeholder.steps} is missing in this row. Fill it in, or drop the row.")
        return value

    def _filled(self, slot: _Slot, position: int) -> Parts:
        name, value = slot.placeholder.name, self._value(slot, position)
        if not slot.pictures and not _is_images(value):
            return list(_as_text(slot, value))
        if len(sources := _listed(value)) > MAX_MEDIA:
            raise InputError(f"The limit is {MAX_MEDIA} images in one prompt, and {name} has more. Send fewer.")
        is_video = isinstance(cell := slot.cells[position], Stored) and cell.kind == "Video"
        return [part for source in sources for part in self._read(source, name, is_video)]

    def _read(self, source: Any, column: str, is_video: bool) -> Parts:
        if is_stored_file(source):
            if source["bytes"] and (is_video or _kind_by_name(source["path"]) == "video"):
                frames = video.open_video(source["bytes"], max_pixels=self._reader.max_pixels)
                return self._opened([Opened(frame) for frame in frames])
            source = file_in(source)
        if not reading.is_encoded(source) or _kind_by_name(source) == "video":
            return self._opened([source])
        return [ImageFile(reading.name_of(source, f"picture in {column}"), reading.read_media(source, "image"))]

    def _opened(self, source: Any) -> Parts:
        """With a new reader, since one counts all that it has read towards the limits of a single prompt."""
        return [part["image"] for part in PartReader(self._reader.require, self._reader.max_pixels).images(source)]

    def _hints(self, template: str, variables: Mapping[str, Any]) -> list[str]:
        if hint := placeholders.hint(template, dict.fromkeys(self._names)):
            return [hint.replace("the variable", "the column").replace("a variable", "a column")]
        if hint := placeholders.hint(template, variables):
            return [hint]
        if not self._slots:
            return ["The template names no column, so every row has the same prompt. Write one as {{column}}."]
        for slot in self._slots:
            if not slot.pictures and isinstance(first := _first(slot.cells), str) and _kind_by_name(first) == "image":
                name = slot.placeholder.name
                return [f'{name} was sent as text. To send its images, add images="{name}" (--image {name}).']
        return []


def shows_pictures(frame: Any, template: str) -> bool:
    """Whether the template names a column that holds images."""
    pieces = placeholders.split(template, (table := table_of(frame)).names)
    whole = {piece.name for piece in pieces if isinstance(piece, Placeholder) and not piece.steps}
    return any(_column_has_images(table.column(name)) for name in table.names if name in whole)


def _as_text(slot: _Slot, value: object) -> list[str]:
    with _naming_errors(slot.placeholder):
        return placeholders.as_parts([placeholders.filled_in(slot.writer.plain(value))])


@contextmanager
def _naming_errors(placeholder: Placeholder) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a value's own str may raise anything
        cause = traceback.format_exception_only(error)[0].strip()[:200].rstrip(".")
        raise InputError(f"{placeholder.text} cannot be written as text ({cause}). Put text in its place.") from None


def _column_has_images(column: pd.Series[Any]) -> bool:
    if kind := _stored_kind(column):
        return kind in _PICTURES
    return column.dtype == object and any(_is_images(cell) for cell in column if not isinstance(cell, str))


def _stored_kind(column: pd.Series[Any]) -> str | None:
    return first.kind if column.dtype == object and isinstance(first := _first(column.array), Stored) else None


def _is_missing(value: Any) -> bool:
    import pandas as pd

    return pd.api.types.is_scalar(value) and bool(pd.isna(value))


def _first(cells: Any) -> object:
    return next((cell for cell in cells if not _is_missing(cell)), None)


def _listed(value: Any) -> list[Any]:
    """Parquet gives a list back as an array of objects."""
    several = isinstance(value, (list, tuple)) or (
        hasattr(type(value), "ndim") and value.ndim == 1 and value.dtype == object  # a cell's __getattr__ may raise
    )
    return list(value) if several else [value]


def _is_images(value: object) -> bool:
    """A string is never taken for an image: text from a table must not make nbkit open a file or an address."""
    sources = _listed(value)
    return bool(sources) and all(
        is_image(each)
        or is_stored_file(each)
        or isinstance(each, (bytes, io.BytesIO))
        or (isinstance(each, os.PathLike) and _kind_by_name(each) in ("image", "video"))
        for each in sources
    )


def _kind_by_name(source: object) -> str:
    name = reading.name_of(source, "").lower()
    kind = "image/" if name.endswith((".webp", ".avif")) else mimetypes.guess_type("a" + name[-8:])[0]
    return (kind or "").partition("/")[0]
