"""What a model is for, from its own files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbkit.core.errors import InputError, did_you_mean

TASKS = {
    "generate": ("text-generation",),
    "vlm": ("image-text-to-text", "vision"),
    "embed": ("embedding", "embeddings", "feature-extraction", "sentence-similarity"),
    "transcribe": ("automatic-speech-recognition", "asr"),
    "classify": ("classification", "image-classification"),
    "detect": ("detection", "object-detection"),
    "segment": ("segmentation", "image-segmentation"),
    "ocr": (),
    "embed-image": ("image-embedding", "image-feature-extraction"),
    "custom": (),
}
"""Each task's name, and its other names."""
_HEADS = {
    "classify": ("ForImageClassification", "ForImageClassificationWithTeacher"),
    "detect": ("ForObjectDetection",),
    "segment": ("Segmentation",),
    "embed": ("Model", "ForMaskedLM", "ForPreTraining"),
}


def task_named(name: str) -> str:
    known = {other: task for task, others in TASKS.items() for other in (task, *others)}
    if (task := known.get(name.lower().replace("_", "-"))) is None:
        raise InputError(f"There is no task {name}.{did_you_mean(name, known)} Choose from {', '.join(TASKS)}.")
    return task


def task_in(settings: Mapping[str, Any]) -> str:
    """The task of a transformers model with this config.json."""
    head = str((settings.get("architectures") or [settings.get("architecture") and "ForImageClassification"])[0])
    if settings.get("model_type") == "whisper":
        return "transcribe"
    if head.endswith("LMHeadModel") or "auto_map" in settings:
        return "generate"
    task = next((task for task, heads in _HEADS.items() if head.endswith(heads)), "generate")
    sees = "vision_config" in settings or ("num_channels" in settings and "vocab_size" not in settings)
    if task == "embed" and sees:
        return "embed-image"
    # A decoder saved without its head is more likely a mistake than an embedding model.
    return "generate" if task == "embed" and "num_key_value_heads" in settings else task
