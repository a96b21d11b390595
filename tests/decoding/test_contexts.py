"""Requests under a context, and captures of activations, on an engine whose numbers show any mix-up."""

import gc
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbkit
from nbkit import LLM, ModelConfig, NbkitError, StopReason
from nbkit.decoding.captures import Capture
from nbkit.decoding.context import Adapter, HeadsOff, Steering
from nbkit.decoding.multimodal import media_tokens
from nbkit.engines.runner import BackendRunner
from nbkit.models.base import client_of
from nbkit.models.inside.variants import variant_of
from nbkit.models.stream import wait_for
from nbkit.plugin import Backend, Step
from nbkit.sources.adapters import AdapterFiles
from tests.support.scripted import LayeredEngine, gated, hashing

STEERED = (Steering(1, np.ones(4, np.float32).tobytes()),)
ABLATED = (HeadsOff(frozenset([(0, 1)])),)
LORA = AdapterFiles("lora", "lora", None, "gguf", Path("lora"), {})
ADAPTED = [(Adapter(digest, scale, LORA, LORA.weights),) for digest, scale in (("a", 1.0), ("a", 0.5), ("b", 1.0))]
CONTEXTS = [(), STEERED, ABLATED, *ADAPTED, STEERED + ABLATED]
LAYERS = (0, 2)
GREEDY = {"temperature": 0, "max_tokens": 6}


def under(llm, context):
    return variant_of(llm, context) if context else llm


def cold_logits(engine, ids, context):
    """Worked out without the scheduler."""
    return engine.logits(engine.stored(ids, context), 0)


def cold_text(engine, prompt, context, count=6):
    ids = list(prompt.encode())
    for _ in range(count):
        ids.append(int(cold_logits(engine, ids, context).argmax()))
    return bytes(ids[len(prompt) :]).decode()


def cold_logprobs(engine, text, context):
    ids = list(text.encode())
    rows = [cold_logits(engine, ids[:end], context) for end in range(1, len(ids))]
    return [row[token] - np.logaddexp.reduce(row) for row, token in zip(rows, ids[1:], strict=True)]


def cold_stream(text, context, first=0):
    stored = LayeredEngine.stored(text.encode(), context)
    ends = range(first + 1, len(stored) + 1)
    return np.array([[LayeredEngine.residual(stored[:end], layer) for end in ends] for layer in LAYERS])


def capturing(llm, text, first=0, reduce=lambda chunk: np.array(list(chunk.layers))):
    """The job's `kept` has what `reduce` gave for each chunk."""
    kept, capture = [], Capture("stream", LAYERS, len(text))
    job = client_of(llm).runner().start_capturing(list(text.encode()), capture, lambda c: kept.append(reduce(c)), first)
    job.kept = kept
    return job


def stream_of(job):
    wait_for(job)
    return np.concatenate(job.kept, axis=1)


def test_each_context_gives_its_own_answer_and_leaves_the_parent_alone():
    engine = LayeredEngine()
    llm = engine.llm()
    texts = [under(llm, context).generate("abc", **GREEDY).text for context in [*CONTEXTS, ()]]
    assert texts == [cold_text(engine, "abc", context) for context in [*CONTEXTS, ()]]
    assert len(set(texts)) == len(CONTEXTS)
    assert engine.prepared == CONTEXTS[1:]
    assert len(engine.threads) == 1


def test_variants_stack():
    engine = LayeredEngine()
    both = variant_of(variant_of(engine.llm(), STEERED), ABLATED)
    assert both.generate("abc", **GREEDY).text == cold_text(engine, "abc", STEERED + ABLATED)


def test_a_prefix_is_reused_only_under_an_equal_context():
    llm, equal = LayeredEngine(chunk=4).llm(), (Steering(1, np.ones(4, np.float32).tobytes()),)
    answers = [under(llm, context).generate("a" * 10, **GREEDY) for context in [(), STEERED, equal, (), ()]]
    assert [answer.profile.cached_tokens for answer in answers] == [0, 0, 8, 0, 8]


def test_a_branch_resumes_only_under_its_own_context():
    engine = LayeredEngine()
    llm = engine.llm()
    answer = llm.generate("abc", **GREEDY)
    own, other = (model.branch(answer, 2, "z") for model in (llm, variant_of(llm, STEERED)))
    assert (own.profile.cached_tokens, other.profile.cached_tokens) == (4, 0)
    assert other.text[3:] == cold_text(engine, f"abc{answer.text[:2]}z", STEERED, 3)


def test_analyses_that_go_straight_to_the_runner_have_the_context():
    engine, text = LayeredEngine(), "abcdefgh"
    result = nbkit.perplexity(variant_of(engine.llm(), STEERED), text)
    assert result.perplexity == pytest.approx(np.exp(-np.mean(cold_logprobs(engine, text, STEERED))), rel=1e-5)


@pytest.mark.parametrize("mixes", [False, True])
def test_contexts_share_a_call_only_if_the_engine_can_mix_them(mixes):
    engine, contexts = LayeredEngine(n_sequences=4, mixes_contexts=mixes), [(), STEERED, (), STEERED]
    llm, gate = engine.llm(), gated(engine)
    runs = [model.submit("abcdef", **GREEDY) for model in [under(llm, context) for context in contexts]]
    gate.set()
    assert [run.result().text for run in runs] == [cold_text(engine, "abcdef", context) for context in contexts]
    assert [run.result().profile.cached_tokens for run in runs] == [0, 0, 5, 5]
    assert max(map(len, engine.calls)) == (4 if mixes else 2)


def test_a_draft_is_verified_under_the_context():
    engine, prompt = LayeredEngine(letters=2), "aabbababbbaaabaabbbbaaaa"
    answer = variant_of(engine.llm(), STEERED).generate(prompt, temperature=0, max_tokens=40, draft=True)
    assert answer.text == cold_text(engine, prompt, STEERED, 40)
    assert any(feed.rows > 1 for (feed,) in engine.calls)


REQUESTS = st.tuples(
    st.sampled_from(["generate", "draft", "score", "capture", "cancel"]),
    st.sampled_from(range(3)),
    st.builds(lambda shared, rest: "abba" * shared + rest, st.integers(0, 4), st.text("ab", min_size=2, max_size=4)),
)


@settings(max_examples=60)
@given(st.lists(st.lists(REQUESTS, min_size=1, max_size=6), max_size=3), st.booleans(), st.sampled_from([32, 100, 400]))
def test_interleaved_requests_in_several_contexts_equal_cold_runs(waves, mixes, pool):
    engine = LayeredEngine(n_sequences=3, chunk=4, n_ctx=32, pool=pool, letters=2, mixes_contexts=mixes)
    with engine.llm() as llm:
        models, gate = [under(llm, context) for context in CONTEXTS[:3]], gated(engine)

        def start(kind, which, text):
            client = client_of(models[which])
            if kind == "capture":
                return capturing(models[which], text, first=len(text) // 2)
            if kind == "score":
                return client.start_scoring(text, None, nbkit.GenerationConfig(), False)
            return client.start_generating(text, {**GREEDY, "draft": kind == "draft"})

        for wave in waves:
            gate.clear()
            jobs = [start(*request) for request in wave]
            gate.set()
            for job, (kind, which, text) in zip(jobs, wave, strict=True):
                if kind == "cancel":
                    job.cancel()
                wait_for(job)
                if kind == "cancel":
                    assert cold_text(engine, text, CONTEXTS[which]).startswith(job.result().text)
                elif kind == "capture":
                    assert np.array_equal(stream_of(job), cold_stream(text, CONTEXTS[which], len(text) // 2))
                elif kind == "score":
                    found = [token.logprob for token in job.tokens[1:]]
                    assert found == pytest.approx(cold_logprobs(engine, text, CONTEXTS[which]), abs=1e-5)
                else:
                    assert job.result().text == cold_text(engine, text, CONTEXTS[which])


def test_closing_a_variant_cancels_only_its_own_requests():
    engine = LayeredEngine(n_sequences=2)
    llm, gate = engine.llm(), gated(engine)
    variant = variant_of(llm, STEERED)
    own, parents = variant.submit("abc", **GREEDY), llm.submit("abc", **GREEDY)
    variant.close()
    gate.set()
    assert own.result().stop_reason == StopReason.USER
    assert parents.result().text == cold_text(engine, "abc", ())
    assert (variant.closed, llm.closed, engine.closed) == (True, False, False)


def test_a_variant_closes_with_its_parent_and_keeps_a_dropped_one_alive():
    llm = LayeredEngine().llm()
    variant = variant_of(llm, STEERED)
    llm.close()
    assert variant.closed
    with pytest.raises(NbkitError, match="closed"):
        variant.generate("a")
    variant = variant_of((engine := LayeredEngine()).llm(), STEERED)
    gc.collect()
    assert variant.generate("abc", **GREEDY).text == cold_text(engine, "abc", STEERED)
    del variant
    assert engine.closed


def test_a_closed_variant_lets_go_of_a_dropped_parent():
    with variant_of(variant_of((engine := LayeredEngine()).llm(), STEERED), ABLATED) as variant:
        assert variant.generate("abc", **GREEDY).text == cold_text(engine, "abc", STEERED + ABLATED)
    assert engine.closed
    with pytest.raises(NbkitError, match=r"variant of scripted has been closed\. Make it again"):
        variant.generate("a")


def test_a_capture_is_never_skipped_for_a_cached_prefix():
    llm, text = LayeredEngine(chunk=4).llm(), "abcdefghij"
    llm.generate(text, **GREEDY)
    for first, cached in [(9, 0), (0, 0), (9, 9), (5, 5)]:
        job = capturing(llm, text, first)
        assert np.array_equal(stream_of(job), cold_stream(text, (), first))
        assert job.cached_tokens == cached
    assert llm.generate(text, **GREEDY).profile.cached_tokens == 0  # other kernels may have filled that cache


@pytest.mark.parametrize(("ids", "first"), [([1, 2], 2), ([1, *media_tokens([2, 2], None)], 0)])
def test_a_capture_that_ends_in_no_text_is_refused(ids, first):
    with pytest.raises(NbkitError, match="no text to read"):
        client_of(LayeredEngine().llm()).runner().start_capturing(ids, Capture("stream", LAYERS, len(ids)), id, first)


def test_a_capture_that_begins_inside_an_image_reads_that_image_whole():
    engine, ids, spans = LayeredEngine(), [1, 2, *media_tokens([3] * 4, None), 4, 5], []
    with engine.llm() as llm:
        for first in (0, 4):
            capture = Capture("stream", LAYERS, len(ids))
            wait_for(client_of(llm).runner().start_capturing(ids, capture, lambda c: spans.append(c[:2]), first))
    assert [len(feed.tokens) for (feed,) in engine.calls] == [2, 4, 2, 4, 2]
    assert spans == [(0, 2), (6, 8), (6, 8)]


@pytest.mark.parametrize("first", [0, 3, 50])
def test_a_preempted_capture_gives_each_position_once(first):
    engine, text = LayeredEngine(n_sequences=2, chunk=1, n_ctx=300, pool=300), "ab" * 110
    llm, gate = engine.llm(), gated(engine)
    run = llm.submit("abc", temperature=0, max_tokens=150)
    job = capturing(llm, text, first)
    gate.set()
    assert np.array_equal(stream_of(job), cold_stream(text, (), first))
    assert sum(len(feed.tokens) for feed, *_ in engine.calls if feed.capture) > len(text) + 100
    assert run.result().text == cold_text(engine, "abc", (), 150)


def test_the_lens_of_the_last_layer_is_the_score_under_each_context():
    engine, text = LayeredEngine(chunk=4), "abcdefghij"
    llm = engine.llm()
    for model in (llm, llm.without_heads([(0, 1)])):
        expected = cold_logprobs(engine, text, client_of(model).context)
        assert model.lens(text).logprobs[-1, :-1] == pytest.approx(expected, abs=1e-5)


def test_a_capture_is_reduced_on_the_engines_thread_one_chunk_and_layer_at_a_time():
    engine = LayeredEngine(chunk=4)

    def reduce(chunk):
        layers = [(len(each), engine.layers_given) for each in chunk.layers]
        return chunk.start, chunk.stop - chunk.start, layers, {threading.get_ident()}

    with engine.llm() as llm:
        wait_for(job := capturing(llm, "abcdefghij", 2, reduce))
    assert job.kept == [
        (2, 2, [(2, 1), (2, 2)], engine.threads),
        (4, 4, [(4, 3), (4, 4)], engine.threads),
        (8, 2, [(2, 5), (2, 6)], engine.threads),
    ]


def test_a_cancelled_capture_stops_between_layers():
    engine, seen = LayeredEngine(), []
    llm, gate = engine.llm(), gated(engine)
    job = capturing(llm, "abc", reduce=lambda chunk: seen.extend(job.cancel() for _ in chunk.layers))
    gate.set()
    assert llm.generate("abc", **GREEDY).text == cold_text(engine, "abc", ())
    assert (len(seen), job.stop_reason) == (1, StopReason.USER)


def test_an_error_in_reducing_ends_only_that_request():
    engine = LayeredEngine()
    llm = engine.llm()
    with pytest.raises(ZeroDivisionError):
        wait_for(capturing(llm, "abc", reduce=lambda *_: 1 / 0))
    assert llm.generate("abc", **GREEDY).text == cold_text(engine, "abc", ())


def test_making_a_variant_leaves_the_load_time_to_the_parents_first_answer():
    llm = LayeredEngine().llm()
    answers = [model.generate("abc", **GREEDY) for model in (llm.without_heads([(0, 0)]), llm)]
    assert [answer.profile.load_time_s is None for answer in answers] == [True, False]


class Server(Backend):
    def stream(self, request):
        yield Step(piece=b"a")


@pytest.mark.parametrize("load", [lambda: hashing().llm(), lambda: LLM(BackendRunner(Server("m", ModelConfig())))])
def test_other_engines_and_servers_say_that_they_cannot(load):
    with load() as llm:
        for refused in (llm.lens, llm.attention, llm.activations, llm.without_heads, llm.with_steering):
            with pytest.raises(NbkitError, match=f"The {llm.info.backend} backend cannot look.*llama_cpp or mlx"):
                refused("abc")
