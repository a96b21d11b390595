"""`grade`: the score of answers that are in the table already."""

import io

import pandas as pd
import polars as pl
import pytest

import nbkit
from nbkit import NbkitError
from tests.support.echo import echoing

SHEET = pd.DataFrame(
    {
        "Question": ["q1", "q2", "q3", "q4"],
        "Output": ["paris.", "4", None, "Bern"],
        "Answer": ["Paris", 4, "Oslo", None],
    },
    index=list("wxyz"),
)


def test_a_missing_prediction_scores_0_and_a_missing_reference_is_left_out():
    result = nbkit.grade(SHEET)
    assert result.to_frame()["score"].fillna(-1).to_dict() == {"w": 1, "x": 1, "y": 0, "z": -1}
    assert (result.score, result.errors, result.model, result.time_s) == (2 / 3, 2, None, None)
    assert "q3" in result._repr_mimebundle_()["text/html"]


@pytest.mark.parametrize("stored", [False, True])
def test_maps_frame_scores_as_evaluate_would(stored):
    llm, rows = echoing().llm(), pd.DataFrame({"say": ["a", "b", "!", "long"], "answer": ["a", "c", "d", "long"]})
    whole, joined = (
        nbkit.evaluate(llm, rows, "{{say}}", max_tokens=3),
        rows.join(llm.map(rows, "{{say}}", max_tokens=3)),
    )
    graded = nbkit.grade(pd.read_csv(io.StringIO(joined.to_csv(index=False))) if stored else joined)
    columns = ["output", "score", "confidence", "generated_tokens", "error"]
    pd.testing.assert_frame_equal(graded.to_frame()[columns], whole.to_frame()[columns])
    assert (graded.score, graded.truncated, graded.errors) == (0.25, 1, 1)
    assert nbkit.Experiment.of({"run": whole, "graded": graded}).summary["paired_rows"].iloc[1] == 4


def test_an_evaluations_own_frame_is_graded_by_another_metric():
    rows = pd.DataFrame({"say": ["it is a", "b"], "answer": [["a", "x"], ["b"]]})
    strict = nbkit.evaluate(echoing().llm(), rows, "{{say}}")
    assert (strict.score, nbkit.grade(strict.to_frame(), answers="references", metric="contains").score) == (0.5, 1)


def test_a_column_called_error_alone_is_the_users_own():
    assert nbkit.grade([{"output": "a", "answer": "a", "error": "a typo in the question"}]).score == 1


def test_numbers_truth_values_and_lists_are_read_as_text():
    assert nbkit.grade(pd.DataFrame({"output": [1.0, None, 0.0], "answer": [1, 1, 0]})).score == 2 / 3
    assert nbkit.grade(pl.DataFrame({"output": [True, False], "answer": [True, True]})).score == 0.5
    seen = []
    nbkit.grade([{"output": {"é": [1]}, "answer": "x"}], metric=lambda answer, _: seen.append(answer) or 0)
    assert seen[0] == '{"é": [1]}'


def test_a_multiple_choice_answer_may_be_a_letter_or_the_options_text():
    rows = pd.DataFrame({"choices": [["trout", "whale"]] * 3, "answer": "B", "output": ["(B)", "whale", "trout"]})
    assert nbkit.grade(rows).to_frame()["score"].tolist() == [1, 1, 0]


def test_several_columns_are_an_experiment():
    rows = pd.DataFrame({"answer": list("abc"), "old": list("axx"), "new": list("abx"), "part": list("ppq")})
    experiment = nbkit.grade(rows, predictions=["old", "new"], by="Part")
    assert experiment.summary["score"].tolist() == [1 / 3, 2 / 3]
    assert experiment["new"].grouped_by == "part"
    assert list(nbkit.grade(rows, predictions={"after": "new", "before": "old"})) == ["after", "before"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"predictions": "outptu"}, "Did you mean Output"),
        ({"predictions": "answer"}, "both name the column"),
        ({"predictions": []}, "one or more columns"),
        ({"predictions": SHEET["Output"]}, "Name the column with predictions="),
        ({"by": "output"}, "other than the predictions"),
        ({"metric": lambda *_: 2}, "Every row failed"),
    ],
)
def test_a_mistake_names_its_cure(options, message):
    with pytest.raises(NbkitError, match=message):
        nbkit.grade(SHEET, **options)


def test_predictions_are_never_taken_for_options():
    rows = pd.DataFrame({"A": list("BBA"), "B": list("ABB"), "answer": list("ABB")})
    assert nbkit.grade(rows, predictions=("A", "B")).summary["score"].tolist() == [1 / 3, 1]


@pytest.mark.parametrize(("output", "answer"), [("flag", "digit"), ("digit", "flag")])
def test_true_and_false_match_1_and_0(output, answer):
    rows = pd.DataFrame({"flag": [True, False, True, False], "digit": [1, 0, 1, 1]})
    assert nbkit.grade(rows, predictions=output, answers=answer).to_frame()["score"].tolist() == [1, 1, 1, 0]


def test_a_prediction_that_repeats_an_accountants_negative_is_right():
    rows = pd.DataFrame({"answer": ["(40)", "(40)", "(40)", "7"], "output": ["(40)", "-40", "40", "7"]})
    assert nbkit.grade(rows).to_frame()["score"].tolist() == [1, 1, 0, 1]


def test_groups_are_found_in_the_index_and_in_any_case_and_lookalikes_are_pointed_out():
    rows = pd.DataFrame({"Topic ": ["art", "Art ", "maps"], "answer": "a", "old": "b", "new": "a"})
    for frame, by in ((rows, "topic"), (rows.set_index("Topic "), "Topic ")):
        experiment = nbkit.grade(frame, predictions=["old", "new"], by=by)
        assert experiment["new"].by("topic")["rows"].to_dict() == {"Art ": 1, "art": 1, "maps": 1}
        for result in (experiment, experiment["new"]):
            assert "'Art ' and 'art' are separate groups" in result._repr_mimebundle_()["text/plain"]
