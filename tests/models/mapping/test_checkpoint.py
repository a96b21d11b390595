"""Rows on disk: resuming after an interrupt or a kill, and what makes a row new."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import pandas as pd
import pytest

import nbkit
from nbkit import NbkitError
from nbkit.core import progress
from nbkit.core.options import option
from nbkit.models.base import client_of
from nbkit.models.mapping.checkpoint import open_checkpoint
from nbkit.models.mapping.run import MapRun
from tests.support.echo import echoing
from tests.support.kernel import ROOT
from tests.support.scripted import hashing

FRAME = pd.DataFrame({"text": ["one", "two", "one", "three"]})
MANY = pd.DataFrame({"n": range(200)})
RUN = """
import resource, signal, sys
import pandas as pd
from tests.support.echo import echoing

if limit := int(sys.argv[2]):  # the system cuts the write that crosses it short, and ends the process at the next
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
echoing(delay=0.005).llm().map(pd.DataFrame({"n": range(200)}), "row {{n}}", checkpoint=sys.argv[1])
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a folder" / "rows.jsonl"


def run(path, frame=FRAME, template="{{text}}", engine=None, **options):
    """The result on a new model, and how many rows that model answered."""
    with (engine or echoing()).llm() as llm:
        return llm.map(frame, template, checkpoint=path, **options), llm.stats.finished


def whole_lines(path):
    return path.read_bytes().split(b"\n")[1:-1] if path.exists() else []


@pytest.mark.parametrize("limit", [0, 5000], ids=["killed", "killed in a write"])
def test_a_kill_loses_no_row_and_repeats_none(path, limit):
    with subprocess.Popen([sys.executable, "-B", "-c", RUN, path, str(limit)], cwd=ROOT) as process:
        while process.poll() is None and (limit or len(whole_lines(path)) < 30):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -(signal.SIGXFSZ if limit else signal.SIGKILL)
    assert not limit or path.stat().st_size == limit
    saved = [line for line in path.read_bytes().split(b"\n")[1:] if line.endswith(b"}")]  # with or without a newline
    assert 20 < len(saved) < 200
    result, answered = run(path, MANY, "row {{n}}")
    assert answered == 200 - len(saved)
    assert result.output.tolist() == [f"row {n}" for n in range(200)]
    assert whole_lines(path)[: len(saved)] == saved
    assert sorted(json.loads(line)["output"] for line in whole_lines(path)) == sorted(result.output)


def without_times(data):
    return sorted(re.sub(rb'"time_s": [^,}]+', b"", data).splitlines())


def test_a_file_cut_at_any_byte_resumes(path):
    llm = echoing().llm()
    llm.map(FRAME[:2], "{{text}}", checkpoint=path, seed=0)
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        before = llm.stats.finished
        assert llm.map(FRAME[:2], "{{text}}", checkpoint=path, seed=0).output.tolist() == ["one", "two"]
        assert llm.stats.finished - before == 2 - max(0, data[:length].count(b"}") - 1)
        assert without_times(path.read_bytes()) == without_times(data)


@pytest.mark.parametrize("saving", [True, False])
def test_an_interrupt_keeps_the_finished_rows(path, saving):
    def interrupt(state):
        if state.done >= 20:
            raise KeyboardInterrupt

    llm = echoing(delay=0.002).llm()
    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        llm.map(MANY, "row {{n}}", checkpoint=path if saving else None)
    finished = llm.last_map[llm.last_map.error.isna()]
    assert 20 <= len(finished) < 200
    assert finished.output.tolist() == [f"row {n}" for n in finished.index]
    assert set(llm.last_map.drop(finished.index).stop_reason) == {"user"}
    assert (llm.stats.running, llm.stats.waiting) == (0, 0)
    assert run(path, MANY, "row {{n}}")[1] == 200 - saving * len(finished)


def test_a_drawn_seed_is_no_setting_and_equal_prompts_keep_their_own_samples(path):
    first, _ = run(path, engine=hashing(), max_tokens=12)
    again, answered = run(path, engine=hashing(), max_tokens=12)
    assert answered == 0
    assert first.output[0] != first.output[2]
    pd.testing.assert_frame_equal(first, again)


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        ({"frame": FRAME[::-1].assign(other=1).set_axis(list("abcd"))}, 0),
        ({"temperature": 0.8, "max_tokens": 1024}, 0),
        ({"frame": FRAME.replace("two", "2")}, 1),
        ({"frame": pd.concat([FRAME, FRAME[:1]])}, 1),
        ({"template": "{{text}}?"}, 4),
        ({"temperature": 0}, 4),
        ({"seed": 0}, 4),
        ({"stop": "z"}, 4),
        ({"config": nbkit.SamplerConfig(top_k=3)}, 4),
        ({"engine": echoing(name="another")}, 4),
    ],
)
def test_only_what_changed_is_done_again(path, change, redone):
    run(path)
    result, answered = run(path, **change)
    assert answered == redone
    assert [text.rstrip("?") for text in result.output] == change.get("frame", FRAME).text.tolist()
    assert run(path)[1] == 0


def test_a_model_is_known_by_its_weights_not_its_folder(path, tiny_folder, tmp_path):
    def answered(folder, **options):
        with nbkit.load(folder, backend="transformers", **options) as llm:
            llm.map(FRAME, "{{text}}", checkpoint=path, max_tokens=2)
            return llm.stats.finished

    moved = shutil.copytree(tiny_folder, tmp_path / "moved")
    assert [answered(tiny_folder), answered(moved), answered(moved, dtype="bfloat16")] == [4, 0, 4]
    weights = (moved / "model.safetensors").read_bytes()
    (moved / "model.safetensors").unlink()
    (moved / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    assert answered(moved) == 4


def test_failed_rows_are_tried_again(path):
    frame = pd.DataFrame({"text": ["fine", "no!"]})
    assert [run(path, frame, engine=echoing(n_sequences=1))[1] for _ in range(2)] == [2, 1]


@pytest.mark.parametrize("resave", [lambda data: b"\xef\xbb\xbf" + data, lambda data: data.replace(b"\n", b"\r\n\r\n")])
def test_a_file_that_an_editor_saved_still_resumes(path, resave):
    run(path)
    path.write_bytes(resave(path.read_bytes()))
    assert run(path)[1] == 0


@pytest.mark.parametrize("damage", [b"\0\0\xff", b"[]", b'{"key": 1}', b"[" * 100_000], ids=range(4))
def test_a_damaged_line_costs_only_its_row(path, damage):
    run(path)
    lines = path.read_bytes().split(b"\n")
    path.write_bytes(b"\n".join([*lines[:2], damage, *lines[3:]]))
    result, answered = run(path)
    assert (result.output.tolist(), answered) == (FRAME.text.tolist(), 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text\none", "not a checkpoint"),
        ("{}", "not a checkpoint"),
        ('{"format": "nbkit.map", "version": 2}', "Upgrade"),
    ],
)
def test_another_file_is_left_alone(tmp_path, content, message):
    (path := tmp_path / "data.csv").write_text(content)
    with pytest.raises(NbkitError, match=message):
        run(path)
    assert path.read_text() == content


def test_checkpoints_that_cannot_work_are_refused(path):
    with open_checkpoint(path), pytest.raises(NbkitError, match="Another run"):
        run(path)
    for place, message in {path.parent: "not a file", path / "below": "Cannot write"}.items():
        with pytest.raises(NbkitError, match=message):
            run(place)
    with pytest.raises(NbkitError, match="accept"):
        run(path, accept=lambda _: True)


def test_a_new_option_changes_no_key_until_it_is_set(path):
    @dataclass(frozen=True, kw_only=True)
    class Later(nbkit.GenerationConfig):
        typical_p: float = option(1.0, "An option of a later release.", bounds=(0, 1))

    run(path)
    for config, answered in ((Later(), 0), (Later(typical_p=0.5), len(FRAME))):
        with echoing().llm() as llm:
            (again := MapRun(client_of(llm), FRAME, "{{text}}", config, checkpoint=path)).view()
            assert again.run().output.tolist() == FRAME.text.tolist()
            assert llm.stats.finished == answered
    assert again.progress.notes == ["The checkpoint has 4 rows, and none is reused: typical_p changed."]
