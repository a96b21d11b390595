"""The gemma_cpp backend, on a stand-in for its module."""

import math

import psutil
import pytest
from PIL import Image

import nbkit
from nbkit import NbkitError


class TestGemmaCpp:
    def test_it_streams_greedily_with_probabilities_by_default(self, gemma_weights):
        with nbkit.load(gemma_weights.parent) as llm:
            generation = llm.generate("short")
            filtered = llm.generate("short", accept=lambda token: token in (386, 107))
        assert (generation.text, generation.stop_reason, generation.end_token.id) == ("The sky", "eos", 107)
        assert (generation.tokens[0].logprob, generation.config.temperature) == (math.log(0.75), None)
        assert (filtered.text, filtered.confidence) == (" is is", None)

    def test_an_abort_keeps_the_text_and_the_next_request_works(self, gemma_weights):
        with nbkit.load(gemma_weights) as llm:
            with pytest.raises(NbkitError, match=r"gemma\.cpp stopped.*Assertion failed"):
                llm.generate("crash")
            assert llm.last.text == "The sky"
            with pytest.raises(NbkitError, match="ZeroDivisionError"):
                llm.generate("short", accept=lambda token: 1 / 0)
            assert llm.generate("short").text == "The sky"

    def test_sampled_requests_gather_into_a_batch_and_leak_nothing(self, gemma_weights):
        with nbkit.load(gemma_weights) as llm:
            busy = llm.stream("hi", max_tokens=200, accept=lambda token: token == 384)
            next(busy)
            streams = [llm.stream("hi", temperature=1, max_tokens=30) for _ in range(4)]
            texts = {stream.result().text for stream in streams}
            assert (len(texts), gemma_weights.with_suffix(".log").read_text().split()) == (4, ["4"])
            assert llm.generate("short").confidence == pytest.approx(0.75)

    def test_a_bad_or_cancelled_request_does_not_hold_up_the_others(self, gemma_weights):
        with nbkit.load(gemma_weights) as llm:
            endless = llm.stream("hi", temperature=1, max_tokens=10**6)
            good, bad = (llm.stream(prompt, temperature=1, max_tokens=3) for prompt in ("ok", "a " * 9000))
            endless.close()
            assert (good.result().stop_reason, good.result().profile.generated_tokens) == ("length", None)
            with pytest.raises(NbkitError, match="9000 tokens"):
                list(bad)

    def test_an_image_reaches_weights_that_see_and_no_later_prompt(self, gemma_weights, tmp_path):
        (seeing := tmp_path / "pali.sbs").write_bytes(b"SBS\n")
        image = Image.new("RGB", (30, 10), (1, 2, 3))
        with nbkit.load(seeing, task="vlm") as vlm:
            vlm.generate("hi", temperature=1, max_tokens=2)
            answer = vlm.generate("caption", images=image)
            assert (answer.text, answer.stop_reason) == ("caption (10, 30, 3) [1.0, 2.0, 3.0]", "eos")
            assert vlm.generate("short").text == "The sky"
            with pytest.raises(NbkitError, match="one image"):
                vlm.generate("caption", images=[image, image])
        with nbkit.load(gemma_weights) as llm, pytest.raises(NbkitError, match="no image with these weights"):
            llm.generate("caption", images=image)

    def test_closing_ends_the_child(self, gemma_weights):
        before = set(psutil.Process().children())
        with nbkit.load(gemma_weights):
            (child,) = set(psutil.Process().children()) - before
        assert not child.is_running()

    def test_bad_weights_are_explained(self, gemma_weights):
        (bad := gemma_weights.with_name("bad.bin")).write_bytes(b"junk")
        with pytest.raises(NbkitError, match="BlobStore"):
            nbkit.load(bad, backend="gemma_cpp")


def test_a_missing_gemma_module_says_where_to_get_it(tmp_path):
    (tmp_path / "m.sbs").write_bytes(b"SBS\n")
    with pytest.raises(NbkitError, match=r"google/gemma\.cpp"):
        nbkit.load(tmp_path / "m.sbs")
