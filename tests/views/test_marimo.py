"""Views, progress and the stop button, in a real marimo editor."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.marimo_server import marimo_editor

pytestmark = pytest.mark.extras
CELLS = {
    "setup": """
        import os, threading, time
        import marimo as mo, nbkit, pandas as pd
        from nbkit.core import progress
        from nbkit.views.live import passing_progress
        from tests.support.scripted import hashing, saying
        slow, frame = hashing(delay=0.02).llm(), pd.DataFrame({"text": ["a"] * 9000, "label": "b"})
        "ready"
    """,
    "answer": "saying('$a$ ', '<b>').llm().generate('x')",
    "chart": "nbkit.ProfilingData(prompt_time_s=1, total_time_s=2)",
    "download": """
        mo.output.append("before")
        with passing_progress():
            progress.report(progress.Progress("Downloading"))
            _state = progress.Progress("Downloading", 3e7, 1e8, "bytes")
            threading.Thread(target=progress.listener(), args=[_state]).start()
            while not os.path.exists("downloaded"):
                time.sleep(0.05)
        mo.output.append("after")
    """,
    "map": "slow.map(frame, '{{text}}', max_tokens=2)",
    "kept": "f'{slow.last_map.output.count()} rows kept'",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("marimo")


@pytest.fixture(scope="module")
def editor(folder, browser):
    with marimo_editor(folder, browser, CELLS) as running:
        expect(running.run("setup")).to_contain_text("ready")
        yield running


def test_a_result_shows_its_view(editor):
    expect(editor.run("answer").locator("span[title]")).to_have_text(["$a$ ", "<b>"])
    expect(editor.run("chart").locator(".js-plotly-plot")).to_contain_text("prefill")


def test_progress_from_any_thread_comes_and_goes_between_the_cell_s_own_outputs(editor, folder):
    expect(output := editor.run("download")).to_have_text(re.compile(r"before\s*Downloading: 30 MB of 100 MB"))
    (folder / "downloaded").touch()
    expect(output).to_have_text(re.compile(r"^before\s*after$"))


def test_the_stop_button_keeps_what_is_done(editor):
    expect(output := editor.run("map")).to_contain_text(re.compile(r"\d\d of 9,000 rows"))
    editor.stop()
    expect(editor.run("kept")).to_contain_text(re.compile(r"\d\d rows kept"))
    expect(output.filter(has_text="left")).to_have_count(0)
