"""`Experiment.of`: which rows are paired, what is refused, and what the view says."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import nbkit
from nbkit import Experiment, StopReason
from nbkit.core.errors import InputError
from nbkit.results.display import draw
from tests.analysis.test_evaluate import MMLU, SAY, flat, parrot
from tests.support.hostile import HOSTILE
from tests.views.test_views import EXPORTED, Page

# "new" wins rows 0 to 8, and loses 18 and 19. Every reference is the same, so none can give a wrong pairing away.
FRAME = pd.DataFrame({"question": [f"q{at}" for at in range(20)], "answer": "y"})
OLD, NEW = FRAME.assign(output=list("n" * 9 + "y" * 11)), FRAME.assign(output=list("y" * 18 + "nn"))
SHUFFLED = NEW.sample(frac=1, random_state=0)


def of(old=OLD, new=NEW, on=None, **options):
    return Experiment.of({"old": nbkit.grade(old, **options), "new": nbkit.grade(new, **options)}, on=on)


def tally(experiment):
    return experiment.summary.loc["new", ["wins", "losses", "paired_rows"]].tolist()


def right(*counts, rows=100):
    """Runs that have their first `count` rows right."""
    frame = pd.DataFrame({"question": range(rows), "answer": [f"a{at}" for at in range(rows)]})
    outputs = [frame["answer"].where(frame.index < count, "x") for count in counts]
    return Experiment.of({name: nbkit.grade(frame.assign(output=x)) for name, x in zip("ABCDE", outputs, strict=False)})


def sentence(experiment):
    return draw(experiment).text.partition("\n")[0].replace("“", "").replace("”", "")


def test_the_summary_and_the_flips():
    experiment = of()
    summary, flips = experiment.summary, experiment.flips("new")
    assert " ".join(summary.columns[:9]) == "score low high delta delta_low delta_high wins losses p_value"
    assert list(summary.index) == list(experiment) == ["old", "new"]
    assert summary.loc["old", "delta":"p_value"].isna().all()
    assert summary.loc["new", ["score", "delta", "p_value"]].tolist() == pytest.approx([0.9, 0.35, 0.0654], abs=1e-4)
    assert list(flips.index) == [*range(9), 18, 19]
    assert flips.loc[19].tolist() == ["q19", ["y"], "y", "n", 1, 0, -1]
    assert experiment.to_frame()["run"].tolist() == ["old"] * 20 + ["new"] * 20
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(experiment)).summary, summary)


def test_several_runs_are_corrected_together():
    raw = [scipy.stats.binomtest(0, flips).pvalue for flips in (6, 20, 5)]
    summary = right(50, 56, 30, 55).summary[1:]
    assert summary["p_uncorrected"].tolist() == pytest.approx(raw)
    assert summary["p_value"].tolist() == pytest.approx([2 * raw[0], 3 * raw[1], raw[2]])
    assert summary["rows_needed"].isna().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(OLD, SHUFFLED, id="reordered"),
        pytest.param(OLD, SHUFFLED.reset_index(drop=True), id="reordered and reset"),
        pytest.param(OLD.set_axis([0, 1] * 10), SHUFFLED.set_axis([0, 1] * 10), id="an index that repeats"),
        pytest.param(OLD.set_index(["question", "answer"], drop=False), SHUFFLED, id="two levels"),
        pytest.param(OLD.drop(columns="question"), SHUFFLED.drop(columns="question"), id="only the index"),
        pytest.param(OLD.assign(question=["a", "b"] * 10), NEW.assign(question=["a", "b"] * 10)[::-1], id="few kinds"),
        pytest.param(OLD.assign(model="a", ms=range(20)), SHUFFLED.assign(model="b", ms=7), id="columns of the run"),
        pytest.param(OLD.astype("category"), SHUFFLED.astype(object).reset_index(drop=True), id="other dtypes"),
        pytest.param(OLD.replace("q3", "q4"), SHUFFLED.replace("q3", "q4").reset_index(drop=True), id="asked twice"),
        pytest.param(OLD.assign(answer=[["y", "z"]] * 20), NEW.assign(answer=[["z", "y"]] * 20), id="reference order"),
    ],
)
def test_the_same_rows_are_found(old, new):
    assert tally(of(old, new)) == [9, 2, 20]


def test_a_run_on_part_of_the_rows_is_compared_on_that_part():
    experiment = of(new=NEW[5:].reset_index(drop=True))
    assert tally(experiment) == [4, 2, 15]
    assert experiment.summary.loc["new", "delta"] == pytest.approx(2 / 15)
    assert "compared on the 15 rows that it and old both scored" in draw(experiment).text


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (OLD[:10], NEW[10:].reset_index(drop=True), "share no row: in row 0, question is 'q0' and 'q10'"),
        (OLD[:10], NEW[10:], "share no row"),
        (OLD[:1], NEW[1:2].reset_index(drop=True), "share no row"),
        (OLD.assign(reply=OLD["output"]), NEW.assign(reply=NEW["output"]), "the same question differ in reply"),
        (OLD, NEW.assign(answer=["y"] * 19 + ["n"]), r"references in 1 of 20 rows: row 19 has \['y'\] and \['n'\]"),
        (OLD.assign(question=["a", "b"] * 10), NEW.assign(question=["b", "a"] * 10), "cannot be matched"),
        (OLD[["answer", "output"]].set_axis([0] * 20), NEW[["answer", "output"]][1:].set_axis([0] * 19), "repeats"),
    ],
)
def test_rows_that_may_not_be_the_same_are_refused(old, new, cause):
    with pytest.raises(InputError, match=cause):
        of(old, new)


def test_on_pairs_rows_whose_inputs_differ():
    old, new = OLD.assign(passage=OLD["question"] + "?"), SHUFFLED.assign(passage=SHUFFLED["question"] + "!")
    with pytest.raises(InputError, match=r"the same question differ in passage.*on='question'"):
        of(old, new)
    assert tally(of(old, new, on="index")) == tally(of(old, new.reset_index(drop=True), on="question")) == [9, 2, 20]
    for on, cause in (("answer", "some values repeat"), ("questoin", "question"), (3, "on must be")):
        with pytest.raises(InputError, match=cause):
            of(old, new, on=on)


def test_runs_of_models_are_paired_by_what_their_templates_show():
    frame = pd.DataFrame({"sure": 0.9, "say": list("abcd"), "also": list("abzz"), "answer": list("azcd")})
    old = nbkit.evaluate(parrot(), frame, SAY)
    new = nbkit.evaluate(parrot(), frame[::-1].reset_index(drop=True), "{{sure}}|{{also}}|")
    assert Experiment.of({"old": old, "new": new}).flips()["say"].tolist() == ["c", "d"]
    likeliest = nbkit.evaluate(flat().llm(), MMLU, "{{question}}")
    written = nbkit.evaluate(
        flat().llm(), MMLU, "{{question}} {{choices}}", choices=["A", "B", "C", "D"], temperature=0
    )
    assert tally(Experiment.of({"old": likeliest, "new": written})) == [0, 0, 3]


def test_different_metrics_are_refused_or_else_pointed_out():
    with pytest.raises(InputError, match="different metrics, exact_match and contains"):
        Experiment.of({"old": nbkit.grade(OLD), "new": nbkit.grade(NEW, metric="contains")})
    runs = {"old": nbkit.grade(OLD, metric=lambda *_: 1), "new": nbkit.grade(OLD, metric=lambda *_: 0.5)}
    assert "In 20 rows, old and new gave the same answer and got different scores" in draw(Experiment.of(runs)).text


def test_bad_arguments():
    run = nbkit.grade(OLD)
    for runs, cause in (
        ({}, "a dict of"),
        ([run], "a dict of"),
        ({"a": OLD}, "an Evaluation"),
        ({1: run, "1": run}, "same name"),
    ):
        with pytest.raises(InputError, match=cause):
            Experiment.of(runs)
    with pytest.raises(KeyError, match="no run called 'neww'"):
        of()["neww"]
    for name in ("A", None):
        with pytest.raises(InputError, match="Name one of B, C"):
            right(1, 2, 3).flips(name)


@pytest.mark.parametrize(
    ("done", "paired", "said"), [(10, [9, 0, 10], "by 90.0 points on 10 rows"), (0, [0], "no other run")]
)
def test_an_interrupted_run_counts_as_far_as_it_got(done, paired, said):
    whole = nbkit.grade(NEW)
    rows = whole.to_frame().assign(score=lambda rows: rows["score"].where(rows.index < done))
    partial = replace(whole, _rows=rows, _shown={}, stop_reason=StopReason.USER)
    experiment = Experiment.of({"old": nbkit.grade(OLD), "new": partial})
    assert tally(experiment)[-len(paired) :] == paired
    assert said in sentence(experiment)
    assert f"new was interrupted after {done} of 20 rows" in draw(experiment).text
    assert len(experiment.plot().data) == bool(done)
    assert draw(Experiment.of({"new": partial, "old": nbkit.grade(OLD)})).html


@pytest.mark.parametrize(
    ("counts", "said"),
    [
        ([50], "A scores 50.0%, and is the only run."),
        ([50, 50], "B scores the same as A on each of 100 rows."),
        ([50, 56], "B is better than A, by 6.0 points on 100 rows."),
        ([50, 40], "B is worse than A, by 10.0 points on 100 rows."),
        ([50, 45], "B scores 5.0 points below A, but on 100 rows that may be chance: about 180 rows would settle it."),
        (
            [50, 56, 51],
            "No run is clearly better or worse than A; about 180 rows would settle B, the furthest from it.",
        ),
        ([50, 70, 30, 51, 80], "E and B are better than A; C is worse; D is not clearly different."),
    ],
)
def test_the_view_leads_with_the_finding(counts, said):
    experiment = right(*counts)
    assert sentence(experiment) == said
    assert Page(draw(experiment).html).text.startswith(said)


def test_groups_show_what_the_whole_hides():
    half = ["first"] * 10 + ["second"] * 10
    experiment = of(OLD.assign(half=half), SHUFFLED.assign(half=pd.Series(half)), by="half")
    table = experiment.by("half").loc["new"]
    assert table[["reference_score", "score", "delta"]].to_numpy() == pytest.approx(
        np.array([[0.1, 1, 0.9], [1, 0.8, -0.2]])
    )
    assert table["p_value"].tolist() == pytest.approx([2 * 2 / 2**9, 0.5])
    assert "10.0% → 100.0%" in draw(experiment).text


def test_the_plot_has_the_summarys_intervals():
    experiment = right(50, 70, 30)
    for trace, (_, row) in zip(experiment.plot().data, experiment.summary[1:].iterrows(), strict=True):
        ends = trace.x[0] - trace.error_x.arrayminus[0], trace.x[0] + trace.error_x.array[0]
        assert ends == pytest.approx((100 * row["delta_low"], 100 * row["delta_high"]))


@pytest.mark.parametrize("text", HOSTILE, ids=ascii)
def test_text_stays_text(text):
    frame = pd.DataFrame({"question": [text, "b"], text: [text, "b"], "answer": [text, "b"]}, index=[text, "b"])
    runs = {text: frame.assign(output=[text, "x"]), f"2{text}": frame.assign(output=["x", text])}
    experiment = Experiment.of({name: nbkit.grade(each, by=text) for name, each in runs.items()})
    for result in (experiment, experiment.plot(), experiment[text], experiment[text].confusion(by=text)):
        bundle = result._repr_mimebundle_()
        page = Page(bundle["text/html"])
        assert page.tags <= EXPORTED | {"details", "summary"}
        assert page.attributes <= {"class", "style", "title", "open"}
        assert "\x1b" not in bundle["text/plain"]


def test_the_view_of_many_runs_and_long_answers_is_small():
    frame = pd.DataFrame({"question": [f"{at} " * 500 for at in range(40)], "answer": "y"})
    runs = {f"run {n}": nbkit.grade(frame.assign(output=["y"] * n + ["no " * 500] * (40 - n))) for n in range(40)}
    assert len(draw(Experiment.of(runs)).html) < 400_000


def test_an_experiment_and_its_parts_reopen_whole(tmp_path):
    half = pd.Series(["first"] * 10 + [None] * 10)
    experiment = of(
        OLD.assign(half=half), SHUFFLED.assign(half=half), "question", by="half", metric=lambda a, b: a in b
    )
    for result in (experiment, experiment["new"], experiment["new"].confusion(by="half")):
        result.save(tmp_path / "result.json")
        result.save(tmp_path / "result.html")
        reopened = nbkit.open_result(tmp_path / "result.json")
        pd.testing.assert_frame_equal(reopened.to_frame(), result.to_frame())
        assert draw(reopened).html == draw(result).html
        assert draw(result).html in (tmp_path / "result.html").read_text()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda run: {"_rows": run.to_frame().drop(columns="score")}, "column called score"),
        (lambda run: {"_rows": run.to_frame().assign(score=2.0)}, "out of range"),
        (lambda run: {"_rows": run.to_frame()[:5]}, "different numbers of rows"),
        (lambda _: {"grouped_by": "gone"}, "grouped by is missing"),
        (lambda _: {"_guesses": {"y": []}}, "baseline does not fit"),
        (lambda _: {"metric": "anls"}, "different metrics"),
    ],
)
def test_a_file_whose_parts_do_not_fit_is_refused(tmp_path, damage, cause, monkeypatch):
    monkeypatch.setattr("nbkit.results.saving.shareable", lambda result: result)  # which would notice the damage
    run = nbkit.grade(OLD)
    Experiment(runs={"a": run, "b": replace(run, **damage(run))}).save(tmp_path / "result.json")
    with pytest.raises(InputError, match=cause):
        nbkit.open_result(tmp_path / "result.json")
