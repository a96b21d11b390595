"""From a picture's own colour space to sRGB, which is what models were trained on."""

from __future__ import annotations

import io
import itertools
import struct
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Exif, Image

# The XYZ of red, green and blue, adapted to D50 as in an ICC profile.
_ADOBE_RGB = ((0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457))
_DISPLAY_P3 = ((0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407))
_REC_2020 = ((0.67348, 0.27904, -0.00193), (0.16567, 0.67534, 0.02998), (0.12505, 0.04561, 0.79684))
_ADOBE_CURVE = (563 / 256, 1, 0, 0, 0)
_VIDEO_PRIMARIES = {9: _REC_2020, 12: _DISPLAY_P3}  # numbered as in ITU-T H.273
_UNCALIBRATED = 0xFFFF
_GRID = np.array([list(itertools.product((0, 20, 70, 128, 200, 255), repeat=3))], np.uint8)  # colours to test with


def to_srgb(image: Image, profile: object) -> Image:
    """A copy in the mode RGB. As in a browser, an ICC profile that is damaged or for other channels is ignored."""
    if not isinstance(profile, bytes) or not profile:
        return image.convert("RGB")
    from PIL import Image, ImageCms

    with suppress(OSError, ValueError, ImageCms.PyCMSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {"GRAY": "L", "RGB ": "RGB", "CMYK": "CMYK"}.get(own.profile.xcolor_space)
        if mode and (mode == "CMYK") == (image.mode == "CMYK"):
            transform = ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
            if mode == "L":  # as a curve, since a grey picture keeps its profile when PIL makes it RGB
                curve = transform.apply(Image.frombytes("L", (256, 1), bytes(range(256))))
                return image.convert("RGB").point(list(curve.getchannel("G").tobytes()) * 3)
            # The many profiles of sRGB itself differ by rounding, which should not move a pixel.
            if mode == "CMYK" or abs(np.asarray(transform.apply(Image.fromarray(_GRID)), int) - _GRID).max() > 1:
                return transform.apply(image if image.mode == mode else image.convert(mode))
    return image.convert("RGB")


def camera_profile(exif: Exif) -> bytes | None:
    """A camera that is set to Adobe RGB embeds no profile. It says so in these two tags."""
    from PIL.ExifTags import IFD, Base, Interop

    if exif.get_ifd(IFD.Exif).get(Base.ColorSpace) != _UNCALIBRATED:
        return None
    named = exif.get_ifd(IFD.Interop).get(Interop.InteropIndex)
    return _profile(_ADOBE_RGB, _ADOBE_CURVE) if named == "R03" else None


def video_profile(primaries: int | None) -> bytes | None:
    return _profile(_VIDEO_PRIMARIES[primaries]) if primaries in _VIDEO_PRIMARIES else None


def _profile(primaries: tuple[tuple[float, ...], ...], curve: tuple[float, ...] = ()) -> bytes:
    """Little CMS's sRGB profile, with other primaries, and other parameters in the curve that its channels share."""
    from PIL import ImageCms

    data = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, skip, values in zip((b"rXYZ", b"gXYZ", b"bXYZ", b"rTRC"), (8, 8, 8, 12), (*primaries, curve), strict=True):
        (at,) = struct.unpack_from(">I", data, data.index(tag) + 4)
        struct.pack_into(f">{len(values)}i", data, at + skip, *(round(value * 65536) for value in values))
    return bytes(data)
