"""`open_image`, `open_video`, and pictures inside outputs."""

import base64
import io
import re
import struct
import sys
import zlib
from fractions import Fraction
from http.server import BaseHTTPRequestHandler

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import ExifTags, Image, ImageFile

from nbkit import NbkitError, open_image, open_video
from nbkit.core import machine
from nbkit.core.messages import is_image
from nbkit.media import images, reading
from nbkit.media.images import image_digest
from nbkit.media.parts import Opened
from nbkit.views.pictures import gallery, thumbnail
from tests.support.imaginer import imaginer
from tests.support.photos import CAT, saved, tagged
from tests.support.servers import in_thread

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 30, 3), np.uint8)
PICTURE = Image.fromarray(PIXELS)
PNG = saved(PICTURE)


def pixels(source):
    image = open_image(source)
    assert image.mode == "RGB"
    return np.asarray(image)


def claiming(width, height):
    """A small PNG whose header claims this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def film(container="mp4", codec="libx264", count=40, rotation=0, aspect=None, **options):
    """A function of a folder, which writes a video whose frame `n` is the grey `6n`, with a white corner."""

    def write(folder):
        with av.open(str(path := folder / "film é"), "w", container, options=options) as file:
            stream = file.add_stream(codec, rate=25, width=64, height=48, gop_size=12, bit_rate=10**6)
            stream.pix_fmt = {"gif": "gray", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
            if rotation:
                stream.set_display_rotation(rotation)
            if aspect:
                stream.codec_context.sample_aspect_ratio = aspect
            for index in range(count):
                frame = np.full((48, 64, 3), 6 * index % 240, np.uint8)
                frame[:16, :16] = 255
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
            file.mux(stream.encode())
        return path

    return write


def numbers(frames):
    return [round(np.median(frame) / 6) for frame in frames]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pages = {
        "/a.png": (200, {}, PNG),
        "/film": (200, {}, film()(tmp_path_factory.mktemp("site")).read_bytes()),
        "/moved": (302, {"Location": "/a.png"}, b""),
        "/loop": (302, {"Location": "/loop"}, b""),
        "/page": (200, {}, b"<!doctype html><p>Sign in"),
        "/huge": (200, {"Content-Length": 10**10}, PNG),
        "/cut": (200, {"Content-Length": 2 * len(PNG)}, PNG),
        "/unannounced": (200, {}, bytes(100_000)),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = pages.get(self.path.partition("?")[0], (404, {}, b""))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with in_thread(Handler) as url:
        yield url


class TestSources:
    def test_every_kind_gives_the_same_picture(self, tmp_path, site, monkeypatch):
        monkeypatch.setenv("HOME", str(tmp_path))
        (path := tmp_path / "my photo é.jpg").write_bytes(PNG)  # the content decides, not the name
        data_url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
        named = [path, str(path), "~/my photo é.jpg", f"{site}/a.png?size=2", f"{site}/moved", data_url]
        for source in [*named, PNG, bytearray(PNG), memoryview(PNG), PICTURE, Image.open(io.BytesIO(PNG))]:
            assert np.array_equal(pixels(source), PIXELS), source

    def test_an_open_file_can_be_given_twice(self):
        file = io.BytesIO(PNG)
        assert open_image(file) == open_image(file) == PICTURE

    @pytest.mark.parametrize("kind", ["BMP", "TIFF", "PPM", "WEBP", "JPEG2000", "QOI"])
    def test_formats(self, kind):
        assert np.array_equal(pixels(saved(PICTURE, kind, lossless=True)), PIXELS)

    def test_the_result_is_a_copy(self):
        array, picture = PIXELS.copy(), PICTURE.copy()
        opened = [open_image(array), open_image(picture)]
        array[:] = 0
        picture.paste("red", (0, 0, 30, 10))
        assert opened == [PICTURE, PICTURE]

    @pytest.mark.parametrize(
        "array",
        [
            PIXELS,
            PIXELS / 255,
            (PIXELS / 255).astype(np.float16),
            PIXELS.astype(np.int64),
            PIXELS.astype(">u2") * 257,
            PIXELS.transpose(2, 0, 1),
            PIXELS[None],
            np.dstack([PIXELS, np.full((10, 30), 255, np.uint8)]),
        ],
        ids=lambda array: f"{array.dtype}{tuple(array.shape)}",
    )
    def test_arrays(self, array):
        assert np.array_equal(pixels(array), PIXELS)

    def test_a_tensor(self):
        import torch

        assert np.array_equal(pixels(torch.tensor(PIXELS / 255, requires_grad=True).permute(2, 0, 1)[None]), PIXELS)

    def test_grey_arrays(self):
        grey = PIXELS[..., :1]
        for array in (grey, grey[..., 0], grey.transpose(2, 0, 1)):
            assert np.array_equal(pixels(array), grey.repeat(3, 2))
        assert np.array_equal(pixels(grey > 99), (grey > 99).repeat(3, 2) * 255)

    @pytest.mark.parametrize(
        ("array", "message"),
        [
            (np.zeros((3, 20, 3), np.uint8), "channels first or last"),
            (np.zeros((2, 20, 20, 3), np.uint8), "not one picture"),
            (np.zeros(20), "not one picture"),
            (np.zeros((0, 20)), "no pixels"),
            (PIXELS.astype(float), "from 0 to 255, so which is white is unclear"),
            (PIXELS / 127.5 - 1, "from -1 to 1"),
            (np.eye(9, dtype=int), "from 0 to 1, so which is white is unclear"),
            (np.full((9, 9), np.nan), "not finite"),
            (np.full((9, 9), "a"), "not a picture"),
        ],
    )
    def test_an_unclear_array_is_refused(self, array, message):
        with pytest.raises(NbkitError, match=message):
            open_image(array)

    def test_a_figure_or_its_axes(self):
        figure = Figure(figsize=(2, 1), dpi=50, facecolor="none")
        axes = figure.subfigures().add_axes((0, 0, 0.5, 1), facecolor="red", xticks=[], yticks=[])
        for source in (figure, axes):
            image = open_image(source)
            assert image.size == (100, 50)
            assert (image.getpixel((25, 25)), image.getpixel((75, 25))) == ((255, 0, 0), (255, 255, 255))

    def test_only_what_must_be_a_picture_counts_as_one(self):
        assert all(map(is_image, [PICTURE, PIXELS, Figure()]))
        assert not any(map(is_image, ["a.png", np.eye(9), np.zeros((2, 2, 3), np.uint8)]))

    def test_a_digest_tells_pictures_apart(self):
        changed = PICTURE.copy()
        changed.putpixel((29, 9), (0, 0, 0))
        others = [PICTURE, changed, Image.frombytes("RGB", (10, 30), PICTURE.tobytes())]
        assert len(set(map(image_digest, others))) == 3
        assert image_digest(open_image(PNG)) == image_digest(PICTURE)


class TestUprightRgb:
    def test_a_sideways_jpeg_stands_up(self):
        stored = Image.new("RGB", (30, 10))
        stored.paste("white", (0, 0, 8, 10))
        upright = open_image(saved(stored, "JPEG", exif=tagged(6)))
        assert upright.size == (10, 30)
        assert upright.getpixel((5, 2))[0] > 240 > 15 > upright.getpixel((5, 27))[0]
        assert open_image(upright) == upright

    @pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
    def test_every_orientation(self, kind):
        across = PIXELS.transpose(1, 0, 2)
        flips = [np.s_[:], np.s_[:, ::-1], np.s_[::-1, ::-1], np.s_[::-1]]
        for orientation, expected in enumerate([array[flip] for array in (PIXELS, across) for flip in flips], 1):
            data = saved(PICTURE, kind, exif=tagged(orientation), lossless=True)
            assert np.array_equal(pixels(data), expected), orientation

    def test_a_camera_s_faulty_tag_does_not_leave_it_sideways(self):
        orientation, resolution_as_text = (0x112, 3, 1, b"\6\0\0\0"), (0x11A, 2, 3, b"72\0\0")
        tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (orientation, resolution_as_text))
        exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
        assert open_image(saved(PICTURE, "PNG", exif=exif)).size == (10, 30)
        assert open_image(saved(PICTURE, "PNG", exif=b"Exif\0\0nonsense")) == PICTURE

    @pytest.mark.parametrize(
        ("data", "colour"),
        [
            (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
            (saved(Image.new("RGBA", (4, 4), (255, 0, 0, 128))), (255, 127, 127)),
            (saved(Image.new("LA", (4, 4), (0, 0))), (255, 255, 255)),
            (saved(Image.new("P", (4, 4), (0, 0, 0)), transparency=0), (255, 255, 255)),
            (saved(Image.new("I;16", (4, 4), 32768)), (128, 128, 128)),
            (saved(Image.new("I;16", (4, 4), 32768), "PPM"), (128, 128, 128)),
            (saved(Image.new("F", (4, 4), 0.5), "TIFF"), (128, 128, 128)),
            (saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
            (saved(Image.new("P", (4, 4), (10, 20, 30))), (10, 20, 30)),
            (saved(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        ],
        ids=["clear", "half", "clear grey", "clear palette", "16", "16 PGM", "float", "CMYK", "palette", "bits"],
    )
    def test_modes(self, data, colour):
        assert pixels(data)[0, 0] == pytest.approx(colour, abs=1)

    @pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
    def test_an_animation_gives_its_first_frame(self, kind):
        red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
        assert open_image(saved(red, kind, save_all=True, append_images=[blue], lossless=True)) == red


class TestRefusals:
    @pytest.mark.parametrize(
        ("source", "message"),
        [
            (b"", "no bytes"),
            (b"hello", "Cannot read the image as an image"),
            (PNG[:-200], "damaged or cut short"),
            (saved(PICTURE, "JPEG")[:-100], "damaged or cut short"),
            (saved(PICTURE, "EPS"), "Pass a whole PNG"),
            (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "SVG"),
            (b"%PDF-1.7\n", "PDF"),
            (b"\0\0\0\x18ftypheic" + bytes(20), "HEIC"),
            (b"\0\0\0\x18ftypisom" + bytes(20), "open_video"),
            (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
            ("no such.png", "no such.png: No such file"),
            ("a\0b", "Check the path"),
            ("x" * 5000, "Check the path"),
            (".", "not a file"),
            ("data:image/png;base64,abcde", "not whole base64"),
            (io.StringIO("text"), "'rb'"),
            (None, "must be a path, a URL"),
            ([PICTURE], "must be a path, a URL"),
        ],
        ids=lambda value: value[:20] if isinstance(value, str) else "",
    )
    def test_what_is_no_image(self, source, message):
        with pytest.raises(NbkitError, match=message):
            open_image(source)

    @pytest.mark.parametrize(
        "source",
        [
            claiming(30_000, 30_000),
            claiming(10_001, 10_000),
            np.broadcast_to(np.float32(0), (30_000, 30_000, 3)),
            Figure(figsize=(300, 300), dpi=100),
        ],
        ids=["far over", "just over", "array", "figure"],
    )
    @pytest.mark.filterwarnings("error")
    def test_too_many_pixels_are_refused_before_any_is_decoded(self, source, monkeypatch):
        for owner, name in ((ImageFile.ImageFile, "load"), (Figure, "savefig"), (Image, "fromarray")):
            monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("it was decoded"))
        with pytest.raises(NbkitError, match=r"The limit is 100,000,000 pixels.*Scale it down"):
            open_image(source)

    def test_the_limit_can_be_set(self):
        assert open_image(PNG, max_pixels=300) == PICTURE
        with pytest.raises(NbkitError, match="299 pixels, and the image has 30 × 10"):
            open_image(PNG, max_pixels=299)

    def test_a_huge_file_is_not_read(self, tmp_path):
        with (path := tmp_path / "huge.png").open("wb") as file:
            file.truncate(10**11)
        with pytest.raises(NbkitError, match="limit for a file is 200 MB"):
            open_image(path)

    @pytest.mark.parametrize(
        ("page", "message"),
        [
            ("gone", "HTTP 404"),
            ("page", "web page"),
            ("loop", "TooManyRedirects"),
            ("cut", "Cannot fetch"),
            ("huge", "limit for a file"),
            ("unannounced", "limit for a file"),
        ],
    )
    def test_a_bad_url_is_explained_without_its_secrets(self, site, page, message, monkeypatch):
        monkeypatch.setattr(reading, "MAX_BYTES", 50_000)
        with pytest.raises(NbkitError, match=message) as caught:
            open_image(f"{site.replace('//', '//me:secret@')}/{page}?key=secret")
        assert "secret" not in str(caught.value)

    @given(st.sampled_from(["PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "ICO", "QOI"]), st.data())
    @pytest.mark.filterwarnings("ignore")
    def test_a_damaged_file_opens_or_is_refused(self, kind, data):
        file = bytearray(saved(PICTURE.resize((16, 16)), kind))
        for place, value in data.draw(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 255)), max_size=4)):
            file[place % len(file)] = value
        try:
            image = open_image(file[: data.draw(st.none() | st.integers(0, len(file)))], max_pixels=10**6)
        except NbkitError:
            return
        assert image.mode == "RGB"


class TestVideo:
    @pytest.mark.parametrize(
        ("container", "codec"),
        [
            ("mp4", "libx264"),
            ("mov", "mjpeg"),
            ("webm", "libvpx"),
            ("matroska", "libx264"),
            ("avi", "mpeg4"),
            ("avi", "libx264"),
            ("mpegts", "libx264"),
            ("mpeg", "mpeg2video"),
            ("flv", "libx264"),
            ("gif", "gif"),
        ],
    )
    def test_frames_are_evenly_spread(self, container, codec, tmp_path):
        frames = open_video(film(container, codec)(tmp_path))
        assert numbers(frames) == [2, 7, 12, 17, 22, 27, 32, 37]
        assert {(frame.mode, frame.size) for frame in frames} == {("RGB", (64, 48))}

    def test_from_a_url_or_bytes(self, site, tmp_path):
        for source in (f"{site}/film", film()(tmp_path).read_bytes()):
            assert numbers(open_video(source, frames=3)) == [6, 20, 33]

    def test_a_short_one_gives_each_frame_once(self, tmp_path):
        assert numbers(open_video(film(count=3)(tmp_path))) == [0, 1, 2]

    def test_a_phone_s_video_stands_up(self, tmp_path):
        (frame,) = open_video(film(rotation=-90)(tmp_path), frames=1)
        assert frame.size == (48, 64)
        assert frame.getpixel((44, 4))[0] > 240

    def test_oblong_pixels_become_square(self, tmp_path):
        assert open_video(film(aspect=Fraction(3, 2))(tmp_path), frames=1)[0].size == (96, 48)

    @pytest.mark.parametrize(
        "write", [film(count=200), film(count=200, movflags="faststart"), film("matroska", count=200)]
    )
    def test_half_a_download_is_refused(self, write, tmp_path):
        data = write(tmp_path).read_bytes()
        with pytest.raises(NbkitError, match=r"Cannot decode|cut short"):
            open_video(data[: len(data) * 2 // 3])

    def test_what_is_no_video(self, tmp_path):
        (playlist := tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile a.mp4\n")
        film()(tmp_path).rename(tmp_path / "a.mp4")
        with av.open(str(sound := tmp_path / "sound.mp4"), "w") as file:
            stream, silence = file.add_stream("aac", rate=8000), av.AudioFrame("s16", "mono", 1024)
            silence.sample_rate = 8000
            silence.planes[0].update(bytes(2048))
            file.mux([*stream.encode(silence), *stream.encode()])
        cases = [(playlist, "Cannot decode"), (b"hello", "Cannot decode"), (sound, "no pictures"), (PIXELS, "a path")]
        for source, message in [*cases, ("gone.mp4", "No such file")]:
            with pytest.raises(NbkitError, match=message):
                open_video(source)

    def test_limits(self, tmp_path, monkeypatch):
        path = film()(tmp_path)
        monkeypatch.setattr(machine, "available_memory", lambda: 100_000)
        for options, message in [
            ({"frames": 257}, "from 1 to 256"),
            ({"max_pixels": 3000}, "64 × 48"),
            ({"max_pixels": "many"}, "max_pixels must be"),
            ({"frames": 30}, "30 frames .* fewer frames"),
        ]:
            with pytest.raises(NbkitError, match=message):
                open_video(path, **options)

    def test_without_pyav_it_says_what_to_install(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "av", None)
        with pytest.raises(NbkitError, match="pip install av"):
            open_video("a.mp4")


class TestThumbnails:
    @staticmethod
    def embedded(html):
        return [base64.b64decode(data) for data in re.findall(r"base64,([^']+)", html)]

    @pytest.mark.parametrize("picture", [PICTURE, Image.open(CAT).convert("RGB")], ids=["drawing", "photograph"])
    def test_they_are_small_and_carry_no_metadata(self, picture):
        (exif := tagged(6))[ExifTags.Base.Artist] = "private"
        original = saved(picture, "JPEG", exif=exif, comment="private")
        for image in (open_image(original), Image.open(io.BytesIO(original))):
            (data,) = self.embedded(thumbnail(image, 100))
            assert b"private" not in data
            assert not (shown := Image.open(io.BytesIO(data))).getexif()
            assert max(shown.size) <= 150

    def test_a_gallery_says_what_it_leaves_out(self):
        html = gallery([PICTURE] * 15)
        assert len(self.embedded(html)) == 12
        assert "and 3 more" in html
        assert gallery([]) == ""


def test_an_image_is_decoded_and_converted_once_for_a_request(monkeypatch):
    converted, real = [], images._upright_rgb
    monkeypatch.setattr(images, "_upright_rgb", lambda image: converted.append(image) or real(image))
    vlm, backend = imaginer()
    with vlm:
        vlm.generate("What is it?", images=PNG)
        assert len(converted) == 1
        (opened,) = backend.calls[0].images
        vlm.generate([Opened(opened), "And now?"])
        assert len(converted) == 1
        assert backend.calls[1].images[0] is opened
