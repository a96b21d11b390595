"""`samples=N` in `evaluate`."""

import pandas as pd
import pytest

import nbkit
from nbkit import NbkitError
from nbkit.analysis.evaluate.voting import last_number
from tests.support.reciting import reciting
from tests.support.scripted import hashing

SUMS = "It is 7|So 3 + 9 = 12.|Twelve, I think|no idea"
OPTIONS = {"A": "trout", "B": "whale", "C": "crow"}


def evaluated(replies, answer, template="{{replies}}", columns=(), llm=None, **options):
    frame = pd.DataFrame([{"replies": replies, "answer": answer, **dict(columns)}])
    return nbkit.evaluate(llm or reciting(), frame, template, samples=replies.count("|") + 1, seed=0, **options)


@pytest.mark.parametrize(
    ("replies", "answer", "options", "rule", "expected"),
    [
        (SUMS, 12, {"metric": "contains"}, "last number", ["So 3 + 9 = 12.", 1, 2 / 3]),
        (SUMS, 7, {"metric": "contains"}, "last number", ["So 3 + 9 = 12.", 0, 2 / 3]),
        (
            SUMS,
            "#### 12",
            {"metric": lambda said, right: right[0][-2:] in said},
            "last number",
            ["So 3 + 9 = 12.", 1, 2 / 3],
        ),
        (SUMS, 7, {"metric": "contains", "vote_on": lambda text: "i" in text}, "vote_on", ["It is 7", 1, 0.75]),
        ("It is 7|So 7|12|twelve", 12, {}, "whole answers", ["12", 1, 0.5]),
        ("Oslo|It is Rome|Rome it is", "Rome", {"metric": "contains"}, "whole answers", ["Oslo", 0, 1 / 3]),
        ("hm|hm|A|(B)|The answer is B.", "B", {"metric": "multiple_choice"}, "option", ["(B)", 1, 2 / 3]),
        ("A|whale|B.", "B", {"template": "{{replies}}\n{{A}}", "columns": OPTIONS}, "option", ["whale", 1, 2 / 3]),
    ],
)
def test_samples_vote_on_their_answer_and_not_on_being_right(replies, answer, options, rule, expected):
    result = evaluated(replies, answer, **options)
    assert result.to_frame()[["output", "score", "agreement"]].values.tolist() == [expected]
    assert rule in result.notes[0]
    assert f"{expected[2]:.1%}" in result._repr_mimebundle_()["text/html"]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("It costs $1,200.50.", "1200.5"),
        ("72, the only one", "72"),
        ("seventy-two", "72"),
        ("10-3", "3"),
        ("x = \N{MINUS SIGN}3.0", "-3"),
        ("It is 3/4 of H2O", "3/4"),
        ("none", None),
    ],
)
def test_the_last_number(text, number):
    assert last_number(text) == number


def test_a_vote_is_not_greedy_and_a_seed_repeats_it():
    frame, llm = pd.DataFrame({"q": ["one", "two"], "answer": "a"}), hashing(n_sequences=4).llm()
    first, again = (nbkit.evaluate(llm, frame, "{{q}}", samples=9, max_tokens=1, seed=5) for _ in range(2))
    pd.testing.assert_frame_equal(first.to_frame(), again.to_frame())
    assert (first.samples, first.to_frame().agreement.max() < 1) == (9, True)


def test_another_metric_votes_again_on_the_saved_samples(tmp_path):
    whole = evaluated(SUMS, 12, checkpoint=(path := tmp_path / "rows"))
    saved = path.read_bytes()
    assert (whole.score, evaluated(SUMS, 12, metric="contains", checkpoint=path).score) == (0, 1)
    assert path.read_bytes() == saved


def test_log_likelihood_takes_no_samples():
    with pytest.raises(NbkitError, match=r"takes no samples\. To generate the answers instead"):
        evaluated("Which|one?", "B", columns=OPTIONS, llm=hashing().llm())
