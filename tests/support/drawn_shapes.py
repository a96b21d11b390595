"""Drawn shapes with their true masks, and tiny segmentation models that learn them in a few seconds."""

import random

import numpy as np
import torch
import transformers as hf
from PIL import Image, ImageDraw
from torch.nn import functional

from tests.support import tiny_vision

COLOURS = {"disc": "#d62728", "square": "#2ca02c", "triangle": "#1f77b4"}
_SIDE = 64
_SQUARE = {"height": _SIDE, "width": _SIDE}


def scene(seed, size=(_SIDE, _SIDE)):
    """A picture with one of each shape on grey, and a map of it: 0 for the ground, and from 1 for the shapes."""
    draw = random.Random(seed)
    image, classes = Image.new("RGB", size, (draw.randrange(256),) * 3), Image.new("L", size)
    corners = draw.sample([(0, 0), (0, 0.5), (0.5, 0), (0.5, 0.5)], 3)
    for number, ((name, colour), corner) in enumerate(zip(COLOURS.items(), corners, strict=True), 1):
        share = draw.uniform(0.3, 0.48)
        left, top = ((start + draw.uniform(0, 0.5 - share)) * side for start, side in zip(corner, size, strict=True))
        right, bottom = left + share * size[0], top + share * size[1]
        for pen, fill in ((ImageDraw.Draw(image), colour), (ImageDraw.Draw(classes), number)):
            if name == "triangle":
                pen.polygon([(left, bottom), (right, bottom), (left, top)], fill)
            else:
                (pen.ellipse if name == "disc" else pen.rectangle)((left, top, right, bottom), fill)
    return image, np.asarray(classes)


def overlaps(results, classes):
    """Each shape's intersection over union with its mask."""
    found = {result.label: result.mask for result in results}
    true = {name: classes == number for number, name in enumerate(COLOURS, 1)}
    return [(mask & found[name]).sum() / (mask | found[name]).sum() for name, mask in true.items()]


def _trained(model, processor, loss, rate, **uncropped):
    scenes = [scene(seed) for seed in range(100, 164)]
    pixels = processor(images=[image for image, _ in scenes], return_tensors="pt", **uncropped)["pixel_values"]
    maps = torch.tensor(np.stack([classes for _, classes in scenes])).long()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # beside another test, two threads take twenty times as long
    try:
        for _ in range(60):
            batch = torch.randperm(len(scenes))[:4]
            optimizer.zero_grad()
            loss(model(pixels[batch]), maps[batch]).backward()
            optimizer.step()
    finally:
        torch.set_num_threads(threads)
    return model.eval(), processor


def segformer():
    """A semantic model, with the processor of MobileNetV2's DeepLabV3, which crops to the centre."""

    def loss(outputs, maps):
        return functional.cross_entropy(functional.interpolate(outputs.logits, _SIDE, mode="bilinear"), maps)

    torch.manual_seed(0)
    settled = {"drop_path_rate": 0, "classifier_dropout_prob": 0, "initializer_range": 0.2}
    model, _ = tiny_vision.untrained("segformer", id2label=dict(enumerate(["ground", *COLOURS])), **settled)
    processor = hf.MobileNetV2ImageProcessorPil(size={"shortest_edge": _SIDE + 4}, crop_size=_SQUARE)
    return _trained(model, processor, loss, 1e-2, do_resize=False)


def mask2former():
    """A model that knows objects and no ground, as one trained on COCO's instances does. Each query learns a shape."""

    def loss(outputs, maps):
        true = functional.one_hot(maps, 4).permute(0, 3, 1, 2)[:, 1:].float()
        masks = functional.interpolate(outputs.masks_queries_logits, _SIDE, mode="bilinear")
        named = functional.cross_entropy(outputs.class_queries_logits.flatten(0, 1), torch.arange(3).repeat(len(maps)))
        return 5 * functional.binary_cross_entropy_with_logits(masks, true) + named

    torch.manual_seed(0)
    return _trained(*tiny_vision.untrained("mask2former", id2label=dict(enumerate(COLOURS))), loss, 5e-3)
