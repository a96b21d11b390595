"""A real script: its progress on a terminal and in a log, and what `print` shows."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pexpect
import pyte
import pytest

from nbkit.results.display import Displayed, draw
from tests.support import gallery
from tests.support.kernel import ROOT

ENV = {name: value for name, value in os.environ.items() if not name.startswith(("TQDM_", "COLUMNS", "LINES"))}
ENV |= {"TERM": "xterm", "PYTHONPATH": str(ROOT)}
ENDLESS = """
import nbkit, pandas as pd
from tests.support.scripted import hashing
llm, frame = hashing(delay=0.05).llm(), pd.DataFrame({"text": ["a"] * 9000, "label": "b"})
story = hashing().llm().generate("word " * 400, max_tokens=2, raw=True)
for work in (
    lambda: llm.map(frame, "{{text}}", max_tokens=2),
    lambda: nbkit.evaluate(llm, frame, "{{text}}", answers="label", max_tokens=2),
    lambda: nbkit.perplexity(llm, "abc" * 99_000, window=64),
    lambda: llm.attribute(story, parts="words"),
    lambda: llm.generate("x", max_tokens=9000),
):
    try:
        work()
    except KeyboardInterrupt:
        pass
print("kept", llm.last_map["output"].notna().any(), len(llm.last.tokens) > 0)
"""
STAGES = """
import sys, time, types
sys.stderr = types.SimpleNamespace(write=sys.stderr.write, flush=sys.stderr.flush)  # as a logger replaces it
from nbkit.core.progress import Progress, report
from nbkit.views.live import passing_progress
with passing_progress():
    report(Progress("Brief"))
for _ in range(int(sys.argv[1])):
    with passing_progress():
        for done in range(26):
            report(Progress(f"Fetching {done} {{x}}\\x1b[2J", done * 1e6, 26e6, "bytes"))
            time.sleep(0.1)
"""


def test_a_terminal_shows_a_bar_for_long_work_and_is_left_clean(tmp_path):
    (tmp_path / "work.py").write_text(ENDLESS)
    screen = pyte.Screen(90, 10)
    stream = pyte.Stream(screen)
    options = {"env": ENV, "cwd": tmp_path, "dimensions": (10, 90), "encoding": "utf-8", "echo": False, "timeout": 120}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with pexpect.spawn("sh", ["-c", f'exec "{sys.executable}" work.py > stdout'], **options) as script:
        bar = r".*: +\d+%\|.*\| .*\[\d\d:\d\d"
        for line in (
            f"Answering 9,000 rows{bar}",
            bar,
            f"Scoring{bar}",
            f"Attributing{bar}",
            r"Generating, \d+ tokens",
        ):
            while not re.match(line, screen.display[0]):
                stream.feed(script.read_nonblocking(1, timeout=120))
            script.sendintr()
            while screen.display[0].strip():
                stream.feed(script.read_nonblocking(1, timeout=120))
        stream.feed(script.read())
    assert not "".join(screen.display).strip()
    assert (tmp_path / "stdout").read_text() == "kept True True\n"


def run(calls, **env):
    done = subprocess.run([sys.executable, "-c", STAGES, calls], env=ENV | env, capture_output=True, check=True)
    assert not done.stdout
    return done.stderr.decode()


def test_a_log_gets_one_plain_line_from_a_loop_of_long_calls():
    assert re.fullmatch(r"Fetching \d+ \{x\}␛\[2J: \d+% [\d.]+ MB/26(\.0)? MB \[[\d:<]+\]\n", run("2"))


def test_tqdm_s_own_switch_turns_it_off():
    assert not run("1", TQDM_DISABLE="1")


@pytest.fixture(scope="module")
def results():
    return {name: each for name, each in gallery.views().items() if isinstance(each, Displayed)}


def test_print_shows_the_view_s_text_unless_the_result_is_a_text_or_an_array(results):
    for name in ("evaluation", "compare", "bench", "perplexity", "lens", "attribution", "samples", "profile", "boxes"):
        assert str(results[name]) == draw(results[name]).text != repr(results[name])
    assert [str(results[name]) for name in ("answer", "scores")] == [results["answer"].text, "1 and 2"]
    assert str(vectors := gallery.made(4)) == str(np.asarray(vectors))
