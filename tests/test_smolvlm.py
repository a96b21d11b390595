"""SmolVLM itself, on every engine and server that can run it here, and in a notebook."""

import pytest
import torch
import transformers

import nbkit
from tests.support import real_servers, seeing
from tests.support.http_stand_ins import Relay
from tests.support.reference import ids_of, logprobs_of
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


def test_llama_server_answers_and_scores(tmp_path):
    with real_servers.seeing_llama_server(tmp_path) as url:
        with nbkit.load(url) as vlm:
            answer = vlm.generate(COLOUR, images=RED, **GREEDY)
            scores = vlm.score(answer.text, prompt=COLOUR, images=RED)
        with Relay(url).serving() as other, nbkit.load(other, task="vlm") as unknown:
            assert "red" in unknown.generate(COLOUR, images=RED, **GREEDY).text.lower()
    assert isinstance(vlm, nbkit.VLM)
    assert ("red" in answer.text.lower(), answer.images, ids_of(scores)) == (True, [RED], ids_of(answer))
    assert logprobs_of(scores) == pytest.approx(logprobs_of(answer), abs=0.2)


def test_servers_with_a_text_model_refuse_an_image(llama_server, ollama):
    for url in (llama_server, ollama):
        with nbkit.load(url) as llm, pytest.raises(nbkit.NbkitError, match="takes no images"):
            llm.generate(COLOUR, images=RED)
