"""RapidOCR, whose models come in its wheel."""

from __future__ import annotations

from collections.abc import Callable

from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError
from nbkit.engines.rapidocr.engine import OcrEngine
from nbkit.engines.spec import EngineSpec, Opener
from nbkit.sources.source import Source


def _vision(source: Source, config: ModelConfig) -> Callable[[], OcrEngine]:
    if source.model is not None:
        raise InputError("OCR takes no source. Leave it out, and pass your own files as det_model and rec_model.")
    return lambda: OcrEngine(config)


SPEC = EngineSpec(
    name="rapidocr",
    aliases=("onnx",),
    packages={"rapidocr": "rapidocr", "onnxruntime": "onnxruntime"},
    options={"device", "dtype", "n_threads", "det_model", "rec_model", "dictionary"},
    sources=(),
    vision=Opener(_vision),
    vision_tasks=("ocr",),
)
