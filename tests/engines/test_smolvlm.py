"""SmolVLM itself, on every in-process engine that sees."""

import pytest
import torch
import transformers

import nbkit
from tests.support import seeing
from tests.support.seeing import COLOUR, SMOLVLM, circle

RED, BLUE = circle("red"), circle("blue")
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def expected():
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = transformers.Idefics3Processor.from_pretrained(SMOLVLM)
    inputs = seeing.inputs_for(processor, [RED, COLOUR], do_image_splitting=False)
    return inputs["input_ids"][0].tolist(), *seeing.greedy(model, inputs, GREEDY["max_tokens"])


@pytest.mark.parametrize(("backend", "tolerance"), [("transformers", 0.001), ("mlx", 0.01), ("llama_cpp", None)])
def test_it_names_the_colour(backend, tolerance, expected):
    with nbkit.load(SMOLVLM, backend=backend) as vlm:
        answer = vlm.generate(COLOUR, images=RED, **GREEDY)
        chosen = vlm.generate(COLOUR, images=RED, temperature=0, choices=[" Green.", " Red.", " Blue."])
        other = vlm.generate(COLOUR, images=BLUE, **GREEDY) if backend == "llama_cpp" else None
    assert ("red" in answer.text.lower(), chosen.text, chosen.profile.cached_tokens > 64) == (True, " Red.", True)
    assert other is None or "blue" in other.text.lower()
    prompt_ids, ids, logprobs = expected
    assert answer.prompt_ids == prompt_ids
    if tolerance:
        tokens = [*answer.tokens, *filter(None, [answer.end_token])]
        assert [token.id for token in tokens] == ids
        assert [token.logprob for token in tokens] == pytest.approx(logprobs, abs=tolerance)
