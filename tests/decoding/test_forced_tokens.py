"""Feeding forced tokens together changes how many passes an answer takes, and nothing else."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbkit
from nbkit.decoding.canonical_tokens import CanonicalTokens
from tests.support import reference as expected
from tests.support.agreement import counted
from tests.support.fields import BOOLEAN, check, record, shares
from tests.support.reference import SMOL
from tests.support.scripted import ByteVocabulary, ScriptedEngine, gated

_PIECES = [b'{"', b'":', b' "', b'",', b' "a', b' "b', b"name", b" true", b" false", b" -", b'"}', b"ab", b"cat"]
_PET = record(
    name={"type": "string", "pattern": "^[a-c]{0,3}$"},
    kind={"enum": ["cat", "cats", "camel", "dog"]},
    age={"type": "integer", "minimum": -3, "maximum": 20},
    tame=BOOLEAN,
)
_CONSTRAINTS = [{"schema": _PET}, {"regex": '(name": "[ab]{1,2}",){3}é🦊'}, {"grammar": 'root ::= "cat" root | "ab."'}]
_OPTIONS = [{}, {"stop": "kin"}, {"max_tokens": 9}, {"repetition_penalty": 1.5}, {"draft": True}, {"temperature": 0}]


class Merging(ByteVocabulary):
    """Takes the longest token first, so the same text has several spellings and one of them is its own."""

    def encode(self, text, *, add_special=False):
        ids, rest = [], text.encode()
        while rest:
            longest = max((piece for piece in _PIECES if rest.startswith(piece)), key=len, default=rest[:1])
            ids.append(self.pieces.index(longest))
            rest = rest[len(longest) :]
        return ids


def babbling(rewinds=None, **options):
    """Its logits depend on the whole history. Unless `rewinds` is `None`, it is fed forced tokens together."""
    vocabulary = Merging(_PIECES)
    engine = ScriptedEngine(
        vocabulary, lambda ids, _: np.random.default_rng(ids).normal(size=vocabulary.size), **options
    )
    if rewinds is not None:
        engine.can_rewind = lambda *_: rewinds
    return engine


def numbers(answer):
    tokens = [*answer.tokens, *filter(None, [answer.end_token])]
    each = [(t.id, t.logprob, t.constrained_logprob, t.entropy, t.rank, t.top, t.forced) for t in tokens]
    return each, answer.stop_reason, answer.confidence, answer.config.schema and answer.fields.to_json()


@settings(max_examples=80)
@given(
    st.integers(0, 999),
    st.sampled_from(_CONSTRAINTS),
    st.sampled_from(_OPTIONS),
    st.booleans(),
    st.sampled_from([2, 5, 64]),
    st.sampled_from([20, 200]),
)
def test_a_seed_gives_the_same_tokens_and_numbers(seed, constraint, options, rewinds, chunk, n_ctx):
    engine, options = babbling(rewinds, chunk=chunk, n_ctx=n_ctx), {"temperature": 1, **constraint, **options}
    with engine.llm() as llm, babbling(n_ctx=n_ctx).llm() as plain:
        answer, wanted = (each.generate("x", seed=seed, **options) for each in (llm, plain))
        assert numbers(answer) == numbers(wanted)
        at = min(3, len(answer.tokens) - 1)
        branches = [each.branch(wanted, at, wanted.tokens[at].id, seed=seed + 1) for each in (llm, plain)]
        assert numbers(branches[0]) == numbers(branches[1])
    assert max(len(feed.tokens) for (feed,) in engine.calls) <= chunk
    assert max(map(len, engine.histories.values())) <= n_ctx


@pytest.mark.parametrize("rewinds", [True, False])
def test_only_a_cache_that_can_forget_gets_guesses(rewinds):
    engine, wrong = babbling(rewinds), 0
    with engine.llm() as llm:
        for seed in range(12):
            engine.calls.clear()
            answer = llm.generate("x", regex='name": "[ -~]",', seed=seed, temperature=1)
            wrong += sum(len(feed.tokens) for (feed,) in engine.calls) - 1 - len(answer.tokens)
    assert bool(wrong) == rewinds


def test_fixed_text_takes_one_pass_and_each_mask_is_computed_once(monkeypatch):
    engine, masks, narrow = babbling(False), [], CanonicalTokens.narrow
    monkeypatch.setattr(CanonicalTokens, "narrow", lambda *arguments: masks.append(1) or narrow(*arguments))
    answer = engine.llm().generate("x", regex="0123456789", draft=True)
    assert [len(feed.tokens) for (feed,) in engine.calls] == [1, 10]
    assert (len(masks), answer.profile.guessed_tokens) == (11, 0)


def test_accept_is_asked_about_forced_tokens():
    with pytest.raises(nbkit.NbkitError, match="No token is left"):
        babbling(True).llm().generate("x", regex="0123", accept=ord("2").__ne__)


def test_requests_that_overlap_keep_their_answers():
    engine = babbling(True, n_sequences=3)
    llm, gate = engine.llm(), gated(engine)
    runs = [llm.submit("x", schema=_PET, seed=seed, temperature=1) for seed in range(5)]
    gate.set()
    alone = [babbling().llm().generate("x", schema=_PET, seed=seed, temperature=1) for seed in range(5)]
    assert [numbers(run.result()) for run in runs] == list(map(numbers, alone))


@pytest.mark.parametrize("length", range(330, 420, 20))
def test_forced_tokens_leave_the_room_that_another_prompt_still_needs(length):
    engine, held = babbling(True, n_sequences=2, n_ctx=512, pool=512), []
    feed = engine.feed
    engine.feed = lambda feeds: (feed(feeds), held.append(sum(map(len, engine.histories.values()))))[0]
    llm, gate = engine.llm(), gated(engine)
    runs = [llm.submit("x", regex="0{200}"), llm.submit("y" * length, max_tokens=1)]
    gate.set()
    assert [len(run.result().tokens) for run in runs] == [200, 1]
    assert max(held) <= 512


@pytest.mark.parametrize("backend", ["transformers", "llama_cpp"])
def test_a_real_model_has_its_own_numbers_in_half_the_passes(backend, reference, tokenizer):
    kinds, number = ["cat", "dog", "fish"], {"type": "integer", "minimum": 0, "maximum": 9}
    schema = record(
        pet_name={"type": "string", "maxLength": 5}, age_in_years=number, kind={"enum": kinds}, tame=BOOLEAN
    )
    with nbkit.load(SMOL, backend=backend, dtype="float32", n_ctx=256) as llm:
        calls = counted(llm)
        answer = llm.generate("Rex is 3 and barks. Describe him as JSON.", schema=schema, temperature=0)
    tokens = [*answer.tokens, answer.end_token]
    assert len(calls) <= len(tokens) / 2
    rows = expected.rows(reference, answer.prompt_ids + expected.ids_of(answer))[-len(tokens) :]
    for token, row in zip(tokens, rows, strict=True):
        wanted = row[token.id].item(), -(row.exp() * row).sum().item()
        assert (token.logprob, token.entropy) == pytest.approx(wanted, abs=0.02)
        assert [each.logprob for each in token.top] == pytest.approx(row.topk(5).values.tolist(), abs=0.02)
    check(answer, "kind", shares(reference, tokenizer, answer, "kind", kinds))
