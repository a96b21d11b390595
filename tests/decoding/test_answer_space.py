"""A template that writes `Assistant: red`, and ends its prompt before the space."""

import json

import pytest
import torch

import nbkit
from nbkit.widgets.sampling_lab import Lab
from tests.support import real_servers
from tests.support import reference as expected
from tests.support.reference import SMOL, ids_of, logprobs_of

TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
ASKED, CHOICES = "What colour is blood?", ["green", "red", "7"]
PROMPT = f"User: {ASKED}<|im_end|>\nAssistant:"


@pytest.fixture(scope="module")
def llm(reference, tokenizer):
    with nbkit.load(reference, tokenizer=tokenizer, chat_template=TEMPLATE) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def logprobs(reference, tokenizer):
    start = len(tokenizer.encode(PROMPT)) - 1
    return lambda text: expected.logprobs(reference, tokenizer.encode(PROMPT + text))[start:]


def shares(logprobs, texts):
    return torch.tensor([sum(logprobs(text)) for text in texts]).softmax(0).tolist()


def test_choices_are_scored_with_it_and_given_without(llm, logprobs, tokenizer):
    gen = llm.generate(ASKED, choices=CHOICES)
    wanted = shares(logprobs, [f" {choice}<|im_end|>" for choice in CHOICES])
    assert gen.choice_probs == pytest.approx(dict(zip(CHOICES, wanted, strict=True)), abs=1e-3)
    assert (gen.text, ids_of(gen)) == ("red", tokenizer.encode(" red"))
    drawn = {row["id"]: row["drawn"] for row in Lab(llm, gen, 0).table({"temperature": 1, "top_p": 1})["rows"]}
    assert drawn[gen.tokens[0].id] == pytest.approx(wanted[1], abs=0.01)


def test_llama_server_scores_them_alike(llm, tmp_path):
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    model = "-m", nbkit.convert(SMOL, "llama_cpp", "f32"), "--chat-template-file", template
    with real_servers.llama_server_for(tmp_path, *model) as url, nbkit.load(url) as served:
        gen = served.generate(ASKED, choices=CHOICES)
        assert served.generate(ASKED, choices=["green", " red"]).text == " red"
        assert served.generate(ASKED, choices=["7", "8"], max_tokens=1).text in ("7", "8")
    assert gen.text == "red"
    assert gen.choice_probs == pytest.approx(llm.generate(ASKED, choices=CHOICES).choice_probs, abs=0.01)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"regex": "green|red"}, "red"),
        ({"regex": "green|red", "beams": 2}, "red"),
        ({"grammar": 'root ::= "green" | "red"'}, "red"),
        ({"grammar": 'start: "green" | "red"'}, "red"),
        ({"regex": "42"}, "42"),
        ({"schema": {"const": {"a": 1}}}, '{"a": 1}'),
        ({"regex": " ?red"}, " red"),
        ({"choices": [" green", " red"]}, " red"),
        ({"choices": [" green", "red"]}, "red"),
        ({"choices": ["green", " red"]}, " red"),
        ({"choices": ["red", " red"]}, " red"),
    ],
    ids=str,
)
def test_every_constraint_has_it_once(llm, logprobs, tokenizer, options, text):
    gen = llm.generate(ASKED, temperature=0, **options)
    assert (gen.text, tokenizer.decode(ids_of(gen))) == (text, f" {text.lstrip()}")
    assert logprobs_of(gen) == pytest.approx(logprobs(f" {text.lstrip()}"), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "digits"),
    [
        ({"choices": ["7", "8"], "max_tokens": 1}, 1),
        ({"regex": "[0-9]", "max_tokens": 1}, 1),
        ({"regex": "[0-9]{5}", "max_tokens": 2}, 2),
        ({"regex": "[0-9]{5}", "max_tokens": 2, "beams": 2}, 2),
        ({"regex": "[0-9]{1,6}", "min_tokens": 6}, 6),
    ],
    ids=str,
)
def test_alone_in_its_token_it_counts_toward_no_limit(llm, options, digits):
    gen = llm.generate(ASKED, temperature=0, **options)
    assert [len(token.text) for token in gen.tokens] == [0] + [1] * digits


@pytest.mark.parametrize("constraint", [{"choices": ["green", "red"]}, {"regex": "green|red"}], ids=str)
def test_a_free_answer_is_branched_into_a_constraint(llm, tokenizer, constraint):
    branch = llm.branch(llm.generate(ASKED, temperature=0, max_tokens=4), 0, "green", **constraint)
    assert (branch.text, ids_of(branch)) == ("green", tokenizer.encode(" green"))


@pytest.mark.parametrize("values", [[True, False], ["dark red", "dark green", "blue"]], ids=str)
def test_a_field_that_is_the_whole_answer(llm, logprobs, values):
    options = dict(llm.generate(ASKED, schema={"enum": values}, temperature=0).fields.options.iloc[0])
    wanted = shares(logprobs, [f" {json.dumps(value)}" for value in values])
    assert [options.get(value, 0) for value in values] == pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize("constraint", [{"choices": ["green", "red"]}, {"regex": "green|red"}], ids=str)
def test_a_saved_answer_is_branched_and_explained(llm, tokenizer, constraint, tmp_path):
    llm.generate(ASKED, temperature=0, **constraint).save(tmp_path / "answer.json")
    gen, green = nbkit.open_result(tmp_path / "answer.json"), tokenizer.encode(" green")
    for token in ("green", " green", green[0]):
        branch = llm.branch(gen, 0, token)
        assert (branch.text, ids_of(branch)) == ("green", green)
    assert llm.attribute(gen, "words").to_frame()["drop"].abs().max() > 0.1


@pytest.mark.parametrize("text", ["Red, mostly.", " Red, mostly.", "42"])
def test_a_scored_text_has_it_once(llm, logprobs, text):
    scores = llm.score(text, prompt=ASKED)
    assert (scores.text, logprobs_of(scores)) == (text, pytest.approx(logprobs(f" {text.lstrip()}"), abs=1e-3))


def test_a_raw_prompt_or_a_begun_answer_gets_none(llm, logprobs, tokenizer):
    assert logprobs_of(llm.score("red", prompt=PROMPT, raw=True)) == pytest.approx(logprobs("red"), abs=1e-3)
    begun = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": "Ever"}]
    assert tokenizer.decode(ids_of(llm.generate(begun, regex="red"))) == "red"
