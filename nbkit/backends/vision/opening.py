"""Opening each kind of vision engine, after refusing the options that it cannot honour."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection

from nbkit.backends import registry
from nbkit.backends.owner import Owner
from nbkit.backends.settings import dtype_for
from nbkit.backends.sources import Source
from nbkit.backends.vision.custom import CustomEngine, InPlace
from nbkit.backends.vision.ocr import OcrEngine
from nbkit.backends.vision.runner import VisionEngine, VisionRunner
from nbkit.core import checks
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError

_TRANSFORMERS = {"quant", "dtype", "device", "n_threads", "revision"}
_OCR = {"device", "dtype", "n_threads", "det_model", "rec_model", "dictionary"}


def open_transformers(task: str, source: Source, config: ModelConfig) -> VisionRunner:
    _refuse_others(task, ("transformers",), _TRANSFORMERS, config)
    if source.url is not None:
        raise InputError(f"The task {task} does not run on a server. Name a hub id or a folder.")
    dtype = dtype_for(config)
    if source.variant or (config.quant and not dtype):
        raise InputError(f"A vision model has no quant {source.variant or config.quant}. Use dtype instead.")
    _require({"transformers", "torch"}, task)
    folder = source.folder if source.model is None else None

    def load() -> VisionEngine:
        from nbkit.backends.vision.hf_engine import TransformersVision
        from nbkit.backends.vision.hf_loading import adopt, load

        parts = adopt(task, source, config, dtype) if folder is None else load(task, folder, config, dtype)
        return TransformersVision(task, source, *parts, config)

    return VisionRunner(lambda: Owner(load))


def open_ocr(given: object, config: ModelConfig) -> VisionRunner:
    if given is not None:
        raise InputError("OCR takes no source. Leave it out, and pass your own files as det_model and rec_model.")
    _refuse_others("ocr", ("rapidocr", "onnx"), _OCR, config)
    if config.dtype not in (None, "float32"):
        raise InputError(f"OCR runs its ONNX files as they are, not in {config.dtype}. Leave out dtype.")
    _require({"rapidocr", "onnxruntime"}, "ocr")
    return VisionRunner(lambda: Owner[VisionEngine](lambda: OcrEngine(config)))


def open_custom(given: object, config: ModelConfig) -> VisionRunner:
    if not callable(given):
        checks.refuse("The source of a custom task", "a function that takes a PIL image", given)
    _refuse_others("custom", ("python",), (), config)
    return VisionRunner(lambda: InPlace(CustomEngine(given)))


def _refuse_others(task: str, backends: tuple[str, ...], options: Collection[str], config: ModelConfig) -> None:
    if config.backend not in (None, *backends):
        raise InputError(f"The task {task} runs on {backends[0]}, not on {config.backend}. Leave out backend.")
    registry.refuse_other_options(f"{backends[0]} vision", options, config)


def _require(packages: set[str], task: str) -> None:
    if missing := sorted(package for package in packages if not importlib.util.find_spec(package)):
        raise LoadError(f"The task {task} needs {' and '.join(missing)}. Run: %pip install {' '.join(missing)}")
