"""Looking inside GPT-2 and SmolLM2 on MLX."""

import numpy as np
import pytest

import nbkit
from tests.support.inside import GPT2, FindsGpt2Results, assert_close, relative_error
from tests.support.inside_reference import Reference
from tests.support.reference import SMOL, ids_of, logprobs_of

pytestmark = pytest.mark.heavy

TEXT = "The Eiffel Tower is in the city of Paris, and today I feel"
GLAD = ["I love this, it is wonderful!", "What a happy, joyful day.", "This is great and delightful."]
SAD = ["I hate this, it is terrible!", "What a sad, miserable day.", "This is awful and dreadful."]


class TestGpt2(FindsGpt2Results):
    @pytest.fixture(scope="class")
    @staticmethod
    def gpt2():
        with nbkit.load(GPT2, backend="mlx", dtype="float32") as llm:
            yield llm


def test_smollm2(reference):
    plain, heads = Reference(reference), [(10, 3), (20, 0)]
    with nbkit.load(SMOL, backend="mlx", dtype="float32") as llm:
        direction = llm.direction(GLAD, SAD, layer=15)
        for model, changes in [
            (llm, ()),
            (llm.with_steering(direction).without_heads(heads), ([(15, direction.vector)], heads)),
        ]:
            ids = ids_of(scores := model.score(TEXT))
            expected = plain.run(ids, *changes)
            logprobs = plain.lens(expected.stream)[:, range(len(ids) - 1), ids[1:]]
            assert relative_error(model.activations(TEXT).residual, expected.stream) < 1e-4
            assert_close(model.attention(TEXT).weights, expected.attention, 1e-4)
            assert_close(model.lens(TEXT).logprobs[:, :-1], logprobs, 1e-3)
            assert_close(logprobs_of(scores)[1:], logprobs[-1], 1e-3)


def test_a_direction_from_transformers_steers_the_model_at_4_bits():
    def leads(llm):
        """How far a glad word leads a sad one, steered away, not at all, and toward."""
        models = [llm.with_steering(direction, strength) for strength in (-1.0, 0.0, 1.0)]
        scores = [[model.score(f"Today I feel {word}") for word in ("wonderful", "terrible")] for model in models]
        return np.array([logprobs_of(glad)[-1] - logprobs_of(sad)[-1] for glad, sad in scores])

    with nbkit.load(SMOL, backend="transformers", dtype="float32") as full:
        direction = full.direction(GLAD, SAD, layer=15)
        expected = np.diff(leads(full))
    with nbkit.load(SMOL, backend="mlx", quant="4bit") as quantized:
        assert np.diff(leads(quantized)) == pytest.approx(expected, rel=0.5)
    assert expected.min() > 1
