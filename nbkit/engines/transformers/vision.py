"""Classifying, detecting, segmenting and embedding with a transformers model."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from nbkit.core.config import ModelConfig
from nbkit.core.errors import EngineError, InputError, LoadError
from nbkit.engines.transformers import segmentation
from nbkit.engines.transformers.loader import LoadedModel, explained, muted, read_config
from nbkit.engines.vision import VisionOutput, VisionRequest, box_within
from nbkit.results.vision import CVResult
from nbkit.sources.source import Source

_AUTO_CLASSES = {
    "classify": ("AutoModelForImageClassification",),
    "detect": ("AutoModelForObjectDetection",),
    "segment": tuple(f"AutoModelFor{kind}Segmentation" for kind in ("Universal", "Instance", "Semantic")),
    "embed-image": ("AutoModel",),
}
MAX_ASPECT = 100
"""Processors enlarge the short side to some hundred pixels, so a thin strip could fill the memory."""


class TransformersVision:
    def __init__(self, task: str, source: Source, config: ModelConfig) -> None:
        settings = read_config(source, config)
        auto_class = _auto_class(task, settings) if source.model is None else None
        self._processor = processor = _image_processor(source)
        optional = ("pooler.",) if task == "embed-image" else ()
        cure = f"Name a checkpoint that was trained to {task}, or leave out task."
        self._loaded = loaded = LoadedModel(source, config, settings, auto_class, optional=optional, cure=cure)
        if loaded.missing:  # ViT has a pooler that most checkpoints never trained
            loaded.model.pooler = None
        if task == "embed-image" and source.model is not None and not hasattr(loaded.model, "get_image_features"):
            loaded.model = loaded.model.base_model
        can = {"detect": hasattr(processor, "post_process_object_detection"), "segment": segmentation.kinds(processor)}
        if not can.get(task, True):
            raise LoadError(f"{type(processor).__name__} has no task {task}. Leave out task, or name another model.")
        if task == "classify" and getattr(settings, "problem_type", None) == "regression":
            raise LoadError("This model gives quantities, not labels. Wrap it in a function, and load that.")
        self._task, self._check_memory = task, config.check_memory
        self.info, self.memory_bytes, self.close = loaded.info, loaded.memory_bytes, loaded.close

    def run(self, request: VisionRequest) -> VisionOutput:
        image = request.image
        if max(image.size) > MAX_ASPECT * min(image.size):
            raise InputError(
                f"The image is {image.width:,} × {image.height:,}, and one side may be at most {MAX_ASPECT} times the "
                "other. Crop it."
            )
        tasks = {"classify": self._classify, "detect": self._detect}
        with self._loaded.running():
            if self._task == "segment":
                return self._segment(self._loaded.model, request)
            return VisionOutput(tasks.get(self._task, self._embed)(self._loaded.model, request))

    def _classify(self, model: Any, request: VisionRequest) -> list[CVResult]:
        logits = self._outputs(model, request).get("logits")
        if logits is None or logits.ndim != 2:
            raise InputError(f"{type(model).__name__} does not classify an image. Load it without task.")
        multi_label = model.config.problem_type == "multi_label_classification" or logits.shape[1] == 1
        scores = _finite(logits)[0].sigmoid() if multi_label else _finite(logits)[0].softmax(-1)
        order = scores.argsort(descending=True, stable=True)
        order = order[scores[order] >= request.threshold]
        return [self._result(index, confidence=float(scores[index])) for index in order[: request.top_k].tolist()]

    def _detect(self, model: Any, request: VisionRequest) -> list[CVResult]:
        outputs = self._outputs(model, request)
        _finite(outputs.pred_boxes)
        found = self._processor.post_process_object_detection(
            outputs, threshold=request.threshold, target_sizes=[request.image.size[::-1]]
        )[0]
        rows = zip(*(found[name].tolist() for name in ("scores", "labels", "boxes")), strict=True)
        return [
            self._result(index, confidence=score, bbox=box_within(request.image.size, corners))
            for score, index, corners in sorted(rows, reverse=True)[: request.top_k]
        ]

    def _segment(self, model: Any, request: VisionRequest) -> VisionOutput:
        processor = self._processor
        kind = segmentation.chosen_kind(processor, request)
        inputs = segmentation.whole_image(processor, request.image)
        outputs = self._forward(model, inputs)
        for name in outputs.keys() & {*segmentation.CLASS_LOGITS, *segmentation.MASK_LOGITS}:
            _finite(outputs[name])
        segmentation.cut_padding(outputs, inputs)
        found = segmentation.segments(processor, outputs, kind, request, check_memory=self._check_memory)
        notes = segmentation.overflow_notes(processor, outputs, kind, request.threshold, found)
        return VisionOutput([self._result(**fields) for fields in found], notes=notes)

    def _embed(self, model: Any, request: VisionRequest) -> list[CVResult]:
        outputs = self._outputs(getattr(model, "get_image_features", model), request)
        vector = outputs.get("image_embeds", outputs.get("pooler_output"))
        if vector is None:
            states = outputs["last_hidden_state"]
            has_class_token = any(name.endswith("cls_token") for name, _ in model.named_parameters())
            vector = states[:, 0] if has_class_token else states.mean(1 if states.ndim == 3 else (2, 3))
        return [CVResult(embedding=_finite(vector).flatten().numpy().copy())]

    def _outputs(self, forward: Any, request: VisionRequest) -> Any:
        return self._forward(forward, self._processor(images=[request.image], return_tensors="pt"))

    def _forward(self, forward: Any, inputs: Any) -> Any:
        """On the host and in float32, where post-processing loses nothing."""
        model = self._loaded.model
        outputs = forward(**inputs.to(model.dtype).to(model.device), return_dict=True)
        for name, value in list(outputs.items()):
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                outputs[name] = value.float().cpu()
        return outputs

    def _result(self, class_id: int, **fields: Any) -> CVResult:
        label = (self._loaded.model.config.id2label or {}).get(class_id)
        return CVResult(None if label is None else str(label), class_id=class_id, **fields)


def _auto_class(task: str, settings: Any) -> Any:
    if settings.model_type == "oneformer":
        raise LoadError("OneFormer needs a prompt for each task. Pass its transformers pipeline to nbkit.load instead.")
    for name in _AUTO_CLASSES[task]:
        auto_class = getattr(transformers, name)
        if type(settings) in auto_class._model_mapping or name in getattr(settings, "auto_map", {}):  # noqa: SLF001
            return auto_class
    raise LoadError(f"A {settings.model_type} model has no task {task}. Leave out task, or name another model.")


def _image_processor(source: Source) -> Any:
    if source.model is not None:
        processor = getattr(source.tokenizer, "image_processor", source.tokenizer)
        if not hasattr(processor, "preprocess"):
            raise InputError(f"A {type(processor).__name__} takes no images. Pass the image processor as tokenizer.")
        return processor
    try:
        with explained(source), muted():
            return transformers.AutoImageProcessor.from_pretrained(
                source.folder, trust_remote_code=source.trust_remote_code
            )
    except OSError:
        raise LoadError(
            f"{source.folder} has no preprocessor_config.json, which says how to prepare an image. "
            "Name a vision model, or save its image processor there."
        ) from None


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.isfinite().all():
        raise EngineError(
            "The model gave numbers that are not finite. Load it with dtype float32, or check its weights."
        )
    return tensor
