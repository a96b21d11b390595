"""Scheduling, prefix reuse, cancelling and threads."""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbkit import NbkitError, StopReason
from tests.support.scripted import hashing, saying


def test_the_context_limit_cuts_nothing_silently():
    llm = saying("a", repeat=True, n_ctx=64).llm()
    generation = llm.generate("x" * 60)
    assert (generation.text, generation.stop_reason) == ("aaaa", StopReason.CONTEXT)
    for length in (64, 65):
        with pytest.raises(NbkitError, match=rf"{length} tokens.* 64"):
            llm.generate("x" * length)
    assert len(llm.score("x" * 64).tokens) == 64
    with pytest.raises(NbkitError, match=r"65 tokens.* 64"):
        llm.score("x" * 65)


@pytest.mark.parametrize(("size", "limit"), [(50_000_000, "4,000,000"), (200_000, "100,000")])
def test_a_huge_prompt_is_refused_before_it_is_tokenized(size, limit):
    engine = saying(n_ctx=64)
    llm = engine.llm()
    engine.vocabulary.encode = None
    with pytest.raises(NbkitError, match=f"limit.* {limit}"):
        llm.generate("x" * size)


def test_only_whole_prefill_chunks_are_reused():
    engine = hashing(chunk=8)
    llm, options = engine.llm(), {"seed": 1, "max_tokens": 12}
    for prompt, cached in [("a" * 30, 0), ("a" * 30, 24), ("a" * 20 + "b" * 12, 16), ("a" * 16, 8), ("b", 0)]:
        engine.calls.clear()
        generation = llm.generate(prompt, **options)
        assert generation.profile.cached_tokens == cached
        assert sum(len(feed.tokens) for (feed,) in engine.calls) == len(prompt) - cached + 11
        assert max(len(feed.tokens) for (feed,) in engine.calls) <= 8
        assert generation.text == hashing(chunk=8).llm().generate(prompt, **options).text


@pytest.mark.parametrize("kept", [0, 5])
def test_an_engine_may_keep_less_than_it_was_asked_to(kept):
    engine = hashing(chunk=8)
    rewind = engine.rewind
    engine.rewind = lambda sequence, keep: rewind(sequence, min(keep, kept))
    llm = engine.llm()
    first, second = (llm.generate("a" * 30, seed=1, max_tokens=9) for _ in range(2))
    assert (second.text, second.profile.cached_tokens) == (first.text, 0)


def test_sequences_share_steps_and_keep_their_own_answers():
    engine, prompts = hashing(n_sequences=3, chunk=4, delay=0.002), [letter * 9 for letter in "abcde"]
    llm = engine.llm()
    streams = [llm.stream(prompt, seed=seed, max_tokens=40) for seed, prompt in enumerate(prompts)]
    alone = [hashing().llm().generate(prompt, seed=seed, max_tokens=40).text for seed, prompt in enumerate(prompts)]
    assert [stream.result().text for stream in streams] == alone
    assert max(map(len, engine.calls)) == 3


def test_one_failing_request_leaves_the_others_running():
    llm = hashing(n_sequences=2, delay=0.002).llm()
    good = llm.stream("a", max_tokens=50)
    with pytest.raises(ZeroDivisionError):
        llm.generate("b", accept=lambda token: 1 / 0)
    assert len(good.result().tokens) == 50


def test_an_engine_error_keeps_the_text_and_frees_the_model():
    llm = saying("a", "b", RuntimeError("out of cheese")).llm()
    with pytest.raises(NbkitError, match="out of cheese"):
        llm.generate("x")
    assert (llm.last.text, llm.last.stop_reason) == ("ab", StopReason.ERROR)
    seen = []
    with pytest.raises(NbkitError, match="out of cheese"):
        seen.extend(token.text for token in llm.stream("x"))
    assert seen == ["a", "b"]
    assert llm.generate("x", max_tokens=2).text == "ab"


@pytest.mark.parametrize("held", [False, True])
def test_leaving_a_stream_cancels_it(held):
    llm = saying("a", repeat=True, delay=0.005).llm()
    stream = llm.stream("x", max_tokens=90_000) if held else None
    for _ in stream or llm.stream("x", max_tokens=90_000):
        break
    assert llm.last.stop_reason == StopReason.USER
    assert llm.generate("x", max_tokens=2).text == "aa"


def test_one_thread_owns_the_engine_whoever_calls():
    engine = hashing(delay=0.001)
    llm = engine.llm()
    with ThreadPoolExecutor(6) as pool:
        answers = set(pool.map(lambda _: llm.generate("a", seed=3, max_tokens=15).text, range(6)))
    llm.close()
    assert len(answers) == len(engine.threads) == 1
    assert threading.get_ident() not in engine.threads


def test_closing_from_another_thread_settles_running_and_queued_requests():
    engine = saying("a", repeat=True, delay=0.005)
    llm = engine.llm()
    running, queued = (llm.stream("x", max_tokens=90_000) for _ in range(2))
    next(running)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(llm.close).result()
    assert engine.closed
    assert running.result().stop_reason == queued.result().stop_reason == StopReason.USER
    assert (running.result().text[0], queued.result().text) == ("a", "")
    llm.close()
    with pytest.raises(NbkitError, match="closed"):
        llm.generate("x")


def test_a_dropped_model_is_closed_but_not_under_its_stream():
    engine = saying("a", "b", delay=0.01)
    stream = engine.llm().stream("x")
    gc.collect()
    assert [token.text for token in stream] == ["a", "b"]
    del stream
    assert engine.closed


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_instead_of_hanging():
    llm = saying("a").llm()
    if (child := os.fork()) == 0:
        try:
            llm.generate("x")
        except NbkitError:
            os._exit(7)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_slow_reader_does_not_slow_the_measured_speed():
    llm = saying("a", repeat=True).llm()
    stream = llm.stream("x", max_tokens=5)
    next(stream)
    while llm.last is None:  # the answer ends although nobody reads it
        time.sleep(0.01)
    assert len(list(stream)) == 4
