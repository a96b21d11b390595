"""An interrupt, which is a real signal here, always stops a call, and costs no finished work."""

import os
import random
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress

import pandas as pd
import pydantic
import pytest

import nbkit
from nbkit.core import interrupts, progress
from nbkit.models.base import client_of
from tests.support.echo import echoing
from tests.support.interrupting import faults_in, interrupting, requests_of
from tests.support.kernel import Kernel
from tests.support.scripted import CHAT, with_logits

FRAME = pd.DataFrame({"n": range(160)})
RUNS = {
    "plain": ("row {{n}}", {}),
    "schema": ('{"n": {{n}}}', {"schema": {"type": "object", "properties": {"n": {"type": "integer"}}}}),
}


def interrupt(*_):
    signal.raise_signal(signal.SIGINT)


class Swallowing:
    """A cell whose text sends an interrupt where Python ignores exceptions."""

    def __str__(self):
        weakref.finalize(Swallowing(), interrupt)
        return "text"


@pytest.fixture
def llm():
    with echoing().llm() as model:
        yield model
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("double", [False, True], ids=["single", "double"])
@pytest.mark.parametrize("kind", RUNS)
def test_map_stops_at_any_moment_and_keeps_every_finished_row(llm, tmp_path, kind, double):
    (template, options), draw, kept = RUNS[kind], random.Random(0), []
    llm.map(FRAME[:2], template, **options)
    for turn in range(25):
        first = 100 + int(30_000 * draw.random() ** 2)
        moments = [first, first + int(5000 * draw.random() ** 2) + 1][: 1 + double]
        path, llm.last_map = tmp_path / f"{turn}.jsonl", None
        with requests_of(llm) as jobs, pytest.raises(KeyboardInterrupt), interrupting(*moments):
            llm.map(FRAME, template, checkpoint=path, **options)
        assert faults_in(llm.last_map, jobs, path) == [], moments
        kept.append(len(jobs))
    assert min(kept) == 0 < max(kept) < len(FRAME)


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.generate_batch([f"row {n}" for n in range(160)], regex="row [0-9]+"),
        lambda llm: nbkit.evaluate(llm, FRAME.assign(answer="row 1"), "row {{n}}", regex="row [0-9]+"),
    ],
    ids=["generate_batch", "evaluate"],
)
def test_other_long_calls_stop_and_leave_nothing_running(llm, call):
    draw = random.Random(0)
    llm.generate("a", regex="a")
    for _ in range(10):
        first = draw.randrange(25_000, 45_000)
        with (
            requests_of(llm) as jobs,
            pytest.raises(KeyboardInterrupt),
            interrupting(first, first + draw.randrange(900)),
        ):
            call(llm)
        assert all(job.done for job in jobs)
        assert len(jobs) < 160


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("method", ["generate", "submit", "stream"])
def test_one_request_stops_at_any_moment_of_its_start(method, capfd):
    with echoing(delay=0.01).llm() as llm:
        llm.generate("a", regex="a")
        for moment in random.Random(0).sample(range(30, 500), 60):
            with requests_of(llm) as jobs, pytest.raises(KeyboardInterrupt), interrupting(moment):
                getattr(llm, method)("a" * 900, regex="forced a+")
            assert all(job.done for job in jobs), moment
    assert capfd.readouterr().err == ""


def test_an_interrupt_in_a_finalizer_stops_map(llm):
    with pytest.raises(KeyboardInterrupt):
        llm.map(pd.DataFrame({"text": ["a", Swallowing(), "b", "c"]}), "{{text}}")
    assert llm.last_map.stop_reason.tolist()[2:] == ["user", "user"]


def test_an_interrupt_in_a_callback_from_llguidance_stops_map(capfd):
    engine = echoing()
    llm, encode = engine.llm(), engine.vocabulary.encode
    llm.generate("a", regex="a")
    stopped = threading.Event()

    def encode_and_interrupt(text, **options):
        if sys._getframe(1).f_code.co_name != "_encode" and text.startswith("forced"):
            os.kill(os.getpid(), signal.SIGINT)
            stopped.wait(60)  # this is the engine's thread, which could finish a row before the signal is handled
        return encode(text, **options)

    engine.vocabulary.encode = encode_and_interrupt
    with pytest.raises(KeyboardInterrupt):
        llm.map(FRAME, "{{n}}", regex="forced text [0-9]")
    stopped.set()
    assert set(llm.last_map.stop_reason) == {"user"}
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("swallowed", [0, 2])
def test_code_that_hangs_is_interrupted_where_it_is_until_that_works(llm, swallowed):
    class Hanging:
        def __str__(self):
            interrupt()
            for _ in range(swallowed):
                with suppress(KeyboardInterrupt):
                    threading.Event().wait()
            threading.Event().wait()

    with pytest.raises(KeyboardInterrupt):
        llm.map(pd.DataFrame({"text": [Hanging()]}), "{{text}}")
    assert llm.last_map.stop_reason.tolist() == ["user"]


def test_a_slow_clean_up_is_spared_but_one_that_hangs_can_be_left(monkeypatch):
    steps = []

    @interrupts.watched()
    def work():
        try:
            interrupt()
            interrupts.check()
        finally:
            interrupt()
            time.sleep(1)
            steps.append("spared")
            monkeypatch.setattr(interrupts, "_CLEAN_UP_S", 0)
            interrupt()
            threading.Event().wait()

    monkeypatch.setattr(interrupts, "_CLEAN_UP_S", 1e6)
    with pytest.raises(KeyboardInterrupt):
        work()
    assert steps == ["spared"]


def test_an_interrupt_while_the_result_is_made_keeps_it(llm):
    class Slow(pydantic.BaseModel):
        n: int

        def model_post_init(self, _):
            interrupt()
            time.sleep(0.5)

    with pytest.raises(KeyboardInterrupt):
        llm.map(FRAME[:2], '{"n": {{n}}}', schema=Slow)
    assert [value.n for value in llm.last_map.value] == [0, 1]


def test_an_interrupt_while_a_dropped_model_closes_is_not_swallowed():
    engine = echoing()
    llm = engine.llm()
    engine.close = lambda: (os.kill(os.getpid(), signal.SIGINT), time.sleep(0.2))

    def drop():
        nonlocal llm
        llm = None
        threading.Event().wait()

    with pytest.raises(KeyboardInterrupt):
        drop()


def test_a_programs_own_handler_is_obeyed_and_a_thread_is_left_alone(llm):
    frame, calls = pd.DataFrame({"text": [Swallowing()]}), []
    usual = signal.signal(signal.SIGINT, handler := lambda *_: calls.append(1))
    try:
        assert (llm.map(frame, "{{text}}").output[0], calls) == ("text", [1])
        assert signal.getsignal(signal.SIGINT) is handler
        signal.signal(signal.SIGINT, lambda *_: sys.exit(3))
        with pytest.raises(SystemExit):
            llm.map(frame, "{{text}}")
    finally:
        signal.signal(signal.SIGINT, usual)
    (thread := threading.Thread(target=llm.map, args=(FRAME[:2], "{{n}}"))).start()
    thread.join()
    assert llm.last_map.output.tolist() == ["0", "1"]


def test_a_run_can_be_resumed_and_interrupted_while_an_interrupt_is_being_handled(llm):
    try:
        interrupt()
    except KeyboardInterrupt:
        with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
            llm.map(FRAME, "{{n}}")
    assert "user" in set(llm.last_map.stop_reason)


KERNEL = """
%load_ext nbkit
import pathlib, signal, pandas as pd
from tests.support.echo import echoing
from tests.support.interrupting import faults_in, requests_of
from nbkit.magics.registry import ModelRegistry

class Cell:
    def __init__(self, n): self.n = n
    def __str__(self):
        if self.n >= stop_at:  # again, each time the view draws such a row
            signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)
        return str(self.n)

llm, frame = echoing().llm(), pd.DataFrame({"n": map(Cell, range(400))})
"""


def test_a_cell_leaves_its_own_rows_in_its_variable(tmp_path):
    with Kernel() as kernel:
        kernel.check(KERNEL)
        for stop_at in (0, 200):
            path = str(tmp_path / f"{stop_at}.jsonl")
            kernel.check(
                f"stop_at, out = {stop_at}, 'earlier'; watching = requests_of(llm); jobs = watching.__enter__()"
            )
            cell = kernel.run(f"%%generate llm --over frame -o out --checkpoint {path}\nrow {{{{n}}}}")
            assert (cell.reply["traceback"], cell.printed("stderr")) == (["KeyboardInterrupt"], "")
            assert "of 400 rows · interrupted" in cell.text
            assert kernel.value(f"faults_in(out, jobs, pathlib.Path({path!r}))") == []
            assert kernel.value("out is _gen is llm.last_map and bool(out.output.any())") == bool(stop_at)
            kernel.check("watching.__exit__(None, None, None)")
        assert not kernel.run("%%generate llm --over frame -o out --regex (\n{{n.n}}").ok
        assert kernel.value("bool(out.output.any())")
        kernel.check(
            "import time; ModelRegistry.pick = lambda *_: (signal.raise_signal(signal.SIGINT), time.sleep(600))"
        )
        assert kernel.run("%%generate --over frame -o out\n{{n}}").reply["ename"] == "KeyboardInterrupt"
        assert kernel.value("out.stop_reason.tolist()") == ["user"] * 400


def test_rows_that_were_scored_by_likelihood_are_kept(tmp_path, monkeypatch):
    frame = pd.DataFrame({"question": map(str, range(40)), "A": "x", "B": "y", "answer": "A"})
    engine = with_logits([-9] * 65 + [1, 0], delay=0.01)
    engine.vocabulary.chat_template = CHAT
    with engine.llm() as llm:
        start, jobs = client_of(llm).submit_scoring, []

        def interrupting_start(*arguments):
            jobs.append(job := start(*arguments))
            if len(jobs) == 6:
                job.wait(60)
                interrupt()
            return job

        monkeypatch.setattr(client_of(llm), "submit_scoring", interrupting_start)
        with pytest.raises(KeyboardInterrupt):
            nbkit.evaluate(llm, frame, "{{question}}", raw=False, checkpoint=tmp_path / "rows.jsonl")
    assert len((tmp_path / "rows.jsonl").read_text().splitlines()[1:]) == 6
