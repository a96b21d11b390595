"""Watching SIMIT from a cell, in a real kernel and in JupyterLab."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.hostile import HOSTILE
from tests.support.kernel import Kernel
from tests.support.lab import jupyter_lab

SETUP = """
%load_ext nbkit
import time
from nbkit.simit import SIMITConfig
from tests.support.imaginer import HANG, PICTURE, batch, imaginer, triplet

def cell(model, flags="", body="{{PICTURE}}How many?"):
    globals()["seer"] = model
    get_ipython().run_cell_magic("generate", f"seer --imagine {flags}", body)

def slowly(reply):
    return lambda call: time.sleep(0.4) or reply

def stuck():
    return imaginer(first=("three", 0.6), route=lambda call: HANG if "take 1" in call.text else "shapes")[0]
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.check(SETUP)
        yield running


def texts(cell):
    return [frame["content"]["data"]["text/plain"] for frame in cell.frames]


def test_the_work_is_shown_as_it_happens_and_ends_as_one_static_output(kernel):
    script = "critic=[slowly('10'), slowly('80')], final=slowly(('five', 0.8))"
    body = "{{PICTURE}}How many {time}?"
    cell = kernel.check(f"cell(imaginer({script})[0], '-o mine --seed 3', {body!r})")
    assert any("With the critic" in text and "confidence 0.70" in text for text in texts(cell))
    assert any("Answering again, with 1 example" in text for text in texts(cell))
    (output,) = cell.outputs
    assert set(output) == {"text/html", "text/plain"}
    for fact in ["as typed", "1 from 0.69", "The critic gave it 10", "✓ Kept", "Q: How many stars", "five", "seed 3"]:
        assert fact in cell.text
    assert "11 requests · 110 tokens read" in cell.text
    assert (cell.html.count("<img src='data:"), "<script" in cell.html, "…" in cell.text) == (3, False, False)
    assert not cell.of_type("comm_open", "stream")
    assert kernel.value("(mine is _simit, _simit.answer, _gen.text)") == (True, "five", "five")


def test_an_interrupt_keeps_the_examples_and_halts_the_notebook(kernel):
    cell, _ = kernel.interrupt_when("cell(stuck())", lambda cell: any("✓ Kept" in text for text in texts(cell)))
    assert cell.reply["ename"] == "KeyboardInterrupt"
    for fact in ["✓ Kept", "Interrupted.", "The first answer stands", "interrupted (user)"]:
        assert fact in cell.text
    assert kernel.value("(len(_simit.examples), _gen.text)") == (1, "three")


def test_the_config_comes_from_a_variable_or_a_file(kernel, tmp_path):
    path = str(tmp_path / "simit.json")
    kernel.check(f"off = SIMITConfig(enabled=False); SIMITConfig(use_aba=False, k_max=2).save({path!r})")
    for name, budget in [("off", 0), (path, 2)]:
        kernel.check(f"cell(imaginer()[0], '--image PICTURE --imagine-with {name}', 'How many?')")
        assert kernel.value("_simit.budget") == budget


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("body='{{PICTURE}} '", "needs a question"),
        ("'--chat c'", "--chat and --imagine"),
        ("'--imagine-with PICTURE'", "not a SIMITConfig"),
    ],
)
def test_what_cannot_be_honoured_is_one_line(kernel, arguments, complaint):
    cell = kernel.run(f"cell(imaginer()[0], {arguments})")
    assert not cell.ok
    assert complaint in cell.printed("stderr")


def test_the_magic_itself(kernel, tmp_path):
    path = tmp_path / "picture.png"
    kernel.check(f"PICTURE.save({str(path)!r}); vlm, model = imaginer(); two = SIMITConfig(use_aba=False, k_max=2)")
    cell = kernel.check(f"%%generate vlm --image {path} --imagine -o mine -n 9\nHow many?")
    assert "✓ Kept" in cell.text
    assert kernel.value("(mine.answer, model.of('final')[0].parts[2:] == [PICTURE, 'How many?'])") == ("five", True)
    assert kernel.value("(_gen.config.max_tokens, mine.config.time_limit_s)") == (9, 120)
    kernel.check("%%generate vlm --imagine-with two\n{{PICTURE}} How many?")
    assert kernel.value("len(_simit.examples)") == 2


def test_in_lab_the_cards_hold_only_text_and_survive_reopening(browser, tmp_path):
    said = " ".join(HOSTILE)
    triplets = json.dumps({"examples": [{"question": said, "answer": HOSTILE[0], "description": said}]})
    body = "{{PICTURE}}" + said
    code = f"cell(imaginer(first=({said!r}, 0.7), triplets={triplets!r}, final={said!r})[0], body={body!r})"

    def check(output):
        card = output.locator("[data-status=kept], div[style*='1.5px']")
        expect(card).to_contain_text("A: </script><b id=x>")
        expect(card).to_contain_text("$3 or $4")
        assert output.locator("script, mjx-container, #x, [title=y]").count() == 0
        assert output.locator("img").evaluate_all("all => all.map(img => img.naturalWidth > 0)") == [True, True]

    with jupyter_lab(tmp_path, browser) as lab:
        with lab.notebook("simit.ipynb", [SETUP, code]) as notebook:
            notebook.run(0, 1)
            check(notebook.output(1))
            saved = notebook.save()
        assert "widgets" not in saved.metadata
        saved.cells[0].source += "\n"  # so that it is no longer trusted
        (tmp_path / "sent.ipynb").write_text(json.dumps(saved))
        with lab.notebook("sent.ipynb") as notebook:
            check(notebook.output(1))
