"""SmolVLM itself, on every in-process engine that sees."""

import pandas as pd
import pytest
import torch
import transformers

import nbkit
from tests.support import seeing
from tests.support.seeing import COLOUR, SMOLVLM, circle

RED, BLUE = circle("red"), circle("blue")
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def original():
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    return model, transformers.Idefics3Processor.from_pretrained(SMOLVLM)


@pytest.fixture(scope="module")
def letters(original):
    """Its template writes `Assistant: B`, so the letters have a space."""
    model, processor = original
    inputs = seeing.inputs_for(processor, [RED, f"{COLOUR}\nA. green\nB. red\nAnswer:"], do_image_splitting=False)
    with torch.no_grad():
        logits = model(**inputs).logits[0, -1]
    return logits[processor.tokenizer.encode(" A B", add_special_tokens=False)].softmax(-1).tolist()


@pytest.fixture(scope="module")
def expected(original):
    model, processor = original
    inputs = seeing.inputs_for(processor, [RED, COLOUR], do_image_splitting=False)
    return inputs["input_ids"][0].tolist(), *seeing.greedy(model, inputs, GREEDY["max_tokens"])


@pytest.mark.parametrize(("backend", "tolerance"), [("transformers", 0.001), ("mlx", 0.01), ("llama_cpp", None)])
def test_it_names_the_colour(backend, tolerance, expected, letters):
    with nbkit.load(SMOLVLM, backend=backend) as vlm:
        answer = vlm.generate(COLOUR, images=RED, **GREEDY)
        chosen = vlm.generate(COLOUR, images=RED, temperature=0, choices=["Green.", "Red.", "Blue."])
        exam = pd.DataFrame({"image": [RED], "choices": [["green", "red"]], "answer": ["B"]})
        graded = nbkit.evaluate(vlm, exam, COLOUR, images="image").to_frame() if tolerance else None
        other = vlm.generate(COLOUR, images=BLUE, **GREEDY) if backend == "llama_cpp" else None
    assert ("red" in answer.text.lower(), chosen.text, chosen.profile.cached_tokens > 64) == (True, "Red.", True)
    assert chosen.tokens[0].id in [top.id for top in answer.tokens[0].top if top.text == " Red"]
    assert other is None or "blue" in other.text.lower()
    prompt_ids, ids, logprobs = expected
    assert answer.prompt_ids == prompt_ids
    if tolerance:
        assert list(graded.loc[0, ["p_A", "p_B"]]) == pytest.approx(letters, abs=tolerance)
        tokens = [*answer.tokens, *filter(None, [answer.end_token])]
        assert [token.id for token in tokens] == ids
        assert [token.logprob for token in tokens] == pytest.approx(logprobs, abs=tolerance)
