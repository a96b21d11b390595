"""Each vision task against transformers' own pipelines."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import nbkit
from nbkit import NbkitError
from nbkit.core import machine
from nbkit.engines.transformers import segmentation
from tests.support import drawn_shapes, tiny_vision
from tests.support.kernel import ROOT
from tests.support.photos import CAT, COFFEE, sideways
from tests.support.tiny_vision import assert_as_pipeline, in_memory

RESNET, DINO = "microsoft/resnet-50", "facebook/dinov2-small"


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return tiny_vision.saved("vit", tmp_path_factory.mktemp("vit"))


class TestClassification:
    def test_resnet_agrees_with_the_pipeline(self):
        with nbkit.load(RESNET) as model:
            first, second = model.infer(CAT), model.infer(sideways(Image.open(CAT)), threshold=0.01)
        assert (type(model), model.task, model.info.precision) == (nbkit.CVModel, "classify", "float32")
        expected = transformers.pipeline("image-classification", RESNET)(str(CAT))
        assert_as_pipeline(first, expected)
        assert_as_pipeline(second, [each for each in expected if each["score"] >= 0.01])
        assert (first[0].label, first[0].class_id, first[0].bbox) == ("Egyptian cat", 285, None)
        assert first.profile.load_time_s > 0
        assert (second.profile.load_time_s, second.profile.stop_reason) == (None, "completed")
        assert second.profile.total_time_s > 0
        assert second.profile.peak_memory_bytes > 10**8

    def test_independent_labels_do_not_sum_to_one(self, tmp_path):
        folder = tiny_vision.saved("vit", tmp_path, problem_type="multi_label_classification")
        expected = transformers.pipeline("image-classification", folder)(str(CAT), top_k=3)
        assert_as_pipeline(nbkit.load(folder).infer(CAT, top_k=3), expected)

    def test_half_precision_and_threads(self, vit):
        model, threads = nbkit.load(vit, dtype="bfloat16", n_threads=1), torch.get_num_threads()
        with ThreadPoolExecutor(3) as pool:
            tops = [results[0] for results in pool.map(model.infer, [CAT] * 3)]
        assert tops[0] == tops[1] == tops[2]
        assert tops[0].confidence == pytest.approx(nbkit.load(vit).infer(CAT)[0].confidence, abs=0.05)
        assert (model.info.precision, torch.get_num_threads()) == ("bfloat16", threads)


class TestDetection:
    def test_detr_and_a_timm_classifier_agree_with_the_pipelines_on_a_sideways_photograph(self):
        overlay = ROOT / ".venv/timm"
        assert overlay.is_dir(), "make .venv/timm/.done"
        env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(overlay), str(ROOT)])}
        child = subprocess.run(
            [sys.executable, "-m", "tests.support.with_timm"], env=env, capture_output=True, text=True
        )
        assert child.returncode == 0, child.stderr
        found = json.loads(child.stdout.splitlines()[-1])
        assert found.keys() == {"detect", "classify"}
        assert {"cup", "spoon"} <= {each["label"] for each in found["detect"][0]}
        for ours, theirs in found.values():
            for one, other in zip(ours, sorted(theirs, key=lambda each: -each["score"]), strict=True):
                assert (one["label"], one["score"]) == (other["label"], pytest.approx(other["score"], abs=1e-4))
                if "box" in other:  # the pipeline cuts to whole pixels, and lets a box overshoot
                    assert one["box"] == pytest.approx(np.clip([*other["box"].values()], 0, [600, 400] * 2), abs=1)

    def test_without_timm_it_says_what_to_install(self):
        with pytest.raises(NbkitError, match="%pip install timm"):
            nbkit.load(task="detect")

    def test_a_model_that_is_being_trained_is_left_as_it_was(self):
        cv, model, _ = in_memory("segformer")
        expected, state = cv.infer(CAT), {name: value.clone() for name, value in model.state_dict().items()}
        model.train()
        assert list(cv.infer(CAT)) == list(expected)
        assert all(module.training for module in model.modules())
        assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())

    def test_finding_nothing_is_said(self):
        cv, *_ = in_memory("detr")
        assert len(cv.infer(CAT, threshold=0, top_k=2)) == 2
        nothing = cv.infer(CAT, threshold=1)
        assert "Nothing was found with a confidence of 1 or more" in nothing._repr_mimebundle_()["text/html"]
        assert nothing.to_frame().shape == (0, 10)


class TestSegmentation:
    @pytest.mark.parametrize(
        ("family", "kind"),
        [
            ("detr-panoptic", None),
            ("detr-panoptic", "instance"),
            ("mask2former", None),
            ("mask2former", "semantic"),
            ("segformer", None),
        ],
    )
    def test_masks_are_the_pipeline_s(self, family, kind, tmp_path):
        folder = tiny_vision.saved(family, tmp_path)
        options = {} if kind == "semantic" or family == "segformer" else {"threshold": 0.1}
        results = nbkit.load(folder).infer(sideways(Image.open(COFFEE)), segmentation=kind, **options)
        expected = transformers.pipeline("image-segmentation", folder)(str(COFFEE), subtask=kind, **options)
        assert len(results) == len(expected) >= (1 if kind == "semantic" else 2)
        ours = {each.mask.tobytes(): (each.label, each.confidence, each.bbox.corners) for each in results}
        for each in expected:
            score = each["score"] and pytest.approx(each["score"], abs=1e-5)
            assert ours[(np.asarray(each["mask"]) > 0).tobytes()] == (each["label"], score, each["mask"].getbbox())

    def test_instances_may_overlap(self):
        cv, model, processor = in_memory("mask2former")
        results = cv.infer(COFFEE, segmentation="instance", threshold=0)
        with torch.no_grad():
            outputs = model(**processor(images=Image.open(COFFEE), return_tensors="pt"))
        options = {"threshold": 0, "target_sizes": [(400, 600)], "return_binary_maps": True}
        maps = processor.post_process_instance_segmentation(outputs, **options)[0]["segmentation"].numpy() > 0
        assert sorted(each.mask.tobytes() for each in results) == sorted(each.tobytes() for each in maps)
        assert maps.sum(0).max() > 1

    def test_a_large_image_s_masks_are_enlarged(self, monkeypatch):
        cv, *_ = in_memory("segformer")
        (exact,) = cv.infer(COFFEE, top_k=1)
        monkeypatch.setattr(segmentation, "WORKING_PIXELS", 300 * 200)
        assert 0.95 < (cv.infer(COFFEE)[0].mask == exact.mask).mean() < 1
        monkeypatch.setattr(machine, "available_memory", lambda: 300_000)
        with pytest.raises(NbkitError, match=r"masks of this image need .* top_k"):
            cv.infer(COFFEE)

    def test_what_a_semantic_model_lacks_is_refused(self):
        cv, *_ = in_memory("segformer")
        with pytest.raises(NbkitError, match=r"no panoptic segmentation\. Use semantic"):
            cv.infer(CAT, segmentation="panoptic")
        with pytest.raises(NbkitError, match="no threshold"):
            cv.infer(CAT, threshold=0.5)

    def test_a_model_that_reads_tiles_gives_semantic_masks(self, tmp_path):
        folder = tiny_vision.saved("eomt", tmp_path, do_split_image=True, size={"shortest_edge": 64})
        expected = transformers.pipeline("image-segmentation", folder)(str(COFFEE), subtask="semantic")
        cv = nbkit.load(folder)
        masks = {each["label"]: (np.asarray(each["mask"]) > 0).tobytes() for each in expected}
        assert {each.label: each.mask.tobytes() for each in cv.infer(COFFEE)} == masks
        with pytest.raises(NbkitError, match="no panoptic segmentation"):
            cv.infer(COFFEE, segmentation="panoptic")

    def test_numbers_that_are_not_finite_make_no_mask(self):
        cv, model, _ = in_memory("segformer")
        model.decode_head.classifier.bias.data[1] = torch.nan
        with pytest.raises(NbkitError, match="not finite"):
            cv.infer(CAT)


class TestTrainedSegmentation:
    """Expected masks are the shapes as they were drawn."""

    @pytest.fixture(scope="class")
    @classmethod
    def mask2former(cls):
        return drawn_shapes.mask2former()

    @pytest.mark.parametrize("size", [(600, 400), (900, 1500)])
    def test_instances_lie_on_their_shapes(self, mask2former, size):
        (model, processor), (image, classes) = mask2former, drawn_shapes.scene(1, size)
        results = nbkit.load(model, tokenizer=processor).infer(sideways(image), segmentation="instance", threshold=0.7)
        assert (len(results), results.notes) == (3, ())
        assert min(drawn_shapes.overlaps(results, classes)) > 0.75

    def test_padding_is_not_taken_for_the_image(self, mask2former):
        (model, processor), (image, classes) = mask2former, drawn_shapes.scene(1, (600, 400))
        padding = type(processor)(size=dict(processor.size), pad_size={"height": 64, "width": 96})
        results = nbkit.load(model, tokenizer=padding).infer(image, segmentation="instance", threshold=0.5)
        assert min(drawn_shapes.overlaps(results, classes)) > 0.7

    def test_panoptic_masks_that_take_in_the_ground_have_a_note(self, mask2former):
        (model, processor), (image, classes) = mask2former, drawn_shapes.scene(1, (600, 400))
        results = nbkit.load(model, tokenizer=processor).infer(image)
        assert sum(each.mask for each in results).all()
        (share,) = re.findall(r"in (\d+)% of the image.*use instance", *results.notes)
        assert int(share) / 100 == pytest.approx((classes == 0).mean(), abs=0.05)
        first = nbkit.load(model, tokenizer=processor).infer(image, top_k=1)
        assert first.notes != results.notes

    def test_a_processor_that_crops_does_not_shift_the_masks(self):
        (model, processor), (image, classes) = drawn_shapes.segformer(), drawn_shapes.scene(1, (600, 400))
        assert min(drawn_shapes.overlaps(nbkit.load(model, tokenizer=processor).infer(image), classes)) > 0.75


class TestEmbedding:
    def test_dinov2_agrees_with_the_pipeline(self, tmp_path):
        with nbkit.load(DINO) as model:
            results = model.infer(CAT)
        expected = transformers.pipeline("image-feature-extraction", DINO)(str(CAT), pool=True)[0]
        assert (len(results), results[0].embedding.dtype) == (1, np.float32)
        assert results[0].embedding == pytest.approx(expected, abs=1e-4)
        assert "384 dimensions" in results._repr_mimebundle_()["text/html"]
        with pytest.raises(NbkitError, match=r"numpy\.save"):
            results.save(tmp_path / "a.png")

    def test_clip_gives_the_vector_that_is_compared_with_text(self, tmp_path):
        model, processor = tiny_vision.made("clip")
        inputs = processor(images=Image.open(CAT), return_tensors="pt")
        expected = model(input_ids=torch.tensor([[0, 1]]), **inputs).image_embeds[0].tolist()
        vector = nbkit.load(tiny_vision.saved("clip", tmp_path)).infer(CAT)[0].embedding
        assert vector / np.linalg.norm(vector) == pytest.approx(expected, abs=1e-5)

    def test_a_classifier_gives_what_its_head_reads(self, vit):
        adopted, model, processor = in_memory("vit", task="embed-image")
        logits = model(**processor(images=Image.open(CAT), return_tensors="pt")).logits[0].tolist()
        for cv in (adopted, nbkit.load(vit, task="embed-image")):
            assert model.classifier(torch.tensor(cv.infer(CAT)[0].embedding)).tolist() == pytest.approx(
                logits, abs=1e-5
            )
