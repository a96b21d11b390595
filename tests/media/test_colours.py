"""Colour profiles, against each colour space's published matrix and curve."""

import io
import itertools
import struct

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

import nbkit
from tests.support.photos import CAT, saved, tagged

COLOURS = np.array([[(200, 80, 60), (90, 180, 90), (70, 90, 200), (128, 128, 128), (230, 200, 120)]], np.uint8)
PICTURE = Image.fromarray(COLOURS)
D65, D50 = np.array([0.95046, 1, 1.08906]), np.array([0.9642, 1, 0.8249])
BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
PRIMARIES = {
    "sRGB": [(0.64, 0.33), (0.30, 0.60), (0.15, 0.06)],
    "Display P3": [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)],
    "Adobe RGB": [(0.64, 0.33), (0.21, 0.71), (0.15, 0.06)],
    "Rec. 2020": [(0.708, 0.292), (0.170, 0.797), (0.131, 0.046)],
}


def to_xyz(space):
    columns = np.array([(x, y, 1 - x - y) for x, y in PRIMARIES[space]]).T
    return columns * np.linalg.solve(columns, D65)


def linear(space, values):
    if space == "Adobe RGB":
        return values ** (563 / 256)
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def encoded(light):
    light = np.clip(light, 0, 1)
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def in_srgb(space, colours=COLOURS):
    return encoded(linear(space, colours / 255) @ (np.linalg.inv(to_xyz("sRGB")) @ to_xyz(space)).T)


def fixed(values):
    return (np.ravel(values) * 65536).round().astype(">i4").tobytes()


def curve(light):
    return b"curv" + struct.pack(">4xI", len(light)) + (light * 65535).round().astype(">u2").tobytes()


def icc(kind, space, connection, **tags):
    tags["wtpt"] = b"XYZ " + bytes(4) + fixed(D50)
    table, body, start = b"", b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table += struct.pack(">4sII", name.encode(), start + len(body), len(data))
        body += data
    header = struct.pack(">I4xI4s4s4s12x4s28x", start + len(body), 0x02100000, kind, space, connection, b"acsp")
    return (header + fixed(D50)).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def rgb_profile(space):
    adapted = np.linalg.inv(BRADFORD) @ np.diag(BRADFORD @ D50 / (BRADFORD @ D65)) @ BRADFORD @ to_xyz(space)
    tags = {f"{name}XYZ": b"XYZ " + bytes(4) + fixed(column) for name, column in zip("rgb", adapted.T, strict=True)}
    tags |= {f"{name}TRC": curve(linear(space, np.linspace(0, 1, 1024))) for name in "rgb"}
    return icc(b"mntr", b"RGB ", b"XYZ ", **tags)


LINEAR_GREY = icc(b"mntr", b"GRAY", b"XYZ ", kTRC=curve(np.linspace(0, 1, 256)))


def assert_colours(source, expected, within=1.5):
    image = nbkit.open_image(source)
    np.testing.assert_allclose(np.asarray(image), expected, atol=within)
    assert (image.mode, image.info, nbkit.open_image(image)) == ("RGB", {}, image)


@pytest.mark.parametrize("space", ["Display P3", "Adobe RGB"])
def test_a_wide_space_becomes_srgb_in_every_form(space):
    profile, expected = rgb_profile(space), in_srgb(space)
    assert abs(expected - COLOURS).max() > 15
    for kind, mode in [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("TIFF", "RGB"), ("WEBP", "RGB")]:
        data = saved(
            PICTURE.quantize() if mode == "P" else PICTURE.convert(mode), kind, icc_profile=profile, lossless=True
        )
        assert_colours(data, expected)
        assert_colours(Image.open(io.BytesIO(data)), expected)
    assert_colours(saved(PICTURE, icc_profile=profile, exif=tagged(3)), expected[:, ::-1])
    flat = saved(PICTURE.crop((0, 0, 1, 1)), "JPEG", icc_profile=profile, quality=100)
    assert_colours(flat, expected[:, :1], within=3)


def test_transparency_goes_over_white_after_the_conversion():
    (layer := PICTURE.copy()).putalpha(128)
    assert_colours(saved(layer, icc_profile=rgb_profile("Display P3")), (in_srgb("Display P3") + 254) / 2, within=2)


def test_a_camera_states_adobe_rgb_in_its_tags():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    assert_colours(saved(PICTURE, exif=exif), in_srgb("Adobe RGB"))


def test_a_grey_profile_is_applied_at_any_depth():
    levels = np.array([[0, 32, 128, 255]], np.uint8)
    expected = np.repeat(encoded(levels / 255)[..., None], 3, axis=2)
    grey = Image.fromarray(levels)
    for image in (grey, grey.convert("LA"), Image.fromarray(levels.astype(np.uint16) * 257)):
        assert_colours(saved(image, icc_profile=LINEAR_GREY), expected)


def test_a_cmyk_profile_is_applied():
    """In this press, black ink alone prints, and no darker than a lightness of 50."""
    corners = [(128 if inks[3] else 255, 128, 128) for inks in itertools.product((0, 1), repeat=4)]
    ramp = bytes(range(256))
    table = (
        b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + fixed(np.eye(3)) + ramp * 4 + np.uint8(corners).tobytes() + ramp * 3
    )
    image = Image.frombytes("CMYK", (2, 1), bytes([255, 0, 0, 0, 0, 0, 0, 255]))
    data = saved(image, "TIFF", icc_profile=icc(b"prtr", b"CMYK", b"Lab ", A2B0=table))
    paper, ink = np.asarray(nbkit.open_image(data), int)[0]
    assert paper == pytest.approx([255] * 3, abs=2)
    assert np.ptp(ink) <= 2
    assert ink[0] < 125


def test_srgb_and_profiles_that_cannot_apply_move_no_pixel():
    own = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (own, rgb_profile("sRGB"), b"not a profile", own[:200], icc(b"prtr", b"CMYK", b"Lab ")):
        assert_colours(saved(PICTURE, icc_profile=profile), COLOURS, within=0)
    assert_colours(CAT, np.asarray(Image.open(CAT)), within=0)


@pytest.mark.parametrize(("space", "number"), [("sRGB", 1), ("Display P3", 12), ("Rec. 2020", 9)])
def test_a_videos_primaries_are_applied(space, number):
    colour = np.full((16, 16, 3), (170, 110, 90), np.uint8)
    with av.open(file := io.BytesIO(), "w", "matroska") as writer:
        stream = writer.add_stream("ffv1", rate=25, width=16, height=16, pix_fmt="bgr0")
        stream.codec_context.color_primaries = number
        writer.mux([*stream.encode(av.VideoFrame.from_ndarray(colour)), *stream.encode()])
    np.testing.assert_allclose(nbkit.open_video(file.getvalue())[0], in_srgb(space, colour), atol=1.5)
