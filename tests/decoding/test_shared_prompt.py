"""Samples of one prompt in the scheduler: the prompt is read once, and each is what its seed gives alone."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbkit.models.base import client_of
from tests.support.scripted import LayeredEngine, PackedEngine, gated, hashing

PROMPT = "a prompt of thirty-one letters."


def fed(engine):
    return sum(len(feed.tokens) for call in engine.calls for feed in call)


def alone(samples, make=hashing, **options):
    with make().llm() as llm:
        return [llm.generate(PROMPT, seed=each.seed, **options).text for each in samples]


@pytest.mark.parametrize("max_tokens", [1, 5])
@pytest.mark.parametrize("slots", [1, 3, 16])
def test_the_prompt_is_read_once(slots, max_tokens):
    engine = hashing(n_sequences=slots, chunk=8)
    samples = engine.llm().sample(PROMPT, n=10, max_tokens=max_tokens, seed=0)
    assert fed(engine) == len(PROMPT) + 10 * (max_tokens - 1)
    assert [each.profile.cached_tokens for each in samples] == [0] + [len(PROMPT)] * 9
    assert [each.text for each in samples] == alone(samples, max_tokens=max_tokens)


def test_choices_are_scored_once():
    one, many, choices = hashing(n_sequences=4), hashing(n_sequences=4), ["abc", "de", "fg"]
    one.llm().generate(PROMPT, choices=choices)
    samples = many.llm().sample(PROMPT, n=30, choices=choices, temperature=5, seed=0)
    assert (fed(many), len(samples.groups)) == (fed(one), 3)
    assert [each.text for each in samples] == alone(samples, choices=choices, temperature=5)


def test_the_last_sample_leaves_the_prompt_for_the_next_request():
    llm = hashing(n_sequences=3, chunk=8).llm()
    llm.sample(PROMPT, n=7, max_tokens=3)
    assert llm.generate(PROMPT, max_tokens=1).profile.cached_tokens == 24


def test_in_one_buffer_the_prompt_takes_room_once_and_batches_repeat():
    engine = PackedEngine(n_sequences=4, n_ctx=200, pool=200, chunk=8)
    llm, runs = engine.llm(), []
    for earlier in (4, 5):  # which leave the prompt in different slots
        llm.sample(PROMPT * 2, n=earlier, max_tokens=2)
        engine.calls.clear()
        llm.sample(PROMPT * 2, n=6, max_tokens=4, seed=0)
        runs.append([[(feed.sequence, feed.tokens) for feed in call] for call in engine.calls if len(call) > 1])
    assert (len(runs[0][0]), runs[0]) == (4, runs[1])


def test_the_others_go_on_if_the_first_is_cancelled():
    engine = hashing(n_sequences=2, chunk=8)
    llm, gate = engine.llm(), gated(engine)
    client = client_of(llm)
    first, *others = client.submit_samples(PROMPT, client.check_options({"max_tokens": 3}), range(5))
    first.cancel()
    gate.set()
    assert all(job.wait(60) for job in others)
    assert [job.result().text for job in others] == alone([job.result() for job in others], max_tokens=3)


@settings(max_examples=60)
@given(
    slots=st.integers(1, 5),
    pool=st.integers(80, 300),
    chunk=st.integers(1, 40),
    max_tokens=st.sampled_from([1, 2, 45]),
    copies=st.booleans(),
    rewinds=st.booleans(),
    draft=st.booleans(),
)
def test_any_cache_gives_the_answers_of_single_runs(slots, pool, chunk, max_tokens, copies, rewinds, draft):
    engine = LayeredEngine(n_sequences=slots, n_ctx=80, pool=pool, chunk=chunk)
    rewind, gate = engine.rewind, gated(engine)
    if not copies:
        engine.copy = lambda *_: False
    if not rewinds:
        engine.rewind = lambda at, keep: rewind(at, keep if keep == len(engine.histories.get(at, ())) else 0)
    with engine.llm() as llm:
        other = llm.submit(PROMPT[:20], max_tokens=9)
        gate.set()
        samples = llm.sample(PROMPT, n=6, max_tokens=max_tokens, draft=draft, seed=1)
        assert other.result().stop_reason == "length"
    assert [each.text for each in samples] == alone(samples, LayeredEngine, max_tokens=max_tokens)
