"""Getting a transformers vision model and its image processor."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from nbkit.backends import weights
from nbkit.backends.hf import quantized
from nbkit.backends.hf.loading import require_as_it_is, torch_device
from nbkit.backends.hf.pretrained import muted, pretrained, require_whole
from nbkit.backends.hf.running import free_memory
from nbkit.backends.sources import Source
from nbkit.backends.weights import require_room
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError

_AUTO_CLASSES = {
    "classify": ("AutoModelForImageClassification",),
    "detect": ("AutoModelForObjectDetection",),
    "segment": (
        "AutoModelForUniversalSegmentation",
        "AutoModelForInstanceSegmentation",
        "AutoModelForSemanticSegmentation",
    ),
    "embed-image": ("AutoModel",),
}
_OPTIONAL = ("timm", "torchvision", "scipy")


def load(task: str, folder: Path, config: ModelConfig, dtype_name: str | None) -> tuple[Any, Any]:
    """The model and its image processor."""
    device, dtype = torch_device(config.device), getattr(torch, dtype_name or "float32")
    own_code = weights.read_settings(folder / "config.json").get("auto_map", {})
    trust = {"trust_remote_code": config.trust_remote_code}
    with _explaining(), muted():
        settings = transformers.AutoConfig.from_pretrained(folder, **trust)
        auto = _auto_class(task, settings, own_code)
        quantized.prepare(settings, device)
        if config.check_memory:
            require_room(quantized.loaded_bytes(auto, folder, settings, dtype, device), free_memory(device))
        processor = _processor(folder, trust)
        model, missing = pretrained(auto, folder, settings, dtype, device, config)
    missing = [key for key in missing if not key.endswith("num_batches_tracked")]
    if task == "embed-image" and missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None  # ViT has one that most checkpoints never trained
    else:
        require_whole(missing, f"Name a checkpoint that was trained to {task}, or leave out task.")
    return model, processor


def adopt(task: str, source: Source, config: ModelConfig, dtype_name: str | None) -> tuple[Any, Any]:
    """The caller's own model, which is used as it is."""
    model, processor = source.model, getattr(source.tokenizer, "image_processor", source.tokenizer)
    if not hasattr(processor, "preprocess"):
        raise InputError(f"A {type(processor).__name__} takes no images. Pass the image processor as tokenizer.")
    require_as_it_is(model, config, dtype_name)
    headless = task == "embed-image" and not hasattr(model, "get_image_features")
    return model.base_model if headless else model, processor


def _auto_class(task: str, settings: Any, own_code: dict[str, str]) -> Any:
    if settings.model_type == "oneformer":
        raise LoadError("OneFormer needs a prompt for each task. Pass its transformers pipeline to nbkit.load instead.")
    for name in _AUTO_CLASSES[task]:
        if type(settings) in (auto := getattr(transformers, name))._model_mapping or name in own_code:
            return auto
    raise LoadError(f"A {settings.model_type} model has no task {task}. Leave out task, or name another model.")


def _processor(folder: Path, trust: dict[str, Any]) -> Any:
    try:
        return transformers.AutoImageProcessor.from_pretrained(folder, **trust)
    except OSError:
        raise LoadError(
            f"{folder} has no preprocessor_config.json, which says how to prepare an image. "
            "Name a vision model, or save its image processor there."
        ) from None


@contextmanager
def _explaining() -> Iterator[None]:
    """Restates what transformers asks for."""
    try:
        yield
    except (ImportError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise weights.refuse_remote_code("This model") from None
        for name in _OPTIONAL:
            if name in str(error).lower() and not importlib.util.find_spec(name):
                raise LoadError(f"This model needs {name}. Run: %pip install {name}, and restart the kernel.") from None
        raise
