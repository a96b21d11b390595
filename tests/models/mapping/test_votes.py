"""`samples=N` in `map`: a majority vote in each row."""

import json
import shutil
from collections import Counter

import pandas as pd
import pydantic
import pytest

import nbkit
from nbkit import NbkitError
from nbkit.core import progress
from nbkit.models.base import client_of
from nbkit.models.mapping.run import MapRun
from nbkit.models.mapping.voting import Voting
from nbkit.models.seeding import sample_seeds
from tests.support.echo import echoing
from tests.support.kernel import ROOT
from tests.support.reciting import reciting
from tests.support.scripted import hashing

TALLY = ["output", "agreement", "voters", "cut_off"]
LETTERS = pd.DataFrame({"text": ["one", "two", "one"]})


class Sum(pydantic.BaseModel):
    why: str = ""
    total: int | None = None

    @pydantic.field_validator("why")
    @classmethod
    def not_rude(cls, why):
        assert why != "rude"
        return why


def voted(replies, llm=None, **options):
    frame = pd.DataFrame({"replies": [replies]})
    return (llm or reciting()).map(frame, "{{replies}}", samples=replies.count("|") + 1, seed=0, **options).iloc[0]


@pytest.mark.parametrize(
    "options",
    [
        {"choices": ["Paris", "London", "Berlin"], "temperature": 1, "top_k": 0, "top_p": 1},
        {"schema": {"enum": ["Paris", "London", "Berlin"]}, "temperature": 0.8},
    ],
    ids=["choices", "schema"],
)
def test_a_row_is_the_commonest_answer_of_a_plain_loop(reference, tokenizer, options):
    """`options` begin with the constraint, and the rest are what a vote has by default."""
    frame, constraint = pd.DataFrame({"what": ["a large", "a European"]}), dict([next(iter(options.items()))])
    with nbkit.load(reference, tokenizer=tokenizer) as llm:
        result = llm.map(frame, "Name {{what}} city.", samples=7, seed=3, **constraint)
        for what, row in zip(frame.what, result.itertuples(), strict=True):
            said = [llm.generate(f"Name {what} city.", seed=seed, **options).answer for seed in sample_seeds(3, 7)]
            best, count = Counter(map(str.strip, said)).most_common(1)[0]
            assert (row.output.strip(), row.agreement, row.voters) == (best, count / 7, 7)
    assert result.agreement.min() < 1


@pytest.mark.parametrize(
    ("replies", "options", "expected"),
    [
        ("Rome|The Nile.|nile", {}, ["The Nile.", 2 / 3, 3, 0]),
        ("b|a|a|b", {}, ["b", 0.5, 4, 0]),
        ("a~|a~|b", {}, ["b", 1, 1, 2]),
        ("a~|b~|b~", {}, ["b", 2 / 3, 3, 3]),
        ("<think>a~|b", {}, ["b", 1, 1, 1]),
        ("A|a|a", {"choices": ["A", "a"]}, ["a", 2 / 3, 3, 0]),
        ("x 1|y 2|z 2|none", {"vote_on": lambda text: text.partition(" ")[2] or None}, ["y 2", 2 / 3, 3, 0]),
        ("a|b|b", {"vote_on": lambda _: None}, ["b", 2 / 3, 3, 0]),
        ('{}|{"total":1,"why":""}|{"why": "", "total": 1}', {"schema": Sum}, ['{"total":1,"why":""}', 2 / 3, 3, 0]),
        ('{"why":"rude"}|{"why":"rude"}|{"wh~|{}', {"schema": Sum}, ["{}", 1, 1, 1]),
        (
            '{}|{"total":1}|{"total":null}|{"why":"so","total":null}',
            {"schema": Sum, "vote_on": "total"},
            ['{"total":null}', 2 / 3, 3, 0],
        ),
    ],
)
def test_who_votes_and_who_wins(replies, options, expected):
    row = voted(replies, **options)
    assert (row[TALLY].tolist(), row.error, row.generated_tokens) == (expected, None, replies.count("|") + 1)


@pytest.mark.parametrize(
    ("replies", "options", "error"),
    [
        ("a|a|b!", {}, "it broke"),
        ("<think>a~|<think>b~", {}, "never began"),
        ('{"wh~|{~', {"schema": Sum}, "Raise max_tokens"),
        ("1|a", {"vote_on": int}, "vote_on failed (ValueError"),
    ],
)
def test_a_row_without_a_vote_says_why(replies, options, error):
    row = voted(replies, **options)
    assert error in row.error
    assert pd.isna(row.agreement)


def test_a_failed_function_loses_neither_the_text_nor_the_count():
    assert voted("1|a", vote_on=int)[["output", "generated_tokens"]].tolist() == ["1", 2]


def test_a_drawn_seed_gives_the_rows_samples_again():
    llm = hashing(n_sequences=4).llm()
    result = llm.map(LETTERS, "{{text}}", samples=30, max_tokens=1)
    assert result.seed.nunique() == 3
    for text, row in zip(LETTERS.text, result.itertuples(), strict=True):
        again = llm.sample(text, n=30, max_tokens=1, seed=row.seed)
        assert (row.output, row.agreement) == (again.majority, again.agreement)


def test_each_prompt_is_read_once():
    engine, frame = hashing(n_sequences=4), pd.DataFrame({"text": [letter * 300 for letter in "abc"]})
    engine.llm().map(frame, "{{text}}", samples=10, max_tokens=2)
    assert sum(len(feed.tokens) for feeds in engine.calls for feed in feeds) <= 3 * (300 + 10 * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 1001}, "samples.*1,?000"),
        ({"samples": 0}, "samples"),
        ({"samples": True}, "samples"),
        ({"vote_on": str}, "Add samples"),
        ({"samples": 2, "vote_on": "total"}, "under a schema"),
        ({"samples": 2, "vote_on": "totl", "schema": Sum}, "Did you mean total"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(NbkitError, match=message):
        (llm := echoing().llm()).map(LETTERS, "{{text}}", **options)
    assert llm.stats.finished == 0


def test_a_greedy_vote_is_called_pointless():
    with pytest.warns(UserWarning, match="temperature=0"):
        echoing().llm().map(LETTERS, "{{text}}", samples=2, temperature=0)


@pytest.mark.filterwarnings("ignore:The checkpoint", "ignore:With temperature")
def test_a_saved_row_serves_only_the_same_number_of_samples(tmp_path):
    shutil.copy(ROOT / "tests/data/map-v1.jsonl", path := tmp_path / "rows")

    def run(**options):
        llm = echoing().llm()
        return llm.map(LETTERS, "{{text}}", max_tokens=3, temperature=0, checkpoint=path, **options), llm.stats.finished

    with pytest.warns(UserWarning, match="samples changed"):
        first, requests = run(samples=2)
    assert [requests, *(run(samples=n)[1] for n in (1, 3, 2, None))] == [6, 3, 9, 0, 0]
    pd.testing.assert_frame_equal(run(samples=2)[0], first)


def test_saved_samples_vote_again_even_after_the_function_failed(tmp_path):
    llm, replies, saving = reciting(), "a 1|b 2|c 2|a 1|d 2|<think>~", {"checkpoint": tmp_path / "rows"}
    assert "vote_on failed" in voted(replies, llm, vote_on=int, **saving).error
    assert voted(replies, llm, **saving)[TALLY].tolist() == ["a 1", 0.4, 5, 1]
    assert voted(replies, llm, vote_on=lambda text: text[-1], **saving)[TALLY].tolist() == ["b 2", 0.6, 5, 1]
    (line,) = map(json.loads, saving["checkpoint"].read_text().splitlines()[1:])
    assert [each["count"] for each in line["samples"]] == [2, 1, 1, 1, 1]


def test_an_interrupt_keeps_only_whole_votes(tmp_path):
    def interrupt(state):
        if state.done >= 5:
            raise KeyboardInterrupt

    frame, options = pd.DataFrame({"n": range(60)}), {"samples": 7, "checkpoint": tmp_path / "rows"}
    llm = echoing(delay=0.002).llm()
    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        llm.map(frame, "row {{n}}", **options)
    finished = llm.last_map.dropna(subset="agreement")
    assert 5 <= len(finished) == llm.last_map.error.isna().sum() < 60
    assert (set(finished.voters), llm.stats.running, llm.stats.waiting) == ({7}, 0, 0)
    (llm := echoing().llm()).map(frame, "row {{n}}", **options)
    assert llm.stats.finished == 7 * (60 - len(finished))


def test_the_view_gives_the_votes_and_what_weakens_them():
    frame, config = pd.DataFrame({"replies": ["a|b|a|c~", "a|b|c|d"]}), nbkit.GenerationConfig(seed=0)
    (run := MapRun(client_of(reciting()), frame, "{{replies}}", config, voting=Voting(4))).run()
    view = run.view().ended("out")
    for fact in ("2/3", "1/4", "4 samples a row", "1 sample ran out of tokens", "In 1 row no two samples agree"):
        assert fact in view.text
        assert fact in view.html
