"""Looking inside GPT-2, and quantized files of SmolLM2."""

import numpy as np
import pytest

import nbkit
from tests.support.inside import GPT2, FindsGpt2Results, assert_close
from tests.support.inside_reference import Reference
from tests.support.reference import SMOL, ids_of, logprobs_of

pytestmark = pytest.mark.heavy
TEXT = "The capital of France is Paris, and the capital of Italy is Rome. Both are old cities on a river."


class TestGpt2(FindsGpt2Results):
    @pytest.fixture(scope="class")
    @staticmethod
    def gpt2():
        with nbkit.load(GPT2, backend="llama_cpp", quant="f32") as llm:
            yield llm


class TestQuantized:
    ERRORS = {"f16": 0.005, "bf16": 0.02, "q8_0": 0.05, "q4_k_m": 0.25}  # noqa: RUF012
    """Bounds on the stream's mean relative error."""

    @pytest.fixture(scope="class", params=ERRORS)
    @staticmethod
    def llm(request):
        with nbkit.load(SMOL, backend="llama_cpp", quant=request.param) as loaded:
            yield loaded

    @pytest.fixture(scope="class")
    @staticmethod
    def plain(reference):
        return Reference(reference)

    def test_the_last_row_of_the_lens_is_the_score(self, llm):
        assert_close(llm.lens(TEXT).logprobs[-1, :-1], logprobs_of(llm.score(TEXT))[1:], 1e-4)

    def test_the_stream_and_attention_are_near_float32s(self, llm, plain):
        expected, bound = plain.run(ids_of(llm.score(TEXT))), self.ERRORS[llm.info.precision]
        errors = np.linalg.norm(llm.activations(TEXT).residual - expected.stream, axis=-1)
        assert (errors / np.linalg.norm(expected.stream, axis=-1)).mean() < bound
        assert abs(llm.attention(TEXT).weights - expected.attention).sum(-1).mean() < bound

    def test_steering_adds_the_vector_and_decodes_as_it_scores(self, llm):
        direction = llm.direction(["I love this so much"], ["I hate this so much"], layer=15)
        variant = llm.with_steering(direction, strength=3)
        before, after = (each.activations(TEXT, layers=[14, 15]).residual for each in (llm, variant))
        assert_close(after[0], before[0], 0)
        assert_close(after[1], before[1] + 3 * direction.vector, 0.01)
        answer = variant.generate(ids := ids_of(llm.score(TEXT)), temperature=0, min_tokens=8, max_tokens=8)
        gaps = [
            abs(each.lens(answer, layers=29).logprobs[0, len(ids) - 1 : -1] - logprobs_of(answer)).mean()
            for each in (variant, llm)
        ]
        assert gaps[0] < gaps[1] / 4

    def test_patching_the_one_token_that_differs_restores_all(self, llm):
        texts = "The capital of France is", "The capital of Italy is"
        patching = llm.patch(*texts, answer=" Paris", foil=" Rome", layers=[0, 29])
        assert_close(patching.effects, [[0, 0, 0, 1, 0], [0, 0, 0, 0, 1]], 0.05)
