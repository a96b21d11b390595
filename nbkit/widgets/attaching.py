"""The images that are uploaded to the playground."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from nbkit.core.errors import InputError
from nbkit.core.images import open_image
from nbkit.core.media import MAX_BYTES

if TYPE_CHECKING:
    from PIL.Image import Image


class Attachment(NamedTuple):
    name: str
    image: Image


class Upload:
    """A file comes in pieces, since Jupyter's server drops the connection at a message of 10 MB."""

    def __init__(self) -> None:
        self._data = bytearray()

    def take(self, message: Mapping[str, Any], piece: bytes, max_pixels: int | None) -> Attachment | None:
        """The image, once this was its last piece."""
        name, size = message["name"], message["size"]
        if size > MAX_BYTES:
            raise InputError(f"{name}: The limit is {MAX_BYTES:,} bytes, and it has {size:,}. Scale it down.")
        self._data[message["start"] :] = piece
        if len(self._data) < size:
            return None
        data, self._data = self._data, bytearray()
        try:
            return Attachment(name, open_image(data, max_pixels=max_pixels))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
