"""Choices and pydantic classes on a real llama-server."""

import datetime
from decimal import Decimal

import pydantic
import pytest
import torch

import nbkit
from tests.support import reference as expected


@pytest.mark.parametrize(
    ("prompt", "raw", "choices"),
    [
        ("Name the largest city in the USA.", False, ["New", "New York", "Paris"]),
        ("She opened the", True, [" box", " door"]),
    ],
)
def test_choices_are_scored_whole_as_in_process(llama_server, reference, tokenizer, prompt, raw, choices):
    with nbkit.load(llama_server) as llm:
        answer = llm.generate(prompt, choices=choices, raw=raw)
    wholes = [tokenizer.encode(choice) + ([] if raw else [tokenizer.eos_token_id]) for choice in choices]
    totals = torch.tensor([sum(expected.logprobs(reference, answer.prompt_ids + ids)[-len(ids) :]) for ids in wholes])
    assert torch.tensor([*answer.choice_probs.values()]).log().tolist() == pytest.approx(
        totals.log_softmax(0).tolist(), abs=0.05
    )
    assert (answer.text, answer.stop_reason) == (choices[totals.argmax()], "eos")
    assert (answer.confidence, answer.profile.decoding_speed) == (answer.choice_probs[answer.text], None)


class Order(pydantic.BaseModel):
    price: Decimal
    at: datetime.datetime
    takes: datetime.timedelta
    site: pydantic.HttpUrl


def test_the_server_keeps_to_a_classes_patterns(llama_server):
    with nbkit.load(llama_server) as llm:
        answer = llm.generate("An order at https://example.com for 5 dollars, as JSON.", schema=Order, temperature=0)
    assert (type(answer.value), answer.confidence) == (Order, None)
