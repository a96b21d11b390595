"""Variants and captures that take turns keep their caches, and sweeps share the model's thread."""

import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbkit
from nbkit import NbkitError, StopReason
from nbkit.decoding import tasks
from nbkit.decoding.context import Steering
from nbkit.decoding.edits import Sweep
from nbkit.models.base import client_of
from nbkit.models.stream import wait_for
from tests.decoding.test_contexts import (
    CONTEXTS,
    GREEDY,
    STEERED,
    capturing,
    cold_logits,
    cold_stream,
    cold_text,
    stream_of,
    under,
)
from tests.support.scripted import LayeredEngine, PackedEngine, gated

A, B = b"ab"


def tokens_fed(engine):
    return sum(len(feed.tokens) for feeds in engine.calls for feed in feeds)


def cached_in_turn(models, prompt="a" * 10):
    return [model.generate(prompt, **GREEDY).profile.cached_tokens for model in models]


def test_a_parent_and_its_variants_each_keep_one_cache():
    llm = LayeredEngine(n_sequences=8, chunk=4).llm()
    models = [under(llm, context) for context in CONTEXTS[:3]]
    assert cached_in_turn(models * 2) == [0, 0, 0, 8, 8, 8]
    assert cached_in_turn(models, "b" * 10) == [0, 0, 0]
    assert llm.stats.cache_tokens == 3 * 15


@pytest.mark.parametrize("room", [{"n_sequences": 2}, {"n_sequences": 8, "n_ctx": 35, "pool": 35}])
def test_without_room_the_cache_that_was_used_longest_ago_goes(room):
    llm = LayeredEngine(chunk=4, **room).llm()
    one, other = (under(llm, context) for context in CONTEXTS[1:3])
    assert cached_in_turn([llm, one, llm, other, llm, one]) == [0, 0, 8, 0, 8, 0]


def test_a_slider_of_many_variants_stays_within_the_pool():
    engine = LayeredEngine(n_sequences=8, n_ctx=50, pool=50)
    llm = engine.llm()
    for strength in range(20):
        under(llm, (Steering(1, STEERED[0].vector, strength),)).generate("a" * 10, **GREEDY)
        assert sum(map(len, engine.histories.values())) <= 50


@pytest.mark.parametrize("kind", [LayeredEngine, PackedEngine])
def test_comparing_with_variants_reads_the_text_once_for_each(kind):
    engine, text = kind(n_sequences=4), "ab" * 320
    llm = engine.llm()
    nbkit.compare({str(at): under(llm, context) for at, context in enumerate(CONTEXTS[:3])}, text=text)
    assert 3 * len(text) < tokens_fed(engine) < 3 * (len(text) + 100)  # the rest is the timing, and a first stretch


@pytest.mark.parametrize("kind", [LayeredEngine, PackedEngine])
def test_captures_and_branches_in_turn_each_carry_on(kind):
    engine, prompt = kind(n_sequences=4, chunk=16), "ab" * 100
    llm = engine.llm()
    answer = llm.generate(prompt, **GREEDY)
    wait_for(capturing(llm, prompt, first=199))
    engine.calls.clear()
    for at in range(1, 6):
        text = prompt + answer.text[:at]
        assert np.array_equal(stream_of(capturing(llm, text, len(text) - 1)), cold_stream(text, (), len(text) - 1))
        assert llm.branch(answer, at, "z", max_tokens=at + 2).text[-1] == cold_text(engine, f"{text}z", (), 1)
    assert tokens_fed(engine) < 30


def test_a_capture_carries_on_from_one_that_was_cancelled_for_it():
    engine, text = LayeredEngine(n_sequences=4), "ab" * 20
    llm, reached, replaced = engine.llm(), threading.Event(), threading.Event()
    run = llm.submit("abc", temperature=0, max_tokens=5000)
    cancelled = capturing(llm, text, 39, lambda _: reached.set() or replaced.wait(60))
    assert reached.wait(60)
    cancelled.cancel()
    job = capturing(llm, text, 38)
    replaced.set()
    assert np.array_equal(stream_of(job), cold_stream(text, (), 38))
    assert (job.cached_tokens, run.cancel()) == (38, True)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["generate", "capture", "resume"]), st.integers(0, 2), st.integers(1, 5))))
def test_a_lone_request_equals_a_cold_run_where_caches_share_a_buffer(requests):
    engine = PackedEngine(n_sequences=4, chunk=4)
    with engine.llm() as llm:
        for kind, which, length in requests:
            model, text = under(llm, context := CONTEXTS[which]), "abb" * length
            if kind == "generate":
                assert model.generate(text, **GREEDY).text == cold_text(engine, text, context)
            elif kind == "capture":
                assert np.array_equal(stream_of(capturing(model, text)), cold_stream(text, context))
            else:
                wait_for(capturing(model, text, first=2))
                wait_for(client_of(model).runner().start_scoring_with_logits(list(text.encode()), 2, resumes=True))


def sweeping(llm, patches):
    client = client_of(llm)
    return client.runner().start_sweep(Sweep(list(b"abc"), client.context, patches), A, B)


def appending(count):
    return [lambda ids, token=token: [*ids, token] for token in range(count)]


def leads(engine, count, context=()):
    rows = (cold_logits(engine, [*b"abc", token], context) for token in range(count))
    return [float(row[A] - row[B]) for row in rows]


def test_sweeps_take_turns_and_leave_requests_half_of_the_time(monkeypatch):
    """On a clock by which a token takes 1 s, and a sweep's batch 10 s."""
    engine, events = LayeredEngine(), []
    clock = SimpleNamespace(perf_counter=lambda: sum(1 if each == "token" else 10 for each in events))
    monkeypatch.setattr(tasks, "time", clock)
    feed = engine.feed
    engine.feed = lambda feeds: events.append("token") or feed(feeds)
    llm, gate = engine.llm(), gated(engine)
    run = llm.submit("abc", temperature=0, max_tokens=35)
    jobs = [sweeping(llm, [lambda ids, name=name: events.append(name) or ids] * 4) for name in ("one", "other")]
    gate.set()
    assert run.result().text == cold_text(engine, "abc", (), 35)
    for job in jobs:
        wait_for(job)
    runs = [(name, len(list(alike))) for name, alike in itertools.groupby(events)]
    assert [name for name, _ in runs if name != "token"] == ["one", "other"] * 4
    assert [count for name, count in runs if name == "token"][1:-1] == [10, 10, 10]


def failing(_):
    raise RuntimeError("out of cheese")


def test_an_engines_error_in_a_sweep_ends_only_that_job():
    engine = LayeredEngine()
    llm = engine.llm()
    variant, gate = under(llm, STEERED), gated(engine)
    run, bad, good = (
        llm.submit("abc", **GREEDY),
        sweeping(llm, [*appending(2), failing]),
        sweeping(variant, appending(5)),
    )
    gate.set()
    with pytest.raises(NbkitError, match=r"scripted engine failed.*out of cheese"):
        wait_for(bad)
    wait_for(good)
    assert (bad.rows, good.rows) == (leads(engine, 2), leads(engine, 5, STEERED))
    assert (run.result().text, engine.open_sweeps) == (cold_text(engine, "abc", ()), 0)


def begun(llm):
    """A sweep that would never end."""
    running = threading.Event()
    job = sweeping(llm, itertools.repeat(lambda ids: running.set() or ids))
    assert running.wait(60)
    return job


@pytest.mark.parametrize("how", ["cancel", "close the variant"])
def test_a_sweep_ends_with_its_job_or_its_variant(how):
    engine = LayeredEngine()
    llm = engine.llm()
    job = begun(variant := under(llm, STEERED))
    (job.cancel if how == "cancel" else variant.close)()
    assert llm.generate("abc", **GREEDY).text == cold_text(engine, "abc", ())
    assert (job.stop_reason, engine.open_sweeps) == (StopReason.USER, 0)


def test_a_sweep_is_closed_before_its_engine_and_on_that_thread():
    engine, still_open = LayeredEngine(), []
    engine.close = lambda: still_open.append(engine.open_sweeps)
    with engine.llm() as llm:
        job = begun(llm)
    assert (job.stop_reason, still_open, len(engine.threads)) == (StopReason.USER, [0], 1)


def test_a_sweep_that_fails_to_clean_up_stops_neither_the_model_nor_its_closing():
    engine = LayeredEngine()
    patched = engine.patched

    def untidy(*arguments):
        try:
            yield from patched(*arguments)
        finally:
            failing(None)

    engine.patched = untidy
    with engine.llm() as llm:
        begun(llm).cancel()
        assert llm.generate("abc", **GREEDY).text == cold_text(engine, "abc", ())
        begun(llm)
    assert engine.closed
