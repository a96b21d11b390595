"""A draft model changes how many steps an answer takes, and nothing else. Time here is what the engines say it is."""

import itertools
import re
import threading

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings

from nbkit.decoding import guessing
from nbkit.decoding.context import Steering
from nbkit.models import drafts
from nbkit.models.base import client_of
from nbkit.models.inside.variants import variant_of
from tests.support.scripted import CHAT, END, ByteVocabulary, LayeredEngine, ScriptedEngine

GREEDY = {"temperature": 0, "max_tokens": 200}
ENUMS = {"type": "array", "items": {"enum": ["abc", "abd", "bca"]}, "minItems": 4, "maxItems": 4}


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def charging(self, engine, call, row):
        feed = engine.feed

        def charged(feeds):
            self.now += call + row * (sum(len(each.tokens) for each in feeds) - 1)
            return feed(feeds)

        engine.feed = charged
        return engine


@pytest.fixture(scope="module")
def clock():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(guessing, "perf_counter", clock := Clock())
        yield clock


def writer(noise=0.0, *, sees=None, size=257, template=None, **options):
    """Its logits depend on all that it `sees` of the history. With `noise`, it often disagrees with one without."""

    def logits(history, _):
        random, row = (
            np.random.default_rng(hash(tuple(history[-(sees or len(history)) :])) % 2**32),
            np.full(size, -30.0),
        )
        row[97:101] = 4 * random.normal(size=4) + noise * random.normal(size=4)
        row[:97], row[END] = -20 + random.normal(size=97), -25
        return row

    return ScriptedEngine(ByteVocabulary([b""] * (size - 257), template), logits, **options)


def paired(clock, large, small, *, row=0.02, guess=0.05):
    llm, draft = clock.charging(large, 1, row).llm(), clock.charging(small, guess, guess / 100).llm()
    drafts.attach(llm, client_of(draft), owned=False)
    large.calls.clear()
    small.calls.clear()
    return llm, draft


def numbers(answer):
    tokens = [(t.id, t.logprob, t.entropy, t.rank, t.top, t.constrained_logprob, t.forced) for t in answer.tokens]
    return tokens, answer.stop_reason, answer.choice_probs


@settings(max_examples=30)
@given(
    seed=st.integers(0, 99),
    noise=st.sampled_from([0, 2, 50]),
    options=st.sampled_from(
        [
            *({}, {"temperature": 0}, {"stop": "cab"}, {"max_tokens": 17}, {"draft": True}, {"min_tokens": 30}),
            *({"regex": "(ab|c){20}d"}, {"schema": ENUMS}, {"choices": ["ab", "ca"]}, {"repetition_penalty": 1.3}),
            {"accept": {97, 98}.__contains__},
        ]
    ),
    rewinds=st.booleans(),
    draft_context=st.sampled_from([20, 96]),
)
def test_a_seed_gives_the_same_tokens_and_numbers(clock, seed, noise, options, rewinds, draft_context):
    large, small = writer(n_ctx=96, chunk=8), writer(noise, n_ctx=draft_context, chunk=8)
    llm, draft = paired(clock, large, small)
    if not rewinds:
        large.rewind = lambda sequence, _, rewind=large.rewind: rewind(sequence, 0)
    with llm, draft, writer(n_ctx=96).llm() as plain:
        for prompt in ("abcdabdca", "abcdd"):
            guessed, wanted = (each.generate(prompt, seed=seed, **options) for each in (llm, plain))
            assert numbers(guessed) == numbers(wanted)
            assert not any("draft model" in note for note in guessed.notes)
    assert max(map(len, large.histories.values())) <= 96
    assert max(map(len, small.histories.values())) <= draft_context


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 3, "seed": 1, "frequency_penalty": 0.1},
        {"temperature": 0, "regex": "([ab][0-9]){100}"},
    ],
)
def test_the_draft_picks_as_the_model_does_so_a_copy_is_never_wrong(clock, options):
    llm, _ = paired(clock, large := writer(), writer())
    answer = llm.generate("abc", max_tokens=200, **options)
    assert large.histories[0] == [*b"abc", *answer.text.encode()[:-1]]
    assert sum(len(feed.tokens) for (feed,) in large.calls) == 3 + 199
    assert answer.profile.guessed_tokens == 200 - len(large.calls) > 140
    assert f"200 tokens · {answer.profile.guessed_tokens} guessed" in answer._repr_mimebundle_()["text/plain"]


@pytest.mark.parametrize(
    ("noise", "row", "guess", "least"),
    [(1, 0.02, 0.05, 2.5), (3, 0.02, 0.1, 1.3), (50, 0.1, 0.3, 0.95), (0, 1, 0.1, 0.95), (0, 0.02, 2, 0.95)],
    ids=["good", "fair", "useless", "dear to check", "slower than the model"],
)
def test_guessing_pays_or_backs_off(clock, noise, row, guess, least):
    llm, _ = paired(clock, writer(), writer(noise), row=row, guess=guess)
    for prompt in "abc":
        started = clock.now
        llm.generate(prompt, **GREEDY)
        assert 200 / (clock.now - started) >= least


def test_it_learns_which_numbers_of_rows_are_dear(clock):
    llm, _ = paired(clock, large := writer(), writer(1))
    feed = large.feed

    def dear_at_eight(feeds):
        clock.now += 3 * (len(feeds[0].tokens) == 8)
        return feed(feeds)

    large.feed = dear_at_eight
    llm.generate("a", temperature=0, max_tokens=400)
    rows = [len(feed.tokens) for (feed,) in large.calls]
    assert 0 < 4 * rows.count(8) < rows.count(7)


@pytest.mark.parametrize("reading", [0, 0.03], ids=["cheap to read", "dear to read"])
def test_it_guesses_again_once_the_text_becomes_easy(clock, reading):
    large, small = writer(sees=9), clock.charging(writer(), 0, reading)
    exact, wild = writer(sees=9).logits, writer(50).logits
    small.logits = lambda history, count: (wild if len(large.histories.get(0, ())) < 200 else exact)(history, count)
    llm, _ = paired(clock, large, small, row=0.1, guess=0.2)
    assert llm.generate("a", temperature=0, max_tokens=600).profile.guessed_tokens > 200


def test_the_draft_reads_a_long_prompt_only_for_a_long_answer(clock):
    llm, _ = paired(clock, writer(), small := writer())
    llm.generate("ab" * 2000, temperature=0, max_tokens=5)
    assert len(small.histories[0]) <= 128
    assert llm.generate("ab" * 2000, **GREEDY).profile.guessed_tokens > 100
    assert sum(len(feed.tokens) for (feed,) in small.calls) < 4300


def test_a_batch_is_not_guessed(clock):
    llm, _ = paired(clock, writer(n_sequences=4), small := writer())
    assert [answer.profile.guessed_tokens for answer in llm.sample("abc", n=4, max_tokens=30, seed=0)] == [0] * 4
    assert not small.calls


@pytest.mark.parametrize(("large", "small"), [(257, 270), (270, 257)])
def test_vocabularies_may_be_padded_to_other_sizes(clock, large, small):
    def padding_writer(size):
        engine, logits = writer(sees=1, size=size), writer(sees=1, size=size).logits
        engine.logits = lambda ids, count: logits(ids, count) + 99 * (np.arange(size) == 260) * (len(ids) % 5 == 0)
        return engine

    llm, _ = paired(clock, engine := padding_writer(large), draft := padding_writer(small))
    for options in ({}, {"regex": "[abc]{99}"}):
        answer = llm.generate("a", **GREEDY, **options)
        assert numbers(answer) == numbers(padding_writer(large).llm().generate("a", **GREEDY, **options))
        assert not any("draft" in note for note in answer.notes)
    assert all(max(feed.tokens) < each.vocabulary.size for each in (engine, draft) for (feed,) in each.calls)


def test_a_thought_is_guessed_freely_and_the_answer_under_its_constraint(clock):
    def thinker():
        engine, script = writer(template=CHAT + "<think>"), b"so, let me see, perhaps</think>"

        def logits(history, count, free=engine.logits):
            at = len(history) - len(b"[user]a[assistant]<think>")
            return free(history, count) + 99 * (np.arange(257) == (script[at] if 0 <= at < len(script) else -1))

        engine.logits = logits
        return engine

    llm, _ = paired(clock, thinker(), thinker())
    answer, wanted = (each.generate("a", regex="[0-9]{40}", think=True, **GREEDY) for each in (llm, thinker().llm()))
    assert (answer.thinking, numbers(answer)) == ("so, let me see, perhaps", numbers(wanted))
    assert answer.profile.guessed_tokens > 50


def test_variants_keep_their_own_numbers_and_may_be_drafts(clock):
    steered = (Steering(1, b"1234"),)
    llm, small = variant_of(clock.charging(LayeredEngine(letters=2), 1, 0).llm(), ()), LayeredEngine(letters=2).llm()
    drafts.attach(llm, client_of(variant_of(small, steered)), owned=False)
    answers = [each.generate("a", **GREEDY) for each in (variant_of(llm, steered), variant_of(small, steered), llm)]
    assert numbers(answers[0]) == numbers(answers[1])
    assert numbers(answers[2]) == numbers(small.generate("a", **GREEDY))
    assert answers[0].profile.guessed_tokens > 160 > answers[2].profile.guessed_tokens


@pytest.mark.parametrize("length", [1, 60])
def test_guessing_ends_where_a_window_begins_to_slide_and_nothing_is_read_again(clock, length):
    (large := writer()).can_rewind = lambda _, length: length < 50
    (llm, _), rewind = paired(clock, large, writer(2)), large.rewind
    large.rewind = lambda number, keep: rewind(number, keep * (len(large.histories.get(number, ())) < 50))
    answer = llm.generate("a" * length, draft=True, **GREEDY)
    assert sum(len(feed.tokens) - feed.rows for (feed,) in large.calls) == length - 1
    assert (answer.profile.guessed_tokens > 10, "switched off" in str(answer.notes)) == (length == 1, False)


@pytest.mark.parametrize("how", ["has been closed", "failed.*broken", "failed.*NaN"])
def test_an_answer_outlives_its_draft(clock, how):
    llm, draft = paired(clock, writer(), small := writer())
    calls, logits = itertools.count(), small.logits

    def failing(history, count):
        if next(calls) < 30:
            return logits(history, count)
        if "broken" in how:
            raise RuntimeError("broken")
        if "closed" in how:
            draft.close()
        return logits(history, count) * np.nan

    small.logits = failing
    for _ in range(2):
        answer = llm.generate("a", **GREEDY)
        assert numbers(answer) == numbers(writer().llm().generate("a", **GREEDY))
        _, note = answer.notes
        assert re.match(f"The draft model scripted {how}", note)


def test_cancelling_and_closing_do_not_wait_for_the_draft(clock):
    llm, draft = paired(clock, writer(), small := writer())
    reached, free, logits = threading.Event(), threading.Event(), small.logits
    small.logits = lambda *asked: (reached.set(), free.wait(60), logits(*asked))[-1]
    running = llm.submit("a", **GREEDY)
    assert reached.wait(60)
    llm.close()
    assert running.result().stop_reason == "user"
    free.set()
    assert numbers(draft.generate("b", **GREEDY)) == numbers(writer().llm().generate("b", **GREEDY))


def test_the_draft_may_be_used_at_the_same_time_and_may_even_wait_for_the_model(clock):
    llm, draft = paired(clock, writer(n_sequences=2), writer(2))
    plain, alone, inner = writer().llm(), writer(2).llm(), []

    def asks_the_model(token):
        inner.append(llm.generate("c", temperature=0, max_tokens=9).text)
        return True

    running = llm.submit("a", temperature=0, max_tokens=600)
    assert numbers(draft.generate("b", seed=1)) == numbers(alone.generate("b", seed=1))
    draft.generate("b", accept=asks_the_model, temperature=0, max_tokens=3)
    assert numbers(running.result()) == numbers(plain.generate("a", temperature=0, max_tokens=600))
    assert set(inner) == {plain.generate("c", temperature=0, max_tokens=9).text}


def test_guesses_leave_the_drafts_own_cache_and_figures_alone(clock):
    llm, draft = paired(clock, writer(), writer(n_sequences=2))
    assert draft.generate("ab" * 50, max_tokens=1).profile.load_time_s is not None
    assert llm.generate("c", **GREEDY).profile.guessed_tokens
    assert (draft.stats.finished, draft.stats.generated_tokens) == (1, 1)
    assert draft.generate("ab" * 50, max_tokens=1).profile.cached_tokens == 64


def test_accept_is_asked_only_about_the_models_own_tokens(clock):
    llm, _ = paired(clock, writer(), writer(2))
    asked = {llm: [], writer().llm(): []}
    for model, tokens in asked.items():
        model.generate("a", accept=lambda token, tokens=tokens: not tokens.append(token), **GREEDY)
    first, second = asked.values()
    assert first == second
