"""The one loader of images: whatever is given becomes an upright 8-bit sRGB picture."""

from __future__ import annotations

import base64
import hashlib
import io
import math
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.messages import is_from
from nbkit.media import colours, reading

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 100_000_000
# Not all of Pillow's formats, since some run another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000", "ICO", "QOI")
# For the EXIF orientations from 2 to 8.
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_TRANSPOSES = dict(enumerate(_TURNS, 2))
_CHANNELS = (1, 3, 4)
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, RuntimeError, struct.error)


def open_image(source: Any, *, max_pixels: int | None = None) -> Image:
    """Load a picture as upright 8-bit sRGB, exactly as models are given it.

    It applies the EXIF orientation and the colour profile, and puts transparent pixels on white.

    Args:
        source: A path, a URL, bytes, an open file, a PIL image, an array or a matplotlib figure.
        max_pixels: Refuse a larger picture, before it is decoded. The default is 100 million.

    Returns:
        A new PIL image, without the original's metadata.

    Examples:
        >>> nbkit.open_image("cat.png").mode
        'RGB'
        >>> nbkit.open_image(np.ones((20, 30))).getpixel((0, 0))  # floats run from 0 to 1
        (255, 255, 255)
    """
    limit, name = pixel_limit(max_pixels), reading.name_of(source, "image")
    if is_from(source, "PIL", "Image"):
        image = source
    elif is_from(source, "matplotlib", "Figure", "Axes"):
        image = _from_figure(source.figure.figure, limit)  # an Axes may be in a subfigure
    elif reading.is_encoded(source):
        image = _from_bytes(reading.read_media(source, "image"), name, limit)
    elif hasattr(source, "__array__"):
        image = _from_array(source, limit)
    else:
        checks.refuse("An image", "a path, a URL, bytes, a PIL image, an array or a matplotlib figure", source)
    check_size(image.size, limit, name)
    try:
        return _upright_rgb(image)
    except InputError:
        raise
    except _DECODE_ERRORS as error:
        raise _damaged(name, error) from None


def image_digest(image: Image) -> str:
    """A hash of an opened image's size and pixels."""
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()


def encoded(image: Image, kind: str = "PNG", **options: Any) -> str:
    """An image file, in base64."""
    file = io.BytesIO()
    image.save(file, kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def pixel_limit(max_pixels: int | None) -> int:
    return MAX_PIXELS if max_pixels is None else checks.whole("max_pixels", max_pixels, 1)


def check_size(size: Sequence[int], limit: int, name: str) -> None:
    width, height = size
    if not width or not height:
        raise InputError(f"There are no pixels in {name}, which is {width} × {height}. Check how it was made.")
    if width * height > limit:
        raise InputError(
            f"The limit is {limit:,} pixels, and {name} has {width:,} × {height:,}. "
            "Scale it down, or raise max_pixels (a model's max_image_pixels)."
        )


def _from_bytes(data: bytes, name: str, limit: int) -> Image:
    """Reads the header only."""
    from PIL import Image, UnidentifiedImageError

    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            return Image.open(io.BytesIO(data), formats=[kind for kind in _FORMATS if kind in Image.OPEN])
    except Image.DecompressionBombError:
        most = min(limit, 2 * (Image.MAX_IMAGE_PIXELS or 0))
        raise InputError(f"The limit is {most:,} pixels, and {name} has more. Scale it down.") from None
    except UnidentifiedImageError:
        raise InputError(f"Cannot read {name} as an image. {_cure(data)}.") from None
    except _DECODE_ERRORS as error:
        raise _damaged(name, error) from None


def _cure(data: bytes) -> str:
    if data[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
        return "It is HEIC: save it as JPEG"
    if _is_video(data):
        return "It is a video: nbkit.open_video gives its frames"
    if data.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run `git lfs pull`"
    if data.startswith(b"%PDF"):
        return "It is a PDF: export a page as PNG"
    if data.lstrip().startswith(b"<"):
        return "It is a web page or an SVG: pass a PNG or a JPEG"
    return "Pass a whole PNG, JPEG, WebP, GIF, BMP or TIFF file"


def _is_video(head: bytes) -> bool:
    """MP4 and QuickTime, WebM and Matroska, or AVI."""
    still = head[8:12] in (b"avif", b"avis", b"heic", b"heix", b"mif1")
    return (head[4:8] == b"ftyp" and not still) or head.startswith(b"\x1aE\xdf\xa3") or head[8:12] == b"AVI "


def _damaged(name: str, error: Exception) -> InputError:
    return InputError(f"Cannot decode {name} ({str(error)[:200]}). It is damaged or cut short: save it again.")


def _from_figure(figure: Any, limit: int) -> Image:
    check_size([round(inches * figure.dpi) for inches in figure.get_size_inches()], limit, "the figure")
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=figure.dpi)
    return _from_bytes(file.getvalue(), "the figure", limit)


def _from_array(source: Any, limit: int) -> Image:
    from PIL import Image

    array = _channels_last(reading.as_array(source))
    check_size(array.shape[1::-1], limit, "the array")
    return Image.fromarray(np.ascontiguousarray(_eight_bits(array)))


def _channels_last(array: Any) -> Any:
    shape = array.shape
    if array.ndim == 4 and shape[0] == 1:
        array = array[0]
    if array.ndim == 2:
        return array
    first, last = (array.ndim == 3 and array.shape[axis] in _CHANNELS for axis in (0, -1))
    if first == last:
        problem = "could have its channels first or last" if first else "is not one picture"
        raise InputError(f"An array of shape {shape} {problem}. Pass (height, width, 3), or a PIL image.")
    array = np.moveaxis(array, 0, -1) if first else array
    return array[..., 0] if array.shape[-1] == 1 else array


def _eight_bits(array: Any) -> Any:
    kind, width = array.dtype.kind, array.dtype.itemsize
    if array.dtype == np.uint8:
        return array
    if kind == "u" and width == 2:
        return ((array.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if kind not in "biuf":
        raise InputError(f"An array of {array.dtype} is not a picture. Pass uint8 values, or floats from 0 to 1.")
    low, high = float(array.min()), float(array.max())
    if not math.isfinite(low + high):
        raise InputError("This picture has values that are not finite. Replace them, as with numpy.nan_to_num.")
    if kind == "b" or (kind == "f" and low > -1e-3 and high < 1 + 1e-3):
        return np.rint(array.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)
    if kind != "f" and low >= 0 and high != 1 and high <= 255:
        return array.astype(np.uint8)
    raise InputError(
        f"This picture's {array.dtype} values run from {low:g} to {high:g}, so which is white is unclear. "
        "Pass uint8 values, or floats from 0 to 1."
    )


def _upright_rgb(image: Image) -> Image:
    from PIL import ExifTags, Image

    image.load()
    profile = image.info.get("icc_profile")
    with suppress(KeyError, *_DECODE_ERRORS):
        profile = profile or colours.camera_profile(image.getexif())
    # Pillow's exif_transpose also rewrites the other tags, and gives up if one of them is faulty.
    with suppress(KeyError, *_DECODE_ERRORS):
        image = image.transpose(Image.Transpose[_TRANSPOSES[image.getexif()[ExifTags.Base.Orientation]]])
    if image.mode.startswith(("I", "F")):
        array = np.asarray(image)
        sixteen_bits = image.mode == "I" and array.min() >= 0 and 255 < array.max() < 2**16
        image = Image.fromarray(_eight_bits(array.astype(np.uint16) if sixteen_bits else array))
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        upright = Image.new("RGB", image.size, "white")
        upright.paste(colours.to_srgb(layer, profile), mask=layer)
    else:
        upright = colours.to_srgb(image, profile)
    upright.info = {}
    return upright
