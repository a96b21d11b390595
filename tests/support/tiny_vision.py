"""Tiny vision models with random weights, each with its image processor."""

import pytest
import torch
import transformers as hf
from PIL import Image

import nbkit
from tests.support.photos import COFFEE

LABELS = {"id2label": dict(enumerate(["sky", "road", "tree", "car"]))}
_SQUARE = {"height": 64, "width": 64}
_SHORT_SIDE = {"shortest_edge": 64, "longest_edge": 96}
_VIT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32, "image_size": 64}
_LAYERS = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 3, **LABELS}


def _backbone():
    stages = {"hidden_sizes": [16] * 4, "depths": [1] * 4, "out_indices": [1, 2, 3, 4]}
    return hf.ResNetConfig(embedding_size=16, layer_type="basic", **stages)


def _detr(kind):
    config = hf.DetrConfig(backbone_config=_backbone(), d_model=128, encoder_ffn_dim=32, decoder_ffn_dim=32, **_LAYERS)
    return kind(config), hf.DetrImageProcessorPil(size=_SHORT_SIDE)


def _mask2former(**settings):
    sizes = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim"], 32)
    config = hf.Mask2FormerConfig(backbone_config=_backbone(), dim_feedforward=32, **sizes, **_LAYERS | settings)
    return hf.Mask2FormerForUniversalSegmentation(config), hf.Mask2FormerImageProcessorPil(size=_SQUARE)


def _segformer(**settings):
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 16}
    config = hf.SegformerConfig(**sizes, **LABELS | settings)
    return hf.SegformerForSemanticSegmentation(config), hf.SegformerImageProcessorPil(size=_SQUARE)


def _eomt(**processing):
    config = hf.EomtConfig(**_VIT | {"num_hidden_layers": 2}, num_blocks=1, num_queries=3, **LABELS)
    return hf.EomtForUniversalSegmentation(config), hf.EomtImageProcessorPil(**processing)


def _clip():
    config = hf.CLIPConfig(
        text_config={**_VIT, "vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1},
        vision_config=_VIT,
        projection_dim=12,
    )
    return hf.CLIPModel(config), hf.CLIPImageProcessorPil(size={"shortest_edge": 64}, crop_size=_SQUARE)


def _vit(**settings):
    config = hf.ViTConfig(**_VIT, **{**LABELS, **settings})
    return hf.ViTForImageClassification(config), hf.ViTImageProcessorPil(size=_SQUARE)


_MAKERS = {
    "detr": lambda: _detr(hf.DetrForObjectDetection),
    "detr-panoptic": lambda: _detr(hf.DetrForSegmentation),
    "mask2former": _mask2former,
    "segformer": _segformer,
    "eomt": _eomt,
    "clip": _clip,
    "vit": _vit,
}


def untrained(family, **settings):
    return _MAKERS[family](**settings)


def made(family, **settings):
    """Its weights are wider than those that training starts from, with which every pixel would look alike."""
    torch.manual_seed(5)  # with which each family finds several segments
    model, processor = untrained(family, **settings)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=3 if "quer" in name and "proj" not in name else weight[0].numel() ** -0.5)
    model.eval()
    if family == "detr-panoptic":  # only the last channels tell its queries apart
        model.mask_head.conv1.conv.weight.data[:, -8:] *= 100
    for name, layer in model.named_modules():
        if name.endswith(("class_predictor", "class_labels_classifier")):
            layer.bias.data[-1] = -9  # the class "no object"
        if name.endswith(("mask_projection", "mask_head.output_conv")):
            _centre(layer, model, processor)
    return model, processor


@torch.no_grad()
def _centre(layer, model, processor):
    """So that a mask covers some of a photograph, not all or none."""
    means = []
    with layer.register_forward_hook(lambda _, __, output: means.append(output.mean((0, 2, 3)))):
        model(**processor(images=Image.open(COFFEE), return_tensors="pt"))
    layer.bias -= means[0]


def saved(family, folder, **settings):
    for part in made(family, **settings):
        part.save_pretrained(folder)
    return str(folder)


def labels(results):
    return [result.label for result in results]


def assert_as_pipeline(results, expected):
    assert labels(results) == [each["label"] for each in expected]
    assert [each.confidence for each in results] == pytest.approx([each["score"] for each in expected], abs=1e-5)


def in_memory(family, **options):
    model, processor = made(family)
    return nbkit.load(model, tokenizer=processor, **options), model, processor
