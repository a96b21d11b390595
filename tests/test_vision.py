"""`CVModel`: each task against transformers' own pipelines, OCR, custom functions and the results."""

import base64
import io
import json
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image

import nbkit
from nbkit import BoundingBox, CVResult, NbkitError
from nbkit.backends.vision import segments
from nbkit.core import machine
from tests.support import tiny_vision
from tests.support.hostile import HOSTILE
from tests.support.kernel import ROOT
from tests.support.photos import CAT, COFFEE, SCAN, sideways, written

RESNET, DINO = "microsoft/resnet-50", "facebook/dinov2-small"
LINES = {"Total due: $42.50": (40, 30), "Thank you": (300, 150)}
WHITE = Image.new("RGB", (400, 200), "white")


def given(*results, image=WHITE, **options):
    return nbkit.load(lambda _: results).infer(image, **options)


def labels(results):
    return [result.label for result in results]


def assert_as_pipeline(results, expected):
    assert labels(results) == [each["label"] for each in expected]
    assert [each.confidence for each in results] == pytest.approx([each["score"] for each in expected], abs=1e-5)


def in_memory(family, **options):
    model, processor = tiny_vision.made(family)
    return nbkit.load(model, tokenizer=processor, **options), model, processor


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
        assert len(results) == len(expected) > 1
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
        monkeypatch.setattr(segments, "WORKING_PIXELS", 300 * 200)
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


class TestRefusals:
    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"task": "detect"}, "vit model has no task detect"),
            ({"task": "classify", "backend": "llama_cpp"}, "runs on transformers"),
            ({"quant": "q4_k_m"}, "no quant"),
            ({"n_ctx": 64}, "no n_ctx"),
            ({"dictionary": "a.txt"}, "no dictionary"),
            ({"task": "ocr"}, "takes no source"),
            ({"task": "custom"}, "a function that takes a PIL image"),
        ],
    )
    def test_loading(self, vit, options, message):
        with pytest.raises(NbkitError, match=message):
            nbkit.load(vit, **options)

    def test_no_head_is_made_up(self):
        with pytest.raises(NbkitError, match="part of the model would be random"):
            nbkit.load(DINO, task="classify")

    def test_a_folder_needs_its_processor(self, tmp_path):
        tiny_vision.made("vit")[0].save_pretrained(tmp_path)
        with pytest.raises(NbkitError, match=r"no preprocessor_config\.json"):
            nbkit.load(tmp_path)

    def test_inferring_leaves_the_model_usable(self, vit):
        with nbkit.load(vit, max_image_pixels=150_000) as model:
            for image, options, message in [
                (CAT, {"top_k": 0}, "top_k must be"),
                (CAT, {"threshold": 50}, "from 0 to 1"),
                (CAT, {"treshold": 0.5}, "Did you mean threshold"),
                (CAT, {"segmentation": "semantic"}, "classify has no segmentation"),
                (COFFEE, {}, "150,000 pixels"),
                (Image.new("RGB", (9000, 1)), {}, "at most 100 times"),
                (b"junk", {}, "Cannot read"),
            ]:
                with pytest.raises(NbkitError, match=message):
                    model.infer(image, **options)
            assert [len(model.infer(Image.new("RGB", size))) for size in [(1, 1), (3, 3), (100, 1)]] == [4] * 3
        with pytest.raises(NbkitError, match="closed"):
            model.infer(CAT)

    def test_broken_weights_give_no_labels(self):
        cv, model, _ = in_memory("vit")
        model.classifier.bias.data[0] = float("nan")
        with pytest.raises(NbkitError, match="not finite"):
            cv.infer(CAT)


class TestOcr:
    @pytest.fixture(scope="class")
    @classmethod
    def ocr(cls):
        with nbkit.load(task="ocr") as model:
            yield model

    @pytest.fixture(scope="class")
    @classmethod
    def own(cls, tmp_path_factory):
        """rapidocr's detector, its reader with the list of characters taken out, and that list."""
        folder = distribution("rapidocr").locate_file("rapidocr/models")
        reader = onnx.load(next(folder.glob("*_rec_*.onnx")))
        characters = next(each.value for each in reader.metadata_props if each.key == "character").splitlines()
        del reader.metadata_props[:]
        onnx.save(reader, bare := tmp_path_factory.mktemp("ocr") / "my reader.onnx")
        return next(folder.glob("*_det_*.onnx")), bare, characters

    def test_it_reads_a_sideways_page_and_places_each_line_upright(self, ocr):
        page, inks = written(LINES)
        results = ocr.infer(sideways(page, "JPEG"))
        assert (results.text, results.image.size) == ("\n".join(LINES), page.size)
        for result, ink in zip(results, inks, strict=True):
            assert result.bbox.corners == pytest.approx(ink, abs=14)
            assert 0.9 < result.confidence <= 1

    def test_a_long_strip_is_placed_in_its_own_pixels(self, ocr):
        page, (ink,) = written({(text := "words at the far end of a banner"): (2400, 40)}, (4000, 200), letters=100)
        (result,) = ocr.infer(page)
        assert (result.text, result.bbox.corners) == (text, pytest.approx(ink, abs=40))

    def test_an_upside_down_line_is_read_too(self, ocr):
        page, _ = written(LINES)
        page.paste(page.crop((0, 120, 640, 240)).rotate(180), (0, 120))
        assert ocr.infer(page).text == "\n".join(LINES)

    def test_no_line_of_a_scan_is_turned_over(self, ocr):
        assert "found at the two extreme parts of the" in ocr.infer(SCAN).text

    def test_a_blank_gives_nothing(self, ocr, capfd):
        assert (len(results := ocr.infer(Image.new("RGB", (1, 1)))), results.text) == (0, "")
        assert capfd.readouterr() == ("", "")

    def test_own_models_and_dictionary(self, own, tmp_path):
        detector, reader, characters = own
        swapped = " \r\n".join(characters).translate(str.maketrans("ao", "oa"))
        (dictionary := tmp_path / "letters.txt").write_bytes(swapped.encode("utf-8-sig"))
        with nbkit.load(task="ocr", det_model=detector, rec_model=reader, dictionary=dictionary) as model:
            assert model.infer(written(LINES)[0]).text == "Tatol due: $42.50\nThonk yau"
            assert "my reader.onnx" in model.info.source

    def test_files_that_do_not_fit_are_refused(self, own, tmp_path):
        detector, reader, _ = own
        (short := tmp_path / "short.txt").write_text("a\nb\n")
        (empty := tmp_path / "empty.txt").touch()
        for options, message in [
            ({"rec_model": reader}, "Pass dictionary"),
            ({"rec_model": reader, "dictionary": short}, "has 2 characters"),
            ({"rec_model": reader, "dictionary": empty}, "no characters"),
            ({"rec_model": detector}, "not a PaddleOCR model that reads"),
            ({"det_model": reader}, "not a PaddleOCR model that finds"),
            ({"det_model": short}, "not a whole ONNX model"),
            ({"det_model": tmp_path / "gone.onnx"}, "no file"),
            ({"dictionary": tmp_path / "gone.txt"}, "Cannot read the dictionary"),
            ({"device": "mps"}, "no device mps"),
        ]:
            with pytest.raises(NbkitError, match=message):
                nbkit.load(task="ocr", **options)

    def test_without_rapidocr_it_says_what_to_install(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "rapidocr", None)
        with pytest.raises(NbkitError, match="%pip install rapidocr"):
            nbkit.load(task="ocr")


class TestCustom:
    def test_the_function_gets_an_upright_copy(self):
        def scribble(image):
            image.paste("red", (0, 0, 9, 9))
            return f"{image.mode} {image.size}"

        results = nbkit.load(scribble).infer(sideways(WHITE))
        assert (labels(results), results.model.name, results.task) == (["RGB (400, 200)"], "scribble", "custom")
        assert results.image == WHITE

    def test_any_library_s_values_become_plain(self):
        box = BoundingBox(1, 2, 3, 4)
        expected = CVResult("a", class_id=7, confidence=0.5, bbox=box, mask=np.ones((200, 400), bool))
        tensors = {"class_id": torch.tensor(7), "confidence": torch.tensor([0.5], requires_grad=True)}
        corners = {"xmin": 1, "ymin": 2, "xmax": 4, "ymax": 6}
        results = given(
            expected,
            {"label": np.str_("a"), **tensors, "bbox": torch.arange(1, 5), "mask": torch.ones(200, 400)},
            {
                "label": "a",
                "class_id": np.int8(7),
                "score": np.float32(0.5),
                "box": corners,
                "mask": WHITE.convert("L"),
            },
        )
        assert list(results) == [expected] * 3
        assert b"torch" not in pickle.dumps(results)

    def test_a_pipeline_is_a_function(self, vit):
        pipeline = transformers.pipeline("image-classification", vit)
        assert_as_pipeline(nbkit.load(pipeline).infer(CAT), pipeline(str(CAT)))

    def test_the_surest_are_kept_in_their_order(self):
        scored = [{"label": label, "score": score} for label, score in zip("abcd", (0.6, 0.1, 0.9, 0.5), strict=True)]
        assert labels(given(*scored, top_k=2)) == ["a", "c"]
        assert labels(given(*scored, threshold=0.5)) == ["a", "c", "d"]
        with pytest.raises(NbkitError, match="no confidence"):
            given("a", threshold=0.5)

    @pytest.mark.parametrize(
        ("result", "message"),
        [
            (3, "a dict of its fields"),
            ({"lable": "a"}, "Did you mean label"),
            ({"confidence": 97}, "from 0 to 1"),
            ({"bbox": (1, 2, 3)}, "x, y, width, height"),
            ({"bbox": (1, 2, -3, 4)}, "width must be"),
            ({"bbox": [[1, 2], [3]]}, "finite numbers"),
            ({"mask": np.ones((400, 200))}, "Resize it"),
            ({"mask": np.full((200, 400), 0.7)}, "threshold"),
            ({"embedding": np.ones((2, 2))}, "one vector"),
            ({"embedding": [np.nan]}, "finite numbers"),
        ],
    )
    def test_a_wrong_result_is_explained(self, result, message):
        with pytest.raises(NbkitError, match=message):
            given(result)

    def test_a_failing_or_endless_function(self):
        with pytest.raises(NbkitError, match=r"failed at line \d+ \(ZeroDivisionError") as caught:
            nbkit.load(lambda _: 1 / 0).infer(WHITE)
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
        with pytest.raises(NbkitError, match="over 10,000 results"):
            nbkit.load(lambda _: iter(lambda: "a", None)).infer(WHITE)


class TestResults:
    @pytest.fixture
    def results(self):
        mask = np.zeros((200, 400), bool)
        mask[100:190, 200:390] = True
        return given({"label": "box", "class_id": 3, "score": 0.75, "bbox": (20, 50, 100, 80)}, {"mask": mask})

    def test_they_are_plain_data(self, results):
        copy = pickle.loads(pickle.dumps(results))
        assert (copy, len(copy), labels(copy[:1]), copy[:1].image) == (results, 2, ["box"], WHITE)
        assert results[0] != results[1]
        assert repr(results[1]) == "CVResult(mask=<bool array (200, 400)>)"

    def test_the_frame(self, results):
        frame = results.to_frame()
        known = {"label": "box", "class_id": 3, "confidence": 0.75, "x": 20, "y": 50, "width": 100, "height": 80}
        assert frame.iloc[0].dropna().to_dict() == known
        assert frame.iloc[1].dropna().keys().tolist() == ["mask"]
        assert frame["mask"][1].sum() == 90 * 190

    def test_the_saved_image_has_its_marks_in_place(self, results, tmp_path):
        results.save(tmp_path / "new/marked.PNG")
        marked = (np.asarray(Image.open(tmp_path / "new/marked.PNG")) != 255).any(axis=2)
        assert np.array_equal(marked[:, 150:], results[1].mask[:, 150:])
        assert np.flatnonzero(marked[90]).tolist() == [20, 120]
        assert marked[40:50, 22:50].mean() > 0.8  # the label
        assert results.image == WHITE
        for ending, kind in (("jpg", "JPEG"), ("webp", "WEBP")):
            results.save(path := tmp_path / f"marked.{ending}")
            assert Image.open(path).format == kind
        with pytest.raises(NbkitError, match=r"does not end in \.png"):
            results.save(tmp_path / "marked.txt")

    def test_words_side_by_side_share_a_line(self):
        places = {"a": (0, 0), "b": (50, 3), "c": (0, 30), "d": (50, 60)}
        assert given(*({"text": text, "bbox": (*at, 40, 20)} for text, at in places.items())).text == "a b\nc\nd"

    @pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000)])
    def test_odd_shapes_and_places_are_drawn(self, size):
        boxes = [(-50, -50, 10, 10), (0, 0, 0, 0), (-1e6, -1e6, 1e7, 1e7)]
        odd = [{"label": "猫", "text": " ", "bbox": box} for box in boxes]
        odd += [{}, {"label": "", "mask": np.zeros(size[::-1])}, {"embedding": [0]}]
        results = given(*odd, image=Image.new("RGB", size))
        assert results.annotated().size == size
        assert "6 results" in results._repr_mimebundle_()["text/html"]

    def test_an_output_stays_small(self):
        many = [{"label": "x" * 9000, "text": "y" * 9000, "bbox": (index % 300, 9, 50, 20)} for index in range(2000)]
        bundle = given(*many, image=Image.open(CAT).resize((3000, 2000)))._repr_mimebundle_()
        assert "and 1,980 more" in bundle["text/plain"]
        assert len(bundle["text/html"]) < 500_000
        picture = base64.b64decode(re.search("base64,([^']+)", bundle["text/html"])[1])
        assert max(Image.open(io.BytesIO(picture)).size) <= 750


class TestInABrowser:
    @pytest.fixture
    def page(self, browser):
        with browser.new_context(offline=True) as context:
            yield context.new_page()

    @pytest.mark.parametrize("window", [1100, 380])
    def test_text_is_selected_by_dragging_over_the_picture(self, page, window):
        picture, inks = written(LINES)
        lines = [
            CVResult(text=text, bbox=BoundingBox.from_corners(*ink)) for text, ink in zip(LINES, inks, strict=True)
        ]
        page.set_viewport_size({"width": window, "height": 800})
        page.set_content(given(*lines, image=picture)._repr_mimebundle_()["text/html"])
        shown = page.locator("img").bounding_box()
        scale, (left, top, right, bottom) = shown["width"] / picture.width, inks[1]
        page.mouse.move(shown["x"] + left * scale + 2, y := shown["y"] + (top + bottom) / 2 * scale)
        page.mouse.down()
        page.mouse.move(shown["x"] + right * scale - 2, y, steps=3)
        assert page.evaluate("String(getSelection())").strip() == "Thank you"

    def test_hostile_labels_stay_text(self, page):
        def function(_):
            return [{"label": text, "text": text, "score": 0.5, "bbox": (9, 9, 200, 20)} for text in HOSTILE]

        function.__name__ = "<b id=x>"
        bundle = nbkit.load(function).infer(WHITE)._repr_mimebundle_()
        page.set_content(bundle["text/html"])
        assert page.locator("#x, b, script, [title=y], img:not([src^='data:'])").count() == 0
        assert all(text in page.inner_text("body") for text in [*HOSTILE[:-2], "<b id=x> · python"])
        assert not re.search("[\x1b\u202e]", "".join(bundle.values()))
        outside_pre = "() => { document.querySelectorAll('pre').forEach(pre => pre.remove()) }"  # where MathJax looks
        page.evaluate(outside_pre)
        assert "$" not in page.inner_text("body")
