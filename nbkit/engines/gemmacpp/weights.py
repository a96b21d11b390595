"""Finding a .sbs file, and reading its directory for what gemma.cpp's Python module does not tell."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from pathlib import Path

from nbkit.core.errors import LoadError
from nbkit.sources.source import Source
from nbkit.sources.weights import refuse_pointer

_MAGIC = b"SBS\n"
_HEADER = struct.Struct("<4sIQ")  # the magic, the number of blobs and the file's size
_ENTRY_BYTES = 16  # a blob has two: its name, and its offset and size
_MAX_BLOBS = 16 * 1024
_PATCH_SIDE = 14


@dataclass(frozen=True)
class Weights:
    path: Path
    blob_sizes: dict[str, int]
    """Empty if the format is unknown. gemma.cpp then says what is wrong."""

    def tokenizer_path(self) -> str:
        """Empty if the weights hold their tokenizer, which a file beside them would override."""
        if self.blob_sizes.get("tokenizer", 0) > len("unavailable"):
            return ""
        beside = [*self.path.parent.glob("*.spm"), *self.path.parent.glob("*tokenizer.model")]
        if self.blob_sizes and not beside:
            raise LoadError(f"{self.path.name} holds no tokenizer. Put the model's .spm file beside it.")
        return str(beside[0]) if beside else ""

    @property
    def image_side(self) -> int | None:
        """The size at which a PaliGemma reads images. The module cannot give Gemma 3 an image."""
        positions, width = self._size("img_pos_emb"), self._size("img_emb_bias")
        if not (positions and width) or self._size("mm_embed_norm"):
            return None
        patches = positions // width
        if math.isqrt(patches) ** 2 != patches:  # the positions have 16 bits, and the bias 32
            patches *= 2
        return _PATCH_SIDE * math.isqrt(patches)

    def _size(self, name: str) -> int:
        """In older files, a name follows a letter for its type."""
        return next((size for key, size in self.blob_sizes.items() if name in (key, key[1:])), 0)


def find_weights(source: Source) -> Weights:
    path = _path(source)
    return Weights(path, _blob_sizes(path))


def _path(source: Source) -> Path:
    if source.path is not None and source.path.is_file():
        refuse_pointer(source.path)
        return source.path
    found: list[str] = []
    for names in source.listings():
        found = [name for name in names if name.endswith(".sbs") and (source.variant or "") in name]
        if len(found) == 1:
            return source.fetch([*(name for name in names if name.endswith(".spm")), *found]) / found[0]
    choices = f"Name one after a colon: {', '.join(found)}" if found else "Name gemma.cpp's own weights"
    raise LoadError(f"{source.name} holds {len(found)} .sbs files. {choices}.")


def _blob_sizes(path: Path) -> dict[str, int]:
    size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            return {}
        magic, count, stated = _HEADER.unpack(header)
        start = _HEADER.size
        if not count:  # newer files end with their directory and another header
            file.seek(size - _HEADER.size)
            magic, count, stated = _HEADER.unpack(file.read())
            start = size - _HEADER.size - 2 * _ENTRY_BYTES * count
        length = 2 * _ENTRY_BYTES * count
        if (magic, stated) != (_MAGIC, size) or count > _MAX_BLOBS or not 0 < start <= size - length:
            raise LoadError(f"{path} is cut short or damaged. Download it again.")
        file.seek(start)
        names, ranges = file.read(length // 2), file.read(length // 2)
    entries = zip(struct.iter_unpack("16s", names), struct.iter_unpack("<QQ", ranges), strict=True)
    return {name.rstrip(b"\0").decode(errors="replace"): blob_size for (name,), (_, blob_size) in entries}
