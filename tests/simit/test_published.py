"""nbkit against the method's authors' own package, `simit` 0.1.1, which `make test` puts in a folder of its own."""

import math
import sys
from importlib import import_module
from random import Random
from statistics import fmean
from types import SimpleNamespace

import pytest

import nbkit
from nbkit import metrics
from nbkit.simit import SIMIT, SIMITConfig
from nbkit.simit.tuning import RowAnswers, reachable_subsets
from tests.support.kernel import ROOT
from tests.support.seeing import circle, saved_model

pytestmark = [pytest.mark.heavy, pytest.mark.extras]
SHARED = ("epsilon", "A0", "A1", "B", "k_max", "use_aba", "t_low", "t_high")
RENAMED = {
    "use_filter": "use_df",
    "pass_score": "verify_threshold",
    "attempts": "attempts_per_slot",
    "repairs": "repair_retries",
    "rounds": "verify_rounds",
    "max_tokens": "answer_max_new_tokens",
}
DRAWS = 2000


@pytest.fixture(scope="module")
def theirs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(ROOT / ".venv/simit"), *sys.path])
        assert import_module("simit").__version__ == "0.1.1"
        names = ("config", "metrics", "tune", "skills", "pipeline.core", "backends.hf")
        return SimpleNamespace(**{name.split(".")[-1]: import_module(f"simit.{name}") for name in names})


def share(random):
    return random.choice([0, 1e-9, 0.001, 0.5, 0.999, 1]) if random.random() < 0.3 else random.random()


def configs(theirs, random):
    for _ in range(DRAWS):
        values = {name: share(random) for name in ("epsilon", "A0", "A1")}
        values["t_low"], values["t_high"] = sorted([share(random), share(random)])
        values |= {"B": share(random) * random.choice([1, 10]), "k_max": random.randint(0, 16)}
        values["use_aba"], filtered = random.random() < 0.9, random.random() < 0.9
        yield SIMITConfig(**values, use_filter=filtered), theirs.config.SIMITConfig(**values, use_df=filtered)


def around(*edges):
    return [near for edge in edges for near in (math.nextafter(edge, 0), edge, math.nextafter(edge, 1))]


def test_the_defaults_are_theirs(theirs):
    names, ours, published = {name: name for name in SHARED} | RENAMED, SIMITConfig(), theirs.config.SIMITConfig()
    assert [getattr(ours, name) for name in names] == [getattr(published, name) for name in names.values()]


def test_thresholds_budget_and_band_are_theirs_to_the_last_bit(theirs):
    for ours, published in configs(theirs, random := Random(0)):
        assert ours.thresholds() == published.thresholds()
        for p0 in [None, share(random), *around(0, 1, *published.thresholds().values())]:
            assert ours.budget(p0) == published.budget(p0)
        for c in [None, math.nan, share(random), *around(ours.t_low, ours.t_high)]:
            assert ours.in_band(c) == published.replace(use_df=True).in_band(c)


def test_tuning_looks_up_the_same_examples(theirs):
    for ours, published in configs(theirs, random := Random(1)):
        p0, confidences = share(random), [share(random) for _ in range(random.randint(0, min(ours.k_max, 6)))]
        entry = SimpleNamespace(
            zero_shot=SimpleNamespace(confidence=p0), candidates=[SimpleNamespace(confidence=c) for c in confidences]
        )
        assert RowAnswers(p0, confidences, {}).subset(ours) == theirs.tune.select(published, entry)
        assert set(reachable_subsets(confidences)) == theirs.tune.reachable_subsets(entry, [ours.k_max])


def test_a_model_s_confidences_are_theirs(theirs, tmp_path):
    backend = theirs.hf.HFBackend(*saved_model("gemma3", tmp_path))
    pipeline = theirs.core.Pipeline(backend, theirs.skills.default_skills(), theirs.config.SIMITConfig(), pool=object())
    picture, question = circle("red"), "one two three"
    try:
        first = pipeline.runtime.run(pipeline.zero_shot(picture, question, 6))
        c = pipeline.runtime.run(pipeline.confidence(picture, question, " sun set"))
    finally:
        backend.close()
        pipeline.runtime.close()
    with nbkit.load(tmp_path, backend="transformers", dtype="float32") as vlm:
        result = SIMIT(vlm, SIMITConfig(k_max=0, max_tokens=6)).answer(picture, question)
        assert result.p0 == pytest.approx(first.confidence, rel=1e-4)
        assert vlm.score(" sun set", prompt=[picture, question]).confidence == pytest.approx(c, rel=1e-4)


def spoken(random):
    """An ordinary short answer. No word of these is part of another."""
    words = " ".join(random.choices(["red", "cat", "café", "two", "2", "7", "yes"], k=random.choice([1, 1, 2])))
    text = random.choice(["", "the ", "a "]) + words + random.choice(["", ".", "!"])
    return random.choice([str.lower, str.upper, str.capitalize, " {}\n".format])(text)


def number(random):
    return random.choice([f"{random.uniform(-110, 110):.1f}", str(random.randint(94, 106)), "100", "-100", "1e2"])


def typed(random):
    return "".join(random.choices("abAB1 ", k=random.randint(0, 7)))


@pytest.mark.parametrize(
    ("name", "answer", "most"),
    [("exact_match", spoken, 3), ("contains", spoken, 3), ("vqa_accuracy", spoken, 1), ("relaxed_accuracy", number, 3)],
)
def test_ordinary_answers_score_the_same(theirs, name, answer, most):
    random = Random(2)
    cases = [(answer(random), [answer(random) for _ in range(random.randint(1, most))]) for _ in range(DRAWS)]
    scores = [getattr(metrics, name)(*case) for case in cases]
    assert scores == [getattr(theirs.metrics, name)(*case) for case in cases]
    assert 0.02 < fmean(scores) < 0.9


def test_an_opening_letter_scores_the_same(theirs):
    for form in ("{}", "{}.", "({})", "**{}**", "{}. Paris", "Answer: {}", "The answer is {}."):
        for said in "ABCDEFGHIJ":
            case = form.format(said), ["B", "i"]
            assert metrics.multiple_choice(*case) == theirs.metrics.multiple_choice(*case) == (said in "BI")


def test_vqa_accuracy_is_theirs_averaged_over_leaving_one_out(theirs):
    random = Random(3)
    for _ in range(DRAWS // 4):
        said, *given = (spoken(random) for _ in range(random.randint(4, 11)))
        each = [theirs.metrics.vqa_accuracy(said, given[:at] + given[at + 1 :]) for at in range(len(given))]
        assert metrics.vqa_accuracy(said, given) == pytest.approx(fmean(each))


def test_anls_is_theirs_except_at_exactly_a_half(theirs):
    random = Random(4)
    for _ in range(DRAWS):
        case = typed(random), [typed(random), typed(random)]
        score = metrics.anls(*case)
        assert theirs.metrics.anls(*case) == pytest.approx(0 if score == 0.5 else score)


@pytest.mark.parametrize(
    ("name", "prediction", "references", "ours", "published"),
    [
        ("exact_match", "-5", ["5"], 0, 1),
        ("exact_match", "", ["A"], 0, 1),
        ("exact_match", "t shirt", ["t-shirt"], 0, 1),
        ("exact_match", "none", ["0"], 0, 1),
        ("exact_match", "1,000", ["1000"], 1, 0),
        ("contains", "I do not know", ["no"], 0, 1),
        ("contains", "15", ["5"], 0, 1),
        ("vqa_accuracy", "red", ["red"] * 3 + ["pink"] * 7, 0.9, 1),
        ("vqa_accuracy", "dont", ["don't"], 1, 0),
        ("anls", "1234", ["1299"], 0.5, 0),
        ("relaxed_accuracy", "50%", ["0.5"], 1, 0),
        ("relaxed_accuracy", "50%", ["50"], 0, 1),
        ("relaxed_accuracy", "Yes.", ["Yes"], 0, 1),
        ("relaxed_accuracy", "1,000", ["1000"], 0, 1),
        ("multiple_choice", "I think the answer is B", ["B"], 1, 0),
        ("multiple_choice", "Cannot tell", ["C"], 0, 1),
    ],
)
def test_the_differences_that_the_manual_lists(theirs, name, prediction, references, ours, published):
    assert [getattr(each, name)(prediction, references) for each in (metrics, theirs.metrics)] == [ours, published]
