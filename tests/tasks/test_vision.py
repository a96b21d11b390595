"""`CVModel`: what it refuses, custom functions and the results."""

import base64
import io
import pickle
import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import nbkit
from nbkit import BoundingBox, CVResult, NbkitError
from tests.support import tiny_vision
from tests.support.hostile import HOSTILE
from tests.support.photos import CAT, COFFEE, sideways, written
from tests.support.tiny_vision import assert_as_pipeline, in_memory, labels

DINO = "facebook/dinov2-small"
LINES = {"Total due: $42.50": (40, 30), "Thank you": (300, 150)}
WHITE = Image.new("RGB", (400, 200), "white")


def given(*results, image=WHITE, **options):
    return nbkit.load(lambda _: results).infer(image, **options)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return tiny_vision.saved("vit", tmp_path_factory.mktemp("vit"))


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
