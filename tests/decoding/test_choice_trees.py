"""Choices that are read as a tree, against each one read alone."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nbkit
from tests.support import reference as expected
from tests.support.agreement import counted, paired, prompt
from tests.support.reference import SMOL
from tests.support.scripted import CHAT, ByteVocabulary, ScriptedEngine, gated


class Forking(ScriptedEngine):
    """Its logits depend on the whole history. With `paths`, it reads trees of up to so many."""

    def __init__(self, paths=0, reads=True, **options):
        def logits(history, _):
            return np.random.default_rng(history).normal(size=257)

        super().__init__(ByteVocabulary(chat_template=CHAT), logits, **options)
        self.paths, self.reads, self.trees = paths, reads, []

    def most_paths(self, sequence, cells):
        return self.paths

    def feed_tree(self, feed, tree):
        self.feed([feed])
        self.trees.append(tree)
        assert len(tree.paths) <= self.paths
        assert len(tree.tokens) <= self.chunk
        assert sum(map(len, self.histories.values())) + len(tree.tokens) <= self.pool
        seen = ([*self.histories[feed.sequence], *np.array(tree.tokens)[row]] for row in tree.visible)
        return [self.logits(ids, 0).astype(np.float32) for ids in seen] if self.reads else None


def numbers(answer):
    tokens = [*answer.tokens, *filter(None, [answer.end_token])]
    return [(t.id, t.logprob, t.entropy, t.rank, t.top, t.forced) for t in tokens], answer.choice_probs


@settings(max_examples=80)
@given(
    choices=st.lists(st.text("abc", min_size=1, max_size=9), min_size=2, max_size=12, unique=True),
    question=st.text("xy", min_size=1, max_size=20),
    options=st.fixed_dictionaries(
        {"raw": st.booleans(), "temperature": st.sampled_from([0, 9]), "top_logprobs": st.sampled_from([0, 3])}
    ),
    engine=st.builds(Forking, st.integers(1, 12), st.booleans(), chunk=st.integers(1, 30), n_ctx=st.integers(46, 70)),
)
def test_any_packing_gives_the_numbers_of_choices_read_one_by_one(choices, question, options, engine):
    with engine.llm() as llm, Forking().llm() as plain:
        for seed in range(2):
            answer, wanted = (each.generate(question, choices=choices, seed=seed, **options) for each in (llm, plain))
            assert numbers(answer) == numbers(wanted)
            assert answer.profile.prompt_time_s is not None
        after, cold = (each.generate(question + "x", seed=0, max_tokens=3, raw=options["raw"]) for each in (llm, plain))
    assert numbers(after) == numbers(cold)


def test_samples_share_one_tree():
    engine = Forking(8, n_sequences=4)
    samples = engine.llm().sample("x", n=30, choices=["ab", "ac", "b"], temperature=9, seed=0)
    assert ([bytes(tree.tokens) for tree in engine.trees], len(samples.groups)) == ([b"]abcb"], 3)


def test_a_tree_follows_a_thought():
    def answer(engine):
        engine.vocabulary.chat_template = CHAT + "<think>"
        noise, thought = engine.logits, b"Hm</think>"

        def logits(history, _):
            row, said = noise(history, 0), bytes(history).rpartition(b"<think>")[2]
            row[list(thought[len(said) : len(said) + 1])] += 30
            return row

        engine.logits = logits
        return engine.llm().generate("x", choices=["ab", "ac", "b"], think=True, temperature=0)

    packed = answer(engine := Forking(8))
    assert (packed.thinking, len(engine.trees)) == ("Hm", 1)
    assert numbers(packed) == numbers(answer(Forking()))


def test_a_failure_in_a_tree_ends_only_that_request():
    engine = Forking(8)
    llm, engine.feed_tree = engine.llm(), lambda *_: 1 / 0
    with pytest.raises(nbkit.NbkitError, match="division by zero"):
        llm.generate("x", choices=["ab", "ac"])
    assert len(llm.generate("x", min_tokens=3, max_tokens=3).tokens) == 3


def test_a_cancelled_request_does_not_make_the_next_one_overlap():
    engine = Forking(chunk=8)
    llm = engine.llm()
    llm.generate("x" * 30, raw=True, max_tokens=1)
    gate = gated(engine)
    llm.submit("x" * 30, raw=True).cancel()
    again = llm.submit("x" * 30, raw=True, max_tokens=1)
    gate.set()
    assert again.result().profile.cached_tokens in (0, 24)


@pytest.mark.parametrize("backend", ["transformers", "llama_cpp"])
def test_twenty_choices_take_one_pass_and_have_a_real_models_numbers(backend, reference, tokenizer):
    choices = [f"{kind} {thing}" for kind in ("Red", "Blue", "Green", "Dark") for thing in ("sky", "sea", "car", "hat")]
    choices += ["Red", "Blue", "Ultramarine", "Blue sky above"]
    with nbkit.load(SMOL, backend=backend, dtype="float32", n_ctx=256) as llm:
        calls = counted(llm)
        answer = llm.generate("What is overhead at noon?", choices=choices, temperature=5, seed=0)
    assert len(calls) == 1
    ids = [[*tokenizer.encode(choice), tokenizer.eos_token_id] for choice in choices]
    totals = [sum(expected.logprobs(reference, answer.prompt_ids + each)[-len(each) :]) for each in ids]
    found = np.log([answer.choice_probs[choice] for choice in choices])
    assert found == pytest.approx(torch.tensor(totals).log_softmax(0).numpy(), abs=0.02)
    tokens = [*answer.tokens, answer.end_token]
    rows = expected.rows(reference, answer.prompt_ids + [token.id for token in answer.tokens])[-len(tokens) :]
    for token, row in zip(tokens, rows, strict=True):
        wanted = row[token.id].item(), -(row.exp() * row).sum().item()
        assert (token.logprob, token.entropy) == pytest.approx(wanted, abs=0.02)
        assert token.rank == pytest.approx(1 + (row > row[token.id]).sum().item(), rel=0.02)
        assert [each.id for each in token.top] == row.topk(5).indices.tolist()


@pytest.fixture(scope="module", params=["transformers", "llama_cpp"])
def pair(request, tmp_path_factory):
    options = {"n_ubatch": 8} if request.param == "llama_cpp" else {}
    made = paired(
        request.param, "qwen3", tmp_path_factory.mktemp("model"), {"max_position_embeddings": 1024}, **options
    )
    with made.llm:
        yield made


def test_map_reads_a_long_instruction_once(pair):
    llm, words = pair.llm, ["one", "two", "bee", "sun", "fee"] * 8
    instruction, calls = "the " * 500, counted(pair.llm)
    frame = llm.map(pd.DataFrame({"word": words}), instruction + "{{word}}", choices=[" sun set", " a bee"])
    assert frame["output"].notna().all()
    the = llm.tokenize("the the")[-1]
    assert (
        sum(call.count(the) for call in calls) == llm.generate(instruction, max_tokens=1).prompt_ids.count(the) >= 499
    )


def test_choices_beside_other_requests_leave_them_right(pair):
    """On llama.cpp a tree borrows the numbers of empty sequences, and on transformers the others are in a batch."""
    options = {"temperature": 0, "min_tokens": 60, "max_tokens": 60}
    streams = [pair.llm.stream(prompt(length, first=length), **options) for length in range(5, 12)]
    for words in (3, 9):
        pair.check_choices("one " * words, [f" {a} {b}" for a in ("one", "two", "bee") for b in ("sun", "see", "a")])
    for stream in streams:
        answer = stream.result()
        ids = answer.prompt_ids + expected.ids_of(answer)
        assert expected.logprobs_of(answer) == pair.close_to(expected.logprobs(pair.model, ids)[-60:])


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_a_cache_that_cannot_be_rewound_is_copied_and_its_prompt_read_once(family, tmp_path):
    pair = paired("transformers", family, tmp_path)
    with pair.llm:
        calls = counted(pair.llm)
        pair.check_choices("one " * 60, [" sun set", " a bee", " see"])
        assert sum(map(len, calls)) < 100
