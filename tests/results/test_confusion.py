"""Baselines, groups and confusion matrices, against scikit-learn and SciPy."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import sklearn.dummy
import sklearn.metrics

import nbkit
from nbkit.core.errors import InputError
from nbkit.results.display import draw
from tests.analysis.test_evaluate import SAY, parrot, table
from tests.support.kernel import ROOT


def labelled(classes=4, rows=300):
    random = np.random.default_rng(classes)
    names = np.array([f"class {at}" for at in range(classes)])
    truth, noise = np.minimum(random.geometric(2 / classes, rows) - 1, classes - 1), random.integers(1, classes, rows)
    said = np.where((random.random(rows) < 0.6) & (truth > 0), truth, noise)  # the first class is never answered
    return pd.DataFrame({"topic": random.choice(["x", "y"], rows), "answer": names[truth], "output": names[said]})


def graded(answers, outputs="?", **options):
    return nbkit.grade(pd.DataFrame({"answer": answers, "output": outputs}), **options)


def same(said, references):
    return said in references


@pytest.mark.parametrize("metric", ["exact_match", same])
def test_baselines_are_a_dummy_classifiers(metric):
    frame = labelled().assign(answer=lambda frame: frame["answer"].where(frame.index % 5 > 0, "class 3"))
    frame["part"] = np.where(frame.index % 5 > 0, "most", "fifths")
    result = nbkit.grade(frame, metric=metric)

    def dummy(part):
        return sklearn.dummy.DummyClassifier().fit(part, part["answer"]).score(part, part["answer"])

    assert result.baseline == pytest.approx(dummy(frame))
    for name, part in frame.groupby("part"):
        right = int((part["answer"] == part["output"]).sum())
        interval = scipy.stats.binomtest(right, len(part)).proportion_ci(method="wilson")
        wanted = [len(part), right / len(part), *interval, dummy(part)]
        assert result.by("part").loc[name].tolist() == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("answers", "metric", "baseline"),
    [
        (["Yes", "yes.", "YES", "no", "no"], "exact_match", 3 / 5),
        (["Yes", "yes.", "YES", "no", "no"], same, 2 / 5),
        ([["US", "USA"], ["America", "USA"], ["Peru"] * 5], "exact_match", 2 / 3),
        (["New York", "New York", "York", "Rome"], "contains", 3 / 4),
        (["100", "100", "104", "200"], "relaxed_accuracy", 3 / 4),
        (["abcd", "abcd", "abcx", "zzzz"], "anls", 2.75 / 4),
        ([["red"] * 9 + ["pink"], ["red"] * 2 + ["tan"] * 7 + ["pink"]], "vqa_accuracy", 1.6 / 2),
        (["(B)", "b", "A", "C"], "multiple_choice", 2 / 4),
        (["a", "a", "b", None], "exact_match", 2 / 3),
        (["1", "1", "2"], lambda said, references: 1 - abs(len(said) - int(references[0])) / 4, 2.75 / 3),
        (["a", "a", "b"], lambda said, _: {"?": 1}[said], None),
        ([{"x": 1}, {"x": 1}], lambda *_: 1, None),
    ],
)
def test_the_baseline_is_under_the_same_metric(answers, metric, baseline):
    assert pickle.loads(pickle.dumps(graded(answers, metric=metric))).baseline == pytest.approx(baseline)


def test_a_metric_of_ones_own_is_not_taken_for_nbkits_of_that_name():
    def exact_match(*_):
        return 0.25

    assert graded(["a", "a", "b"], metric=exact_match).baseline == 0.25


def test_a_metric_of_ones_own_is_asked_about_the_groups_that_were_named():
    frame = pd.DataFrame({"answer": list("aaabcdde"), "output": "?", "g": list("xxxxyyyy")})
    assert nbkit.grade(frame, metric=same, by="g").by("g")["baseline"].tolist() == [0.75, 0.5]
    assert nbkit.grade(frame, metric=same).by("g")["baseline"].isna().tolist() == [False, True]


def test_the_view_says_when_a_score_is_no_better_than_the_baseline():
    answers = ["yes"] * 60 + ["no"] * 40
    assert "baseline (always “yes”) 60.0%" in draw(graded(answers, "yes")).text
    assert "no better than always answering “yes”" in draw(graded(answers, "yes")).html
    assert "not clearly better" in draw(graded(answers, ["yes"] * 97 + ["no"] * 3)).text
    assert "better" not in draw(graded(answers, answers)).text


def test_an_evaluation_that_the_release_pickled():
    old = pickle.loads((ROOT / "tests/data/0.1.0/evaluation.pickle").read_bytes())
    references = old.to_frame()["references"].str[0]
    assert old.baseline == references.value_counts().iloc[0] / len(references)
    assert old.confusion().matrix.to_numpy().trace() == old.score * old.scored_rows
    assert old.by(old.to_frame().columns[0])["rows"].sum() == old.scored_rows
    assert "scores the same" in draw(nbkit.Experiment.of({"a": old, "b": old})).text


@pytest.mark.parametrize("classes", [3, 40])
def test_confusion_is_scikit_learns(classes):
    frame = labelled(classes, 2000)
    result = nbkit.grade(frame)
    whole, grouped = result.confusion(), result.confusion(by="topic")
    labels = [f"class {at}" for at in range(classes)]
    parts = [(frame, whole.matrix, whole.to_frame())]
    parts += [(part, grouped.matrix.loc[name], grouped.to_frame().loc[name]) for name, part in frame.groupby("topic")]
    for part, matrix, figures in parts:
        both = part["answer"], part["output"]
        assert (matrix.loc[labels, labels] == sklearn.metrics.confusion_matrix(*both, labels=labels)).all(axis=None)
        theirs = sklearn.metrics.precision_recall_fscore_support(*both, labels=labels, zero_division=np.nan)
        np.testing.assert_allclose(figures.loc[labels, ["precision", "recall", "f1", "rows"]].T, theirs)
    macro = sklearn.metrics.f1_score(frame["answer"], frame["output"], average="macro")
    assert whole.macro_f1 == grouped.macro_f1 == pytest.approx(macro)
    assert f"macro F1 {macro:.1%}" in draw(grouped).text


@pytest.mark.parametrize(
    ("answers", "outputs", "metric", "cells"),
    [
        (
            ["cat", "Cat", "cat", "dog"],
            ["CAT.", "the dog", "fox", "dog"],
            "exact_match",
            "cat>cat cat>dog cat>fox dog>dog",
        ),
        (["cat", "cat", "dog"], ["It is a dog.", "A cat!", "x" * 30], "contains", "cat>cat cat>dog dog>(other)"),
        ([True, False, False], ["yes", "yes", "No"], "exact_match", "False>False False>True True>True"),
        (["A", "B", "B"], ["The answer is B", "(b)", ""], "multiple_choice", "A>B B>B B>(other)"),
        ([["a", "b"], ["b"], ["a"]], ["b", "b", "a"], "exact_match", "a>a b>b"),
        (["cat", "dog"], ["Cat", "dog"], same, "cat>(other) dog>dog"),
        ([10, 2, None], ["2.0", "2", "2"], "exact_match", "2>2 10>2"),
    ],
)
def test_answers_are_classed_as_the_metric_reads_them(answers, outputs, metric, cells):
    result = graded(answers, outputs, metric=metric)
    counts = result.confusion().matrix.stack()
    assert " ".join(map(">".join, counts[counts > 0].index)) == cells
    assert result.confusion().matrix.to_numpy().trace() == pytest.approx(result.score * result.scored_rows)


def test_rows_that_failed_and_options_named_by_their_text():
    result = nbkit.evaluate(parrot(), table((0.9, "a", "a"), (0.9, "!", "a")), SAY)
    assert result.confusion().matrix.to_dict("index") == {"a": {"a": 1, "(failed)": 1}}
    frame = pd.DataFrame({"choices": [["Rome", "Oslo"], ["Oslo", "Rome"]], "answer": ["B", "A"], "output": "Rome"})
    result = nbkit.grade(frame, metric="multiple_choice")
    assert result.confusion().matrix.to_numpy().tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("cells", "sizes"),
    [
        (["b", None, "a", "b"], [1, 2, 1]),
        ([1, "a", 1, 2.5], [2, 1, 1]),
        (pd.Categorical(list("llhl"), ["l", "m", "h"]), [3, 1]),
        (pd.cut([1, 2, 3, 9], 2), [3, 1]),
        (pd.to_datetime(["2020-01-02", "2020-01-01", None, None]), [1, 1, 2]),
        (pd.array([True, None, False, True]), [1, 2, 1]),
    ],
)
def test_any_plain_column_makes_groups(cells, sizes):
    frame = pd.DataFrame({"g": cells, "answer": list("aabb"), "output": "a"}, index=[0, 0, 1, 1])
    result = nbkit.grade(frame, by="g")
    assert sorted(result.by("g")["rows"]) == sorted(sizes)
    assert result.confusion(by="g").matrix.to_numpy().sum() == 4
    assert "By g" in draw(result).html
    assert draw(result.confusion(by="g")).html
    assert draw(nbkit.Experiment.of({"a": result, "b": result})).html


def test_what_cannot_be_grouped_or_classed_is_refused():
    result = nbkit.grade(pd.DataFrame({"topic": range(1001), "answer": range(1001), "output": "1"}))
    for call, cause in (
        (lambda: result.by("topc"), "no such column.*topic"),
        (lambda: result.by(["topic"]), "the name of a column"),
        (lambda: result.by("topic"), "1,001 different values"),
        (result.confusion, "too many to be classes"),
    ):
        with pytest.raises(InputError, match=cause):
            call()
