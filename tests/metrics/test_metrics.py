"""The answer metrics. Expected values are worked out from each published rule."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbkit import NbkitError, metrics
from nbkit.metrics.lookup import metric_named

FREE_TEXT = [name for name in metrics.__all__ if name != "multiple_choice"]


@pytest.mark.parametrize(
    ("prediction", "references", "score"),
    [
        ("The two.", [2], 1),
        ("-5", [5], 0),
        ("C++", ["C#"], 0),
        ("", ["A"], 0),
        ("A", ["A"], 1),
        ("the", ["A"], 0),
        ("vitamin", ["vitamin A"], 0),
        (".5", [5], 0),
        ("5%", [5], 0),
        ("−5.", [-5], 1),
        ("?", ["!"], 0),
        ('  **The "Eiffel\nTower"**!', ["Louvre", "eiffel tower"], 1),
        ("- Paris", "paris", 1),
        ("STRASSE", "Straße", 1),
        ("cafe\u0301", "café", 1),
        ("Twenty-one", 21, 1),
        ("seventeen", 17, 1),
        ("two thousand three hundred and sixty five", 2365, 1),
        ("one two", 3, 0),
        ("It is Paris", "Paris", 0),
    ],
)
def test_exact_match(prediction, references, score):
    assert metrics.exact_match(prediction, references) == score


@pytest.mark.parametrize(
    ("prediction", "references", "score"),
    [
        ("I do not know", ["no"], 0),
        ("15", [5], 0),
        ("A", ["A"], 1),
        ("It is a cat", ["A"], 0),
        ("Take vitamin A daily", ["vitamin a"], 1),
        ("There are five, I think.", [5], 1),
        ("Either -5, 2.5, 5.2 or 5,000", [5], 0),
        ("It was -5 outside", [-5], 1),
        ("pages 3-5", [5], 1),
        ("one hundred", [1], 0),
        ("I write C++ and C#", ["C"], 0),
        ("I write C++ daily", ["c++"], 1),
        ("I can't", ["can"], 0),
        ("It is an Eiffel Tower (a model).", ["Louvre", "The Eiffel tower"], 1),
        ("首都是北京。", ["北京"], 1),
        ("anything, really", [""], 0),
    ],
)
def test_contains(prediction, references, score):
    assert metrics.contains(prediction, references) == score


@pytest.mark.parametrize(("matches", "score"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_counts_agreeing_answers(matches, score):
    assert metrics.vqa_accuracy("cat", ["cat"] * matches + ["dog"] * (10 - matches)) == score


@given(st.lists(st.sampled_from(["cat", "dog"]), min_size=2, max_size=12))
def test_vqa_accuracy_leaves_out_each_answer_in_turn(answers):
    each = [min(1, (answers[:at] + answers[at + 1 :]).count("cat") / 3) for at in range(len(answers))]
    assert metrics.vqa_accuracy("cat", answers) == pytest.approx(np.mean(each))


@pytest.mark.parametrize("copies", [1, 10])
@pytest.mark.parametrize(
    ("prediction", "reference", "score"),
    [
        ("1,000", "1000", 1),
        ("dont walk", "don't walk", 1),
        ("couldnt've", "couldn't've", 1),
        ("The Two.", "2", 1),
        ("none", "0", 1),
        ("t-shirt", "t shirt", 1),
        ("2.5", "25", 0),
        ("eleven", "11", 0),
        ("were", "we're", 0),
        ("", "A", 0),
    ],
)
def test_vqa_accuracy_always_normalizes(prediction, reference, score, copies):
    assert metrics.vqa_accuracy(prediction, [reference] * copies) == score


@pytest.mark.parametrize(
    ("prediction", "references", "score"),
    [
        ("lisben", ["Lisbon", "Porto"], 0.8333),
        ("1234", [1299], 0.5),
        ("12345", [12999], 0),
        (" NEW \n york", ["New York"], 1),
        ("kitten", ["sitting"], 4 / 7),
        ("", ["x"], 0),
    ],
)
def test_anls(prediction, references, score):
    assert metrics.anls(prediction, references) == pytest.approx(score, abs=5e-5)


@pytest.mark.parametrize(
    ("prediction", "references", "score"),
    [
        ("105", [100], 1),
        ("106", [100], 0),
        ("50%", [0.5], 1),
        ("50%", [50], 0),
        ("-96", [7, -100], 1),
        ("100", [95], 0),
        (" YES\n", ["Yes"], 1),
        ("Yes.", ["Yes"], 0),
        ("0", [0.0], 1),
        ("0.0", ["0"], 0),
        ("1,000", [1000], 0),
    ],
)
def test_relaxed_accuracy(prediction, references, score):
    assert metrics.relaxed_accuracy(prediction, references) == score


@pytest.mark.parametrize(
    ("prediction", "references", "score"),
    [("I think the answer is B", ["B"], 1), ("Cannot tell", ["C"], 0), ("B", ["(B)"], 1), ("B", ["a", "c"], 0)],
)
def test_multiple_choice(prediction, references, score):
    assert metrics.multiple_choice(prediction, references) == score


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        (" b.", "B"),
        ("I", "I"),
        ("**C**", "C"),
        ("So we get $\\boxed{\\text{D}}$.", "D"),
        ("B. Vitamin C", "B"),
        ("(c) Paris", "C"),
        ("Answer: a", "A"),
        ("Answer: A cat", None),
        ("The answer is A because B is too small.", "A"),
        ("B, because A is too small.", "B"),
        ("A since B is too small.", "A"),
        ("The answer is A. No, wait: the answer is (C).", "C"),
        ("A. is wrong.\nB. fits.\nThe correct option is B", "B"),
        ("B\n\nQuestion: And the next?\nAnswer: C", "B"),
        ("A is right", "A"),
        ("I would pick D, I think", "D"),
        ("A good guess is C", "C"),
        ("The answer is a dog", None),
        ("The answer is A or B", None),
        ("A. Paris\nB. Rome", None),
        ("I don't know. I'm sorry.", None),
        ("A T-shirt from Washington, D.C.", None),
        ("N/A", None),
        ("", None),
    ],
)
def test_the_letter_meant(text, letter):
    assert metrics._letter(text) == letter


@pytest.mark.parametrize("name", FREE_TEXT)
def test_references_come_as_tables_hold_them(name):
    for references in ("12", 12, 12.0, np.float32(12), np.array([12]), {"12"}, pd.Series([12, None]), [pd.NA, "12"]):
        assert metric_named(name)("12", references) == 1


@given(st.sampled_from(FREE_TEXT), st.text(), st.lists(st.text(), min_size=1, max_size=3))
def test_any_text_gets_a_score_from_0_to_1(name, prediction, references):
    score = metric_named(name)(prediction, references)
    assert type(score) is float
    assert 0 <= score <= 1


@given(st.sampled_from(["exact_match", "contains", "vqa_accuracy", "anls"]), st.text("aA the-.,5+'one"))
def test_an_answer_matches_itself(name, text):
    assert metric_named(name)(text, text) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.anls("x", []), "no reference"),
        (lambda: metrics.contains("nan", float("nan")), "no reference"),
        (lambda: metrics.exact_match(None, "None"), "prediction must be a string or a number"),
        (lambda: metrics.vqa_accuracy("x", [{"answer": "x"}]), "reference must be a string or a number"),
        (lambda: metrics.multiple_choice("B", 1), "option letter"),
        (lambda: metric_named("exact"), "exact_match"),
        (lambda: metric_named(3), "metric must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(NbkitError, match=message):
        call()


def test_a_function_is_its_own_metric():
    assert metric_named(max) is max
