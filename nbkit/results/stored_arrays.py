"""Arrays, pictures and sounds as JSON, bit for bit."""

from __future__ import annotations

import base64
import io
import math
import re
import reprlib
import struct
import wave
import zlib
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nbkit.core.audio import RATE, Audio
from nbkit.media.images import encoded, open_image
from nbkit.results.allowance import spend

if TYPE_CHECKING:
    from PIL.Image import Image

_T = TypeVar("_T")
_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)|(datetime|timedelta)64(\[\w{1,2}\])?")
_TRIAL_BYTES = 1 << 16
_PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}


def exactly(kind: type[_T], data: object) -> _T:
    """A JSON value of this type."""
    if type(data) is not kind:
        raise TypeError(f"{reprlib.repr(data)} is not {_NAMES[kind]}")
    return data


def is_plain_dtype(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and bool(_DTYPE.fullmatch(dtype.name))


def plain_dtype(name: object) -> np.dtype[Any]:
    if not _DTYPE.fullmatch(text := exactly(str, name)):
        raise ValueError(f"{reprlib.repr(name)} is not a dtype that nbkit writes")
    return np.dtype(text)


def shape_from_json(data: object) -> list[int]:
    shape = [exactly(int, size) for size in exactly(list, data)]
    if len(shape) > 32 or min(shape, default=0) < 0:
        raise ValueError(f"{reprlib.repr(shape)} is not a shape")
    if 0 in shape:  # its other axes are still looped over
        spend(8 * math.prod(filter(None, shape)))
    return shape


def array_to_json(array: NDArray[Any]) -> dict[str, Any]:
    """Little-endian bytes in C order, compressed if a trial on their middle finds that worth the time."""
    head = {"dtype": plain_dtype(array.dtype.name).name, "shape": list(array.shape)}
    data = np.asarray(array, array.dtype.newbyteorder("<")).tobytes()
    trial = data[max(0, len(data) - _TRIAL_BYTES) // 2 :][:_TRIAL_BYTES]
    packs = len(zlib.compress(trial, 1)) < 0.75 * len(trial)
    return head | {"zlib" if packs else "bytes": base64.b64encode(zlib.compress(data, 1) if packs else data).decode()}


def array_from_json(data: Any) -> NDArray[Any]:
    dtype, shape = plain_dtype(exactly(dict, data)["dtype"]), shape_from_json(data["shape"])
    size, stored = math.prod(shape) * dtype.itemsize, bytes_from_json(data["zlib" if "zlib" in data else "bytes"])
    whole = True
    if "zlib" in data:
        spend(size)
        stream = zlib.decompressobj()
        try:
            stored, whole = stream.decompress(stored, size + 1), stream.eof
        except zlib.error:
            whole = False
    if len(stored) != size or not whole:
        raise ValueError(f"the bytes are not those of a {dtype} array of shape {tuple(shape)}")
    return np.frombuffer(stored, dtype.newbyteorder("<")).astype(dtype).reshape(shape)


def bytes_from_json(data: object) -> bytes:
    return base64.b64decode(exactly(str, data), validate=True)


def image_to_json(image: Image) -> str:
    return encoded(image if image.mode == "RGB" else open_image(image), icc_profile=None)


def image_from_json(data: object) -> Image:
    if not (png := bytes_from_json(data)).startswith(_PNG) or len(png) < len(_PNG) + 8:
        raise ValueError("a picture is not a PNG")
    pixels = math.prod(struct.unpack_from(">II", png, len(_PNG)))
    spend(4 * pixels)
    return open_image(png, max_pixels=max(1, pixels))


def audio_to_json(sound: Audio) -> str | dict[str, Any]:
    """A 16-bit WAV file if that loses nothing, and otherwise its samples."""
    wav = base64.b64encode(sound.wav()).decode()
    return wav if audio_from_json(wav) == sound else array_to_json(sound.samples)


def audio_from_json(data: object) -> Audio:
    if isinstance(data, dict):
        if (samples := array_from_json(data)).ndim != 1 or samples.dtype.kind != "f":
            raise ValueError("a sound is not one row of samples")
        return Audio(samples)
    try:
        with wave.open(io.BytesIO(bytes_from_json(data))) as file:
            if file.getparams()[:3] != (1, 2, RATE):
                raise wave.Error
            levels = np.frombuffer(file.readframes(file.getnframes()), np.int16)
            return Audio(np.divide(levels, 32768, dtype=np.float32))
    except (wave.Error, EOFError, RuntimeError):
        raise ValueError("a sound is not a mono WAV file of 16 bits at 16 kHz") from None
