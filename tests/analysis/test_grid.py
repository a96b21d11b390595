"""`evaluate` over dicts of models and prompts."""

import gc
import json
import pickle
import re
import subprocess
import sys
import time
import warnings
import weakref

import pandas as pd
import pytest

import nbkit
from nbkit import Evaluation, Experiment, NbkitError
from nbkit.core import progress
from nbkit.models.base import client_of, open_models
from tests.support.echo import echoing
from tests.support.kernel import ROOT
from tests.support.scripted import hashing

ROWS = pd.DataFrame({"word": list("abcdef"), "twin": list("abcxyz"), "answer": list("abcdef"), "part": list("ppqqrr")})
PROMPTS = {"right": "{{word}}", "half": "{{twin}}"}
KILLED = """
import sys, nbkit
from tests.analysis.test_grid import killed_grid
killed_grid(sys.argv[1], 0.004)
"""


def killed_grid(path, delay=0):
    llm, rows = echoing(delay=delay).llm(), pd.DataFrame({"answer": [f"row {n}" for n in range(60)]})
    prompts = {"plain": "{{answer}}", "long": "{{answer}} too", "short": "{{answer[0]}}"}
    return nbkit.evaluate(llm, rows, prompts, checkpoint=path), llm


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines(True)[1:] if line.endswith(b"\n")]


def test_each_model_runs_each_prompt_as_it_would_alone():
    models = {"echo": echoing().llm(), "noise": hashing().llm()}
    experiment = nbkit.evaluate(models, ROWS, PROMPTS, max_tokens=1)
    assert list(experiment) == ["echo / right", "echo / half", "noise / right", "noise / half"]
    assert experiment is Experiment.last
    for name, run in experiment.runs.items():
        model, prompt = name.split(" / ")
        alone = nbkit.evaluate(models[model], ROWS, PROMPTS[prompt], max_tokens=1)
        assert run.to_frame().equals(alone.to_frame())
        assert (run.prompt, run.config.max_tokens) == (PROMPTS[prompt], 1)
    assert experiment.summary.loc["echo / half", ["delta", "wins", "losses"]].tolist() == [-0.5, 0, 3]


def test_runs_are_named_by_whichever_came_in_a_dict():
    llm = echoing().llm()
    assert list(nbkit.evaluate(llm, ROWS, PROMPTS)) == ["right", "half"]
    assert list(nbkit.evaluate({4: llm}, ROWS, "{{word}}")) == ["4"]
    chat = [{"role": "user", "content": "{{word}}"}]
    with pytest.raises(NbkitError, match="a dict of them"):
        nbkit.evaluate(llm, ROWS, list(PROMPTS.values()))
    with pytest.raises(NbkitError, match="messages in a list"):
        nbkit.evaluate(llm, ROWS, chat[0])


def test_the_view_says_that_a_prompt_is_mistyped_and_how_the_answers_were_read():
    rows = ROWS.assign(answer=True)
    shown = nbkit.evaluate(echoing().llm(), rows, {"right": "{{word}}", "single": "{word}"})._repr_mimebundle_()
    assert re.search(r"single: .*{{word}}", shown["text/plain"])
    assert "read as true or false" in shown["text/plain"]


def test_a_reopened_experiment_keeps_its_pairs_in_a_pickle(tmp_path):
    rows, llm = ROWS.assign(word=list("aabbcc"), answer=list("aabbcc")), echoing().llm()
    runs = {"all": rows, "some": rows[::-1].reset_index(drop=True)[:5]}
    Experiment.of({name: nbkit.evaluate(llm, each, "{{part}}") for name, each in runs.items()}).save(
        tmp_path / "a.json"
    )
    reopened = pickle.loads(pickle.dumps(nbkit.open_result(tmp_path / "a.json")))
    assert reopened.summary.loc["some", "paired_rows"] == 5


def test_progress_names_the_run():
    labels, llm = [], echoing().llm()
    with progress.listening(lambda state: labels.append(state.label.partition(":")[0])):
        nbkit.evaluate(llm, ROWS, PROMPTS)
    assert list(dict.fromkeys(labels)) == ["right, run 1 of 2", "half, run 2 of 2"]


@pytest.mark.parametrize(
    ("others", "prompts", "options", "message"),
    [
        ({}, {"typo": "{{wrod}}"}, {}, "typo: {{wrod}} names no column. Did you mean word"),
        ({"gone": "./no/such/model"}, {}, {}, "gone: There is no file or folder"),
        ({"odd": ("a/b", "c/d")}, {}, {}, "name them in a dict"),
        ({"odd": 3}, {}, {}, "odd: The model must be"),
        ({"odd": ("a/b", {"quantt": "q4_0"})}, {}, {}, "odd: .*Did you mean quant"),
        ({"": "a/b"}, {}, {}, "a name of its own"),
        ({}, {1: "a", "1": "b"}, {}, "a name of its own"),
        ({}, dict.fromkeys(range(100), "{{word}}"), {}, "The limit is 100 runs"),
        ({}, {}, {"by": "prat"}, "Did you mean part"),
        ({}, {}, {"checkpoint": 3}, "the path of a file"),
    ],
)
def test_a_mistake_in_a_later_run_is_refused_before_the_first(others, prompts, options, message):
    llm = echoing().llm()
    with pytest.raises(NbkitError, match=message):
        nbkit.evaluate({"first": llm, **others}, ROWS, {**PROMPTS, **prompts}, **options)
    assert llm.stats.finished == 0


def test_a_closed_model_is_refused_before_the_first_run():
    llm, closed = echoing().llm(), echoing().llm()
    closed.close()
    with pytest.raises(NbkitError, match=r"second: .*closed"):
        nbkit.evaluate({"first": llm, "second": closed}, ROWS, "{{word}}")
    assert llm.stats.finished == 0


def test_prompts_that_would_be_scored_differently_are_refused():
    rows = pd.DataFrame({"q": ["1", "2"], "a": ["x", "y"], "b": ["z", "w"], "answer": ["x", "w"]})
    with pytest.raises(NbkitError, match="bare and shown would be scored differently"):
        nbkit.evaluate(echoing().llm(), rows, {"bare": "{{q}}", "shown": "{{q}} {{a}} {{b}}"})


def test_a_run_that_fails_keeps_those_before_it():
    with pytest.raises(NbkitError, match="broken: Every row failed"):
        nbkit.evaluate(echoing().llm(), ROWS, {"right": "{{word}}", "broken": "!{{word}}", "half": "{{twin}}"})
    assert Experiment.last["right"].score == 1
    assert Experiment.last.notes == ("Not started: half.",)


def test_an_interrupt_keeps_the_finished_runs_and_rows():
    def interrupt(state):
        if state.label.startswith("half") and state.done:
            raise KeyboardInterrupt

    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        nbkit.evaluate(echoing(n_sequences=1, delay=0.02).llm(), ROWS, {**PROMPTS, "third": "{{part}}"})
    assert [run.stop_reason for run in Experiment.last.runs.values()] == ["completed", "user"]
    assert 0 < Experiment.last["half"].scored_rows < 6
    assert Experiment.last["half"] is Evaluation.last


def test_a_killed_experiment_resumes_and_repeats_no_finished_row(tmp_path):
    path = tmp_path / "grid.jsonl"
    with subprocess.Popen([sys.executable, "-B", "-c", KILLED, path], cwd=ROOT) as process:
        while process.poll() is None and not (path.exists() and len(lines(path)) > 70):
            time.sleep(0.005)
        process.kill()
    saved = lines(path)
    assert 70 < len(saved) < 180
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        experiment, llm = killed_grid(path)
    assert llm.stats.finished == 180 - len(saved)
    assert lines(path)[: len(saved)] == saved
    assert experiment.summary["score"].tolist() == [1, 0, 0]
    rows = nbkit.open_result(path)
    assert rows["run"].value_counts().to_dict() == {"plain": 60, "long": 60, "short": 60}
    # A resumed run has not become faster.
    assert experiment["plain"].time_s == pytest.approx(sum(line["time_s"] for line in saved[:60]))


def test_a_checkpoint_redoes_only_the_run_that_changed_and_says_why(tmp_path):
    llm, path = echoing().llm(), tmp_path / "grid.jsonl"
    nbkit.evaluate(llm, ROWS, "{{word}}", checkpoint=path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        nbkit.evaluate(llm, ROWS, {"right": "{{word}}", "other": "{{twin}}?"}, checkpoint=path)
    assert llm.stats.finished == 12
    with pytest.warns(UserWarning, match="6 rows of other, and none is reused: .* the prompts changed"):
        nbkit.evaluate(llm, ROWS, {"renamed": "{{word}}", "other": "{{twin}}."}, checkpoint=path)
    assert llm.stats.finished == 18


def test_equal_runs_are_samples_of_their_own_with_a_checkpoint_too(tmp_path):
    llm, options = hashing().llm(), {"temperature": 5, "max_tokens": 8, "checkpoint": tmp_path / "grid.jsonl"}
    first, again = (nbkit.evaluate({"a": llm, "b": llm}, ROWS, "{{word}}", **options) for _ in range(2))
    assert llm.stats.finished == 12
    assert first["a"].to_frame()["output"].tolist() != first["b"].to_frame()["output"].tolist()
    assert first.to_frame().equals(again.to_frame())


def test_a_checkpoint_that_cannot_be_used_is_left_and_refused_first(tmp_path):
    (path := tmp_path / "notes.jsonl").write_text("my notes\n")
    with pytest.raises(NbkitError, match="is not a checkpoint"):
        nbkit.evaluate({"a": tmp_path}, ROWS, PROMPTS, checkpoint=path)
    assert path.read_text() == "my notes\n"


@pytest.mark.heavy
def test_sources_are_loaded_one_at_a_time_and_closed(tmp_path):
    from tests.support.reference import SMOL

    before, most = {*open_models()}, []
    models = {"full": SMOL, "q8": (SMOL, {"backend": "llama_cpp", "quant": "q8_0"})}
    rows = pd.DataFrame({"country": ["France", "Italy"], "answer": ["Paris", "Rome"]})
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "The capital of {{country}}?"}]
    with progress.listening(lambda _: most.append(len({*open_models()} - before))):
        experiment = nbkit.evaluate(models, rows, {"chat": chat}, metric="contains", max_tokens=10)
    assert (max(most), {*open_models()} - before) == (1, set())
    assert [run.model.backend for run in experiment.runs.values()] == ["transformers", "llama_cpp"]
    assert experiment.summary["score"].tolist() == [1, 1]
    experiment.save(tmp_path / "experiment.json")
    assert nbkit.open_result(tmp_path / "experiment.json")["q8 / chat"].prompt == chat


def test_an_adapters_base_is_freed_before_the_next_model(tmp_path):
    from tests.support import adapters, families

    (tmp_path / "base").mkdir()
    base = families.save("llama3", tmp_path / "base")
    models = {name: adapters.save_adapter(base, tmp_path / name) for name in ("first", "second")}
    bases, most = weakref.WeakSet(), []

    def count(_):
        bases.update(client_of(model).root for model in {*open_models()} - before)
        most.append(sum(not each.closed for each in bases))

    before = {*open_models()}
    gc.disable()  # so that a base that is only held by a cycle counts
    try:
        with progress.listening(count):
            nbkit.evaluate(models, ROWS, "{{word}}", max_tokens=1, raw=True)
        count(None)
    finally:
        gc.enable()
    assert (max(most), most[-1]) == (1, 0)
