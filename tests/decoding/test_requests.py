"""Requests that overlap: joining and leaving a batch, sharing a prefix, cancelling, and what `stats` says."""

import asyncio
import time

import hypothesis.strategies as st
import pytest
import transformers
from hypothesis import given, settings

import nbkit
from nbkit import NbkitError
from tests.support import reference as expected
from tests.support import tiny
from tests.support.reference import SMOL, ids_of, logprobs_of
from tests.support.scripted import gated, hashing, saying


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("backend", ["transformers", "llama_cpp"])
def test_a_batch_of_mixed_lengths_gives_the_single_answers(backend):
    prompts = [
        "Hi",
        "Count to ten.",
        "The tide came in. " * 14 + "What came in?",
        "Name a colour, and say why.",
        "2+2?",
    ]
    with nbkit.load(SMOL, backend=backend, dtype="float32", n_ctx=512) as llm:
        alone = [llm.generate(prompt, temperature=0, max_tokens=10) for prompt in prompts]
        together = llm.generate_batch(prompts, temperature=0, max_tokens=10)
    assert list(map(ids_of, together)) == list(map(ids_of, alone))
    for one, other in zip(together, alone, strict=True):
        assert logprobs_of(one) == pytest.approx(logprobs_of(other), abs=0.01)
    assert min(answer.profile.cached_tokens for answer in together[1:]) > 20  # the system prompt


@pytest.mark.parametrize(
    ("backend", "family"),
    [*(("transformers", family) for family in tiny.FAMILIES), ("mlx", "llama"), ("llama_cpp", "llama")],
)
def test_requests_join_and_leave_with_their_own_settings(backend, family, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.saved_model(family, tmp_path))
    shapes = [(5, 90), (12, 3), (30, 9), (7, 14), (13, 5), (200, 4)]
    with nbkit.load(tmp_path, backend=backend, dtype="float32", n_batch=8, n_seq_max=4) as llm:
        runs = [
            llm.submit([*range(10, 10 + length), 20 + count], seed=count, min_tokens=count, max_tokens=count)
            for length, count in shapes
        ]
        answers = [run.result() for run in runs]
    for answer, (_, count) in zip(answers, shapes, strict=True):
        wanted = expected.logprobs(model, answer.prompt_ids + ids_of(answer))[-count:]
        assert logprobs_of(answer) == pytest.approx(wanted, abs=0.02 if backend == "llama_cpp" else 2e-3)


@pytest.fixture(scope="module")
def single():
    return hashing().llm()


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.text("ab", min_size=1, max_size=30), st.integers(1, 60)), min_size=1, max_size=8),
    st.integers(1, 4),
    st.integers(100, 300),
)
def test_any_mix_gives_the_single_answers_within_the_pool(single, requests, sequences, pool):
    engine, held = hashing(n_ctx=100, n_sequences=sequences, pool=pool, chunk=4), []
    feed = engine.feed
    engine.feed = lambda feeds: (feed(feeds), held.append(sum(map(len, engine.histories.values()))))[0]
    gate = gated(engine)
    with engine.llm() as llm:
        runs = [llm.submit(prompt, seed=count, max_tokens=count) for prompt, count in requests]
        gate.set()
        for run, (prompt, count) in zip(runs, requests, strict=True):
            assert run.result().text == single.generate(prompt, seed=count, max_tokens=count).text
    assert max(held) <= pool


def test_a_request_that_outgrows_the_pool_waits_and_goes_on():
    engine = hashing(n_ctx=100, n_sequences=2, pool=100)
    gate, llm = gated(engine), engine.llm()
    runs = [llm.submit(prompt, seed=1, max_tokens=90) for prompt in "ab"]
    gate.set()
    assert [run.result().text for run in runs] == [
        hashing().llm().generate(p, seed=1, max_tokens=90).text for p in "ab"
    ]
    assert any(len(feed.tokens) > 20 for call in engine.calls for feed in call)  # it was read again


def test_a_shared_prefix_is_read_once():
    engine = hashing(n_sequences=4, chunk=16)
    gate, llm = gated(engine), engine.llm()
    runs = [llm.submit("p" * 100 + end, max_tokens=20) for end in "abcd"]
    gate.set()
    assert [run.result().profile.cached_tokens for run in runs] == [0, 100, 100, 100]
    assert sum(len(feed.tokens) for call in engine.calls for feed in call) == 100 + 4 * 20


def test_cancelling_frees_the_cache_and_stats_follow():
    llm = hashing(n_sequences=2, delay=0.002).llm()
    long, short, waiting = (llm.submit(prompt, max_tokens=90_000) for prompt in ("a" * 5000, "b", "c"))
    until(lambda: llm.stats.running == 2 and llm.stats.generated_tokens > 5)
    stats = llm.stats
    assert (stats.waiting, stats.finished, stats.cache_capacity, long.done()) == (1, 0, 200_000, False)
    assert stats.cache_use > 0.025
    assert stats.tokens_per_second > 0
    assert (long.cancel(), long.cancel(), long.result().stop_reason) == (True, False, "user")
    until(lambda: llm.stats.cache_tokens < 5000 and llm.stats.waiting == 0)
    llm.close()
    assert [run.result().stop_reason for run in (short, waiting)] == ["user", "user"]
    assert (llm.stats.running, llm.stats.finished, len({long.id, short.id, waiting.id})) == (0, 3, 3)


def test_stats_leave_out_the_tokens_that_a_branch_keeps():
    llm = hashing().llm()
    llm.branch(llm.generate("a", max_tokens=20), 18, 97)
    until(lambda: llm.stats.finished == 2)
    assert llm.stats.generated_tokens == 22


def test_a_run_can_be_awaited_or_time_out():
    engine = saying("a", "b", n_sequences=2)
    gate, llm = gated(engine), engine.llm()
    run = llm.submit("x")
    with pytest.raises(TimeoutError, match="still going"):
        run.result(timeout=0.01)

    async def main():
        dropped = llm.submit("y")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(dropped, 0.01)
        gate.set()
        return dropped.result().stop_reason, (await run).text

    assert asyncio.run(main()) == ("user", "ab")


def test_one_failure_in_a_batch_fails_only_that_answer():
    engine = hashing(n_sequences=3)
    logits = engine.logits
    engine.logits = lambda history, count: logits(history, count) * (float("nan") if history[0] == ord("!") else 1)
    llm = engine.llm()
    answers = llm.generate_batch(["a", "!", "b"], max_tokens=4)
    assert [answer.stop_reason for answer in answers] == ["length", "error", "length"]
    assert "NaN" in answers[1].notes[-1]
    assert llm.generate_batch([]) == []
    with pytest.raises(NbkitError, match="list of prompts"):
        llm.generate_batch("abc")
    good, refused = llm.generate_batch(["a", "b" * 100_000], max_tokens=2)
    assert (good.stop_reason, refused.stop_reason, "no room" in refused.notes[-1]) == ("length", "error", True)
    with pytest.raises(NbkitError, match="prompt is empty"):
        llm.generate_batch(["", ""])


def test_a_server_takes_a_batch(llama_server):
    with nbkit.load(llama_server) as llm:
        alone = [llm.generate(prompt, temperature=0, max_tokens=3).text for prompt in ("Hi", "2+2?")]
        assert [answer.text for answer in llm.generate_batch(["Hi", "2+2?"], temperature=0, max_tokens=3)] == alone
        assert (llm.stats.finished, llm.stats.cache_use) == (4, None)
