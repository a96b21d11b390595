"""Reading text with rapidocr, whose own models come in its wheel."""

from __future__ import annotations

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError, detached
from nbkit.core.files import read_text, user_path
from nbkit.core.identity import ModelInfo
from nbkit.engines.onnx.external_data import with_external_data
from nbkit.engines.vision import VisionEngine, VisionOutput, VisionRequest, box_within, most_confident
from nbkit.results.vision import CVResult
from nbkit.sources.private_copies import private_copy
from nbkit.sources.weights import refuse_pointer, require_room

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_SIDE, _SHORTEST_SIDE = 2000, 32
_MAX_ASPECT = 4
_LOW_CONFIDENCE = 0.9  # a line below this is also read upside down
_VOTING_LINES, _CLEAR_GAIN = 6, 0.02
_TALL = 1.5  # rapidocr turns such a box anticlockwise before it reads it
_SETTINGS = {"Global.log_level": "error", "Global.use_cls": False, "Global.text_score": 0.0}
_OUTPUT_RANKS = {"det_model": (4, "finds text"), "rec_model": (3, "reads a line of text")}


class _Line(NamedTuple):
    points: Any
    text: str
    score: float


class OcrEngine(VisionEngine):
    def __init__(self, config: ModelConfig) -> None:
        if config.dtype not in (None, "float32"):
            raise InputError(f"OCR runs its ONNX files as they are, not in {config.dtype}. Leave out dtype.")
        rapidocr = _import_rapidocr()
        files = {name: _file(name, path) for name in _OUTPUT_RANKS if (path := getattr(config, name)) is not None}
        if config.check_memory:
            bundled = (Path(rapidocr.__file__).parent / "models").glob("*.onnx")
            require_room(sum(path.stat().st_size for path in (*bundled, *files.values())), machine.available_memory())
        for name, path in files.items():
            _check_model(name, path, has_dictionary=config.dictionary is not None)
        device, settings = _engine_settings(config)
        with ExitStack() as stack:
            for name, path in files.items():
                copy = stack.enter_context(private_copy(path.parent, with_external_data([path])))
                settings[f"{name[:3].title()}.model_path"] = str(copy / path.name)
            self._reader = _reader(rapidocr, settings, _characters(config.dictionary))
        source = "+".join(path.name for path in files.values()) or "PP-OCR"
        self.info = ModelInfo(source=source, backend="rapidocr", device=device)

    def run(self, request: VisionRequest) -> VisionOutput:
        image = request.image
        page, scale, lines = self._read(image)
        if rotation := self._rotation(page, lines):
            page, scale, lines = self._read(image.rotate(-rotation, expand=True))
        results = []
        for points, text, score in lines:
            if score < _LOW_CONFIDENCE:
                score, text = max((score, text), self._upside_down(page, points))
            if score >= request.threshold:
                placed = _turned_back(points * scale, rotation, image.size)
                box = box_within(image.size, [*placed.min(axis=0), *placed.max(axis=0)])
                results.append(CVResult(text=text, confidence=min(float(score), 1.0), bbox=box))
        return VisionOutput(most_confident(results, request.top_k), rotation)

    def _read(self, image: Image) -> tuple[Any, Any, list[_Line]]:
        page, scale = _page(image)
        read = self._reader(page, use_det=True)
        if not getattr(read, "txts", None):
            return None, scale, []
        return read.img, scale, list(map(_Line, read.boxes, read.txts, read.scores))

    def _rotation(self, page: Any, lines: list[_Line]) -> int:
        """The degrees by which the page is turned anticlockwise. The longest lines are read both ways, and vote."""
        wide: list[_Line] = []
        tall: list[_Line] = []
        for line in sorted(lines, key=lambda line: -_sides(line).max()):
            if len(line.text) > 1:  # one letter is tall when it stands upright
                width, height = _sides(line)
                (tall if height >= _TALL * width else wide).append(line)
        sideways = sum(_sides(line).max() for line in tall) > sum(_sides(line).max() for line in wide)
        voters = (tall if sideways else wide)[:_VOTING_LINES]
        upside_down = False
        if any(line.score < 1 - _CLEAR_GAIN for line in voters):
            gains = [self._upside_down(page, line.points)[0] - line.score for line in voters]
            upside_down = np.average(gains, weights=[_sides(line).max() for line in voters]) > _CLEAR_GAIN
        return (270 * sideways + 180 * int(upside_down)) % 360

    def _upside_down(self, page: Any, points: Any) -> tuple[float, str]:
        """Reads a line turned by 180 degrees. rapidocr's own direction classifier also turns some upright lines."""
        from rapidocr.utils.process_img import get_rotate_crop_image

        line = get_rotate_crop_image(page, points.astype(np.float32))
        read = self._reader(line[::-1, ::-1].copy(), use_det=False)
        return (read.scores[0], read.txts[0]) if read.txts and read.txts[0].strip() else (0.0, "")


def _sides(line: _Line) -> Any:
    """Width and height. The corners run clockwise from the top left."""
    return np.linalg.norm(line.points[[1, 3]] - line.points[0], axis=1)


def _turned_back(points: Any, rotation: int, size: tuple[int, int]) -> Any:
    """Maps points on the rotated page to the original image, which has this size."""
    (x, y), (width, height) = points.T, size
    return np.transpose({0: (x, y), 90: (y, height - x), 180: (width - x, height - y), 270: (width - y, x)}[rotation])


def _page(image: Image) -> tuple[Image, Any]:
    """The image within the detector's limits, and the scale from its pixels to the original's.

    A strip is padded, since rapidocr enlarges the short side to 736 pixels however long that makes the other.
    """
    from PIL import Image, ImageStat

    small = image.copy()
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.LANCZOS)
    least = max(_SHORTEST_SIDE, max(small.size) // _MAX_ASPECT)
    page = Image.new("RGB", (max(small.width, least), max(small.height, least)), tuple(ImageStat.Stat(small).median))
    page.paste(small)
    return page, np.divide(image.size, small.size)


def _import_rapidocr() -> Any:
    try:
        import rapidocr.main
    except ImportError as error:
        if "libGL" not in str(error):
            raise
        raise LoadError(
            "OpenCV, which OCR uses, wants a screen's libraries. "
            "Run: %pip install --force-reinstall --no-deps opencv-python-headless"
        ) from None
    return rapidocr


def _reader(rapidocr: Any, settings: dict[str, Any], characters: list[str] | None) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        if characters is not None:  # without a file that it can read, rapidocr downloads one
            (clean := Path(folder, "dictionary.txt")).write_bytes("\n".join(characters).encode())
            settings = {**settings, "Rec.rec_keys_path": str(clean)}
        reader = rapidocr.RapidOCR(params={**settings, **_SETTINGS})
        reader(np.zeros((48, 48, 3), np.uint8), use_det=False)  # its models load on first use
        if "Det.model_path" in settings:  # the caller's file may be gone by then
            reader(np.zeros((48, 48, 3), np.uint8), use_det=True)
    if characters is not None:
        classes = reader.text_rec.session(np.zeros((1, 3, 48, 320), np.float32)).shape[-1]
        if classes - len(characters) not in (1, 2):  # a blank, and usually a space
            raise LoadError(
                f"The dictionary has {len(characters):,} characters, and the recognition model has {classes - 2:,}. "
                "Pass the dictionary that it was trained with."
            )
        # rapidocr prefers a list that is stored in the model.
        reader.text_rec.postprocess_op.character = ["blank", *characters, " "]
    return reader


def _characters(path: str | os.PathLike[str] | None) -> list[str] | None:
    """Ignores blank lines at the end and spaces around a character. A space alone is a character."""
    if path is None:
        return None
    if not (text := read_text(path, "dictionary").rstrip("\n")):
        raise LoadError(f"There are no characters in {path}. Put one on each line.")
    return [line.strip(" \t") or line[:1] for line in text.split("\n")]


def _file(name: str, given: object) -> Path:
    if not os.path.isfile(path := user_path(given)):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        raise LoadError(f"There is no file {str(given)[:300]}. Give {name} the path of an ONNX file.")
    refuse_pointer(path)
    return path


def _check_model(name: str, path: Path, *, has_dictionary: bool) -> None:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    except Exception as error:
        raise detached(error, LoadError, f"{path} is not a whole ONNX model", "Export or copy it again.") from None
    rank, job = _OUTPUT_RANKS[name]
    if len(session.get_outputs()[0].shape) != rank:
        raise LoadError(f"{path} is not a PaddleOCR model that {job}. Check that it is the {name}.")
    if name == "rec_model" and not has_dictionary and "character" not in session.get_modelmeta().custom_metadata_map:
        raise LoadError(f"{path} does not list its characters. Pass dictionary, a file with one on each line.")


def _engine_settings(config: ModelConfig) -> tuple[str, dict[str, Any]]:
    import onnxruntime

    threads, most = config.n_threads or machine.cpu_count(), os.cpu_count() or 1
    if threads > most:
        raise InputError(f"OCR takes at most {most} threads here, not {threads}. Lower n_threads.")
    here = ["cuda", "cpu"] if "CUDAExecutionProvider" in onnxruntime.get_available_providers() else ["cpu"]
    device = here[0] if config.device in (None, "auto") else str(config.device)
    kind, _, index = device.partition(":")
    if kind not in here or (index and not (kind == "cuda" and index.isdecimal())):
        raise InputError(f"onnxruntime has no device {device} here. Use {' or '.join(here)}.")
    settings = {"intra_op_num_threads": threads, "use_cuda": kind == "cuda", "cuda_ep_cfg.device_id": int(index or 0)}
    return device, {f"EngineConfig.onnxruntime.{name}": value for name, value in settings.items()}
