"""Classifying, detecting, segmenting and embedding with a transformers model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from nbkit.backends.hf.running import identity, release, running, used_memory
from nbkit.backends.sources import Source
from nbkit.backends.vision.options import TOP_LABELS, InferOptions
from nbkit.backends.vision.runner import Found, box_within
from nbkit.backends.vision.segments import segmentation_kind, segmentations, segments
from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import EngineError, InputError, LoadError
from nbkit.results.vision import CVResult

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_ASPECT = 100
"""Processors enlarge the short side to some hundred pixels, so a thin strip could fill the memory."""


class TransformersVision:
    def __init__(self, task: str, source: Source, model: Any, processor: Any, config: ModelConfig) -> None:
        can = {"detect": hasattr(processor, "post_process_object_detection"), "segment": segmentations(processor)}
        if not can.get(task, True):
            raise LoadError(f"{type(processor).__name__} has no task {task}. Leave out task, or name another model.")
        if task == "classify" and getattr(model.config, "problem_type", None) == "regression":
            raise LoadError("This model gives quantities, not labels. Wrap it in a function, and load that.")
        self._task, self._model, self._processor = task, model, processor
        self._device: torch.device = model.device
        self._threads = config.n_threads or min(torch.get_num_threads(), machine.cpu_count())
        self._check_memory = config.check_memory
        self.info = identity(source, model)

    def run(self, image: Image, options: InferOptions) -> Found:
        if max(image.size) > MAX_ASPECT * min(image.size):
            raise InputError(
                f"The image is {image.width:,} × {image.height:,}, and one side may be at most {MAX_ASPECT} times the "
                "other. Crop it."
            )
        tasks = {"classify": self._classify, "detect": self._detect, "segment": self._segment}
        with running(self._model, self._threads):
            return Found(tasks.get(self._task, self._embed)(image, options))

    def memory_bytes(self) -> int:
        return used_memory(self._device)

    def close(self) -> None:
        self._model = None
        release(self._device)

    def _classify(self, image: Image, options: InferOptions) -> list[CVResult]:
        logits = self._outputs(self._model, image).get("logits")
        if logits is None or logits.ndim != 2:
            raise InputError(f"{type(self._model).__name__} does not classify an image. Load it without task.")
        independent = self._model.config.problem_type == "multi_label_classification" or logits.shape[1] == 1
        scores = _finite(logits)[0].sigmoid() if independent else _finite(logits)[0].softmax(-1)
        order = scores.argsort(descending=True, stable=True)
        order = order[scores[order] >= options.threshold_for("classify")]
        most = options.top_k or (TOP_LABELS if options.threshold is None else None)
        return [self._named(index, confidence=float(scores[index])) for index in order[:most].tolist()]

    def _detect(self, image: Image, options: InferOptions) -> list[CVResult]:
        outputs = self._outputs(self._model, image)
        _finite(outputs.pred_boxes)
        found = self._processor.post_process_object_detection(
            outputs, threshold=options.threshold_for("detect"), target_sizes=[image.size[::-1]]
        )[0]
        rows = zip(*(found[name].tolist() for name in ("scores", "labels", "boxes")), strict=True)
        return [
            self._named(index, confidence=score, bbox=box_within(image.size, corners))
            for score, index, corners in sorted(rows, reverse=True)[: options.top_k]
        ]

    def _segment(self, image: Image, options: InferOptions) -> list[CVResult]:
        kind = segmentation_kind(self._processor, options)
        outputs = self._outputs(self._model, image)
        found = segments(self._processor, outputs, kind, image.size, options, check_memory=self._check_memory)
        return [self._named(**fields) for fields in found]

    def _embed(self, image: Image, _: InferOptions) -> list[CVResult]:
        outputs = self._outputs(getattr(self._model, "get_image_features", self._model), image)
        vector = outputs.get("image_embeds", outputs.get("pooler_output"))
        if vector is None:
            states = outputs["last_hidden_state"]
            has_class_token = any(name.endswith("cls_token") for name, _ in self._model.named_parameters())
            vector = states[:, 0] if has_class_token else states.mean(1 if states.ndim == 3 else (2, 3))
        return [CVResult(embedding=_finite(vector).flatten().numpy().copy())]

    def _outputs(self, forward: Any, image: Image) -> Any:
        """On the host and in float32, where post-processing loses nothing."""
        inputs = self._processor(images=[image], return_tensors="pt").to(self._model.dtype).to(self._model.device)
        outputs = forward(**inputs, return_dict=True)
        for name, value in list(outputs.items()):
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                outputs[name] = value.float().cpu()
        return outputs

    def _named(self, class_id: int, **fields: Any) -> CVResult:
        label = (self._model.config.id2label or {}).get(class_id)
        return CVResult(None if label is None else str(label), class_id=class_id, **fields)


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.isfinite().all():
        raise EngineError(
            "The model gave numbers that are not finite. Load it with dtype float32, or check its weights."
        )
    return tensor
