"""Scoring after an image, on a stand-in with the replies of vLLM 0.32. `test_vllm.py` has the real one."""

import math

import pandas as pd
import pytest

import nbkit
from nbkit import NbkitError
from tests.support.http_stand_ins import StandIn
from tests.support.reference import logprobs_of
from tests.support.seeing import circle
from tests.support.templates import byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}</s>{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
RED, IMAGE = circle("red"), "#" * 9
BEGUN = [{"role": "user", "content": [RED, "Colour?"]}, {"role": "assistant", "content": "It is"}]


class Seeing(StandIn):
    """A token is a byte, and an image nine. A token's logprob is minus its position in hundredths, or half for a B."""

    def __init__(self):
        super().__init__()
        self.tokenizer = byte_tokenizer(TEMPLATE, [])

    def answer(self, method, path, body, handler):
        if path == "/v1/models":
            return 200, {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 512}]}
        if path == "/detokenize":
            return 200, {"prompt": self.tokenizer.decode(body["tokens"])}
        if "allowed_token_ids" in body:
            return 200, {"choices": [{"text": self.tokenizer.decode(body["prompt"], skip_special_tokens=True)}]}
        ids = self.tokenizer.encode(body["prompt"] if "prompt" in body else self._rendered(body))
        if path == "/tokenize":
            return 200, {"tokens": ids}
        (liked,) = self.tokenizer.encode("B")
        rows = [{each: {"logprob": -at / (200 if each == liked else 100), "rank": 1}} for at, each in enumerate(ids)]
        return 200, {"choices": [{"message": {"content": "a"}}], "prompt_logprobs": [None, *rows[1:]]}

    def _rendered(self, body):
        def text(content):
            return content if isinstance(content, str) else "".join(part.get("text", IMAGE) for part in content)

        messages = [{**each, "content": text(each.get("content") or "")} for each in body["messages"]]
        given = {name: body.get(name, False) for name in ("add_generation_prompt", "continue_final_message")}
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **given)


@pytest.fixture(scope="module")
def vlm():
    with Seeing().serving() as url, nbkit.load(url) as loaded:
        yield loaded


@pytest.mark.parametrize(("prompt", "begun"), [([RED, "Colour?"], ""), (BEGUN, " It is")])
def test_the_text_is_found_after_the_image(vlm, prompt, begun):
    scores, start = vlm.score(" red", prompt=prompt), len(f"User: {IMAGE}Colour?$Assistant:{begun}")
    assert [token.text for token in scores.tokens] == list(" red")
    assert logprobs_of(scores) == [-at / 100 for at in range(start, start + 4)]


def test_a_text_gets_the_templates_space(vlm):
    scores = vlm.score("red", prompt=[RED, "Colour?"])
    assert (scores.text, logprobs_of(scores)) == ("red", logprobs_of(vlm.score(" red", prompt=[RED, "Colour?"])))


def test_letters_are_scored_after_an_image(vlm):
    exam = pd.DataFrame({"image": [RED], "choices": [["x", "y"]], "answer": ["B"]})
    at = len(f"User: {IMAGE}Colour?\nA. x\nB. y\nAnswer:$Assistant: ")
    rows = nbkit.evaluate(vlm, exam, "Colour?", images="image").to_frame()
    assert rows.p_B[0] == pytest.approx(1 / (1 + math.exp(-at / 200)))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (" red ", {}, "would change this one"),
        (" red</s>", {}, "would change this one"),
        (" red", {"echo": True}, "Leave out echo"),
        (" red", {"raw": True}, "without its chat template"),
    ],
)
def test_a_text_that_it_would_not_read_as_given_is_refused(vlm, text, options, message):
    with pytest.raises(NbkitError, match=message):
        vlm.score(text, prompt="Colour?", images=RED, **options)
