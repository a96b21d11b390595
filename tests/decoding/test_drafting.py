"""Prompt-lookup drafting changes how many steps an answer takes, and nothing else."""

import hypothesis.strategies as st
import numpy as np
import pytest
import transformers
from hypothesis import given, settings

import nbkit
from nbkit.decoding.drafting import Drafter
from tests.support import reference as expected
from tests.support import tiny
from tests.support.reference import SMOL, ids_of, logprobs_of
from tests.support.scripted import ByteVocabulary, ScriptedEngine, hashing


def copying(strength, **options):
    """Tends to repeat what came 9 tokens before, with noise from the whole history."""

    def logits(history, _):
        row = np.full(257, -np.inf)
        row[97:101] = np.random.default_rng(history).normal(size=4)
        row[history[-9]] += strength
        return row

    return ScriptedEngine(ByteVocabulary(), logits, **options)


def numbers(answer):
    return [(t.id, t.logprob, t.entropy, t.rank, t.top) for t in answer.tokens], answer.stop_reason


@settings(max_examples=30)
@given(
    st.integers(0, 99),
    st.sampled_from([0, 3, 5, 30]),
    st.sampled_from([{}, {"stop": "cab"}, {"regex": "[ab]{90}"}, {"repetition_penalty": 1.3}, {"max_tokens": 17}]),
    st.booleans(),
)
def test_a_seed_gives_the_same_tokens_and_numbers(seed, strength, options, rewinds):
    engine = copying(strength, n_ctx=96, chunk=8)
    if not rewinds:
        engine.rewind = lambda sequence, _, rewind=engine.rewind: rewind(sequence, 0)
    with engine.llm() as llm, copying(strength, n_ctx=96).llm() as plain:
        for _ in range(2):
            drafted = llm.generate("abcdabdca", seed=seed, draft=True, **options)
            assert numbers(drafted) == numbers(plain.generate("abcdabdca", seed=seed, **options))
    assert max(len(feed.tokens) for (feed,) in engine.calls) <= 8
    assert max(map(len, engine.histories.values())) <= 96


def test_right_guesses_spare_steps_and_wrong_ones_become_rare():
    engine = copying(30)
    answer = engine.llm().generate("abcdabdca" * 3, max_tokens=300, draft=True)
    assert len(engine.calls) < 40
    assert answer.profile.guessed_tokens == 300 - len(engine.calls)
    engine = hashing()
    engine.llm().generate("a", max_tokens=2000, top_k=2, accept={97, 98}.__contains__, seed=0, draft=True)
    assert 0 < sum(len(feed.tokens) > 1 for (feed,) in engine.calls) < 20


@pytest.mark.parametrize("backend", ["transformers", "llama_cpp"])
def test_a_real_model_copies_a_text_with_the_same_logprobs(backend, reference):
    text = "The keeper climbed the stairs, lit the lamp and wrote the weather in his book.\n"
    with nbkit.load(SMOL, backend=backend, dtype="float32", n_ctx=256) as llm:
        answer = llm.generate(text * 2, raw=True, temperature=0, max_tokens=30, draft=True)
    ids, rows = expected.greedy(reference, answer.prompt_ids, 30)
    assert (ids_of(answer), answer.profile.guessed_tokens > 1) == (ids, True)
    assert logprobs_of(answer) == pytest.approx(rows.max(-1).values.tolist(), abs=0.01)


@pytest.mark.parametrize(
    ("backend", "family"),
    [("transformers", "sliding_window"), ("transformers", "recurrent"), ("mlx", "llama"), ("onnx", "llama")],
)
def test_wrong_guesses_leave_no_trace_in_any_cache(backend, family, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.saved_model(family, tmp_path))
    with nbkit.load(tmp_path, backend=backend, dtype="float32") as llm:
        answer = llm.generate([11, 11, 11, 40, 41, 42] * 5, accept=(11).__eq__, max_tokens=12, draft=True)
    wanted = expected.logprobs(model, answer.prompt_ids + ids_of(answer))[-12:]
    assert logprobs_of(answer) == pytest.approx(wanted, abs=1e-3)
    assert any("switched off" in note for note in answer.notes) == (family != "llama")


def test_a_server_refuses_it(llama_server):
    with nbkit.load(llama_server) as llm, pytest.raises(nbkit.NbkitError, match="cannot honour draft"):
        llm.generate("Hi", draft=True)


def test_a_long_copy_is_guessed_however_many_guesses_have_failed():
    drafter = Drafter()
    for _ in range(20):
        drafter.learn(0)
    assert drafter.guess([*range(100), *range(20)], 4) == []
    assert drafter.guess([*range(100), *range(60)], 4) == [60, 61, 62, 63]
