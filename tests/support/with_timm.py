"""Run with timm on the path: prints what nbkit and transformers' pipelines find with the models that need it."""

import json

import transformers
from PIL import Image

import nbkit
from tests.support.photos import COFFEE, sideways

found = {}
for task, source in [
    ("object-detection", "facebook/detr-resnet-50"),
    ("image-classification", "timm/resnet18.a1_in1k"),
]:
    with nbkit.load(source) as model:
        results = model.infer(sideways(Image.open(COFFEE)))
    ours = [{"label": each.label, "score": each.confidence, "box": each.bbox and each.bbox.corners} for each in results]
    found[model.task] = ours, transformers.pipeline(task, source)(str(COFFEE))
print(json.dumps(found))
