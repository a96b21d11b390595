"""Draws the manual's pictures, in a real JupyterLab with real models.

Arguments choose among the notebooks, `answers`, `explorer`, `inside`, `why`, `samples` and `experiment`.
By default, all are drawn.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import nbformat
from PIL import Image
from playwright.sync_api import Locator, expect

from tests.support.inside import GPT2
from tests.support.lab import Notebook, chromium, jupyter_lab
from tests.support.reference import QUESTION, SMOL
from tests.support.seeing import COLOUR, SMOLVLM

ANSWERS = [
    f"%load_ext nbkit\nimport nbkit\n%model {SMOL} --as full",
    f"%%generate --profile -t 0 -n 45\n{QUESTION}",
    f"%model {SMOL} --quant q8_0 --as q8\n%model {SMOL} --quant q4_k_m --as q4",
    f"%%compare full q8 q4 -n 40\n{QUESTION}",
    "from tests.support.seeing import circle\npicture = circle('red', (275, 100, 363, 188))",
    f"%%generate {SMOLVLM} --image picture --occlusion -t 0 -n 8\n{COLOUR}",
    "",
]
EXPLORER = [
    f"{ANSWERS[0]}\n%model {SMOL} --quant q8_0 --as q8\ncut = full.without_heads([(9, 6)])",
    "%%compare full q8 cut --layers --text\nThe capital of France is Paris, and the capital of Italy is Rome.",
    f"nbkit.explore(q8, q8.generate({QUESTION!r}, seed=3, max_tokens=40))",
    'nbkit.explore(full, full.generate("Which city is the Eiffel Tower in?", temperature=0, max_tokens=16))',
    "",
]
INSIDE = [
    f"import nbkit\ngpt2 = nbkit.load({GPT2!r})",
    'text = "<|endoftext|>When John and Mary went to the shops, John gave the bag to"\ngpt2.lens(text)',
    "attention = gpt2.attention(text, layers=range(4, 10))\ndisplay(attention, attention.head(9, 9))",
    'swapped = text.replace("John gave", "Mary gave")\nfor by in ("layer", "head"):\n'
    '    display(gpt2.patch(text, swapped, answer=" Mary", foil=" John", by=by))',
    "",
]
WHY = [
    ANSWERS[0],
    "%%generate --why -t 0 -n 12\nMy cat is called Biscuit. My dog is called Pepper. What is my dog called?",
    "",
]
SAMPLES = [ANSWERS[0], "%%generate --samples 20 -n 24 --seed 0\nWhat is 17 + 25? Answer briefly.", ""]
TUTORIAL = nbformat.read(Path(__file__).parents[1] / "notebooks" / "11-experiments.ipynb", as_version=4)
EXPERIMENT = [*[cell.source for cell in TUTORIAL.cells if cell.cell_type == "code"][1:3], ""]


def save(part: Locator, name: str, *, down_to: Locator | None = None, flat: bool = False) -> None:
    """A `flat` picture has few colours, and is stored with a palette."""
    path, box, last = Path(__file__).with_name(name), part.bounding_box(), (down_to or part).bounding_box()
    assert box
    assert last
    box["height"], box["width"] = last["y"] + last["height"] - box["y"], last["width"]
    part.page.screenshot(path=path, clip=box)
    if flat:
        Image.open(path).convert("RGB").quantize(dither=Image.Dither.NONE).save(path, optimize=True)


def draw_answers(notebook: Notebook) -> None:
    notebook.run(*range(6))
    notebook.cell(6).click()
    expect(notebook.plots(1)).to_contain_text("decode")
    notebook.output(1).locator("span[title]", has_text="process").first.hover()
    save(notebook.cell(1), "screenshot.png")
    save(notebook.cell(3), "compare.png")
    save(notebook.cell(5), "occlusion.png")


def draw_explorer(notebook: Notebook) -> None:
    notebook.run(*range(4))
    notebook.select(4)
    chart = notebook.output(1).locator("img[src^='data:image/svg']")
    save(notebook.output(1).get_by_text("Error by layer", exact=True), "compare-layers.png", down_to=chart, flat=True)
    notebook.output(3).locator(".nbkit-text span", has_text="Paris").first.click()
    notebook.output(3).locator(".nbkit-attention[aria-busy=false]").wait_for()
    save(notebook.output(3).locator(".nbkit-inside"), "explorer-inside.png", flat=True)
    explorer = notebook.output(2)
    tokens, rows = explorer.locator(".nbkit-text span"), explorer.locator(".nbkit-rows:not(.nbkit-stale) button")
    tokens.first.click()
    explorer.locator(".nbkit-inside summary").click()
    for count, at in enumerate((4, 9), 2):
        tokens.nth(at).click()
        rows.nth(1).click()
        expect(explorer.locator(".nbkit-tree button")).to_have_count(count)
        expect(explorer.locator(".nbkit-status")).to_contain_text("Click a token")
    tokens.nth(14).click()
    rows.first.wait_for()
    save(notebook.cell(2), "explorer.png")


def draw_inside(notebook: Notebook) -> None:
    notebook.run(*range(4))
    notebook.select(4)
    for index, name in enumerate(("lens.png", "attention.png", "patching.png"), 1):
        expect(notebook.output(index)).to_contain_text("12 layers" if index != 2 else "Head 9.9")
        save(notebook.cell(index), name, flat=True)


def draw_why(notebook: Notebook) -> None:
    notebook.run(0, 1)
    notebook.select(2)
    expect(notebook.cell(1)).to_contain_text("rests most")
    save(notebook.cell(1), "attribution.png", flat=True)


def draw_samples(notebook: Notebook) -> None:
    notebook.run(0, 1)
    notebook.select(2)
    expect(notebook.output(1)).to_contain_text("Where they fork")
    save(notebook.cell(1), "samples.png", flat=True)


def draw_experiment(notebook: Notebook) -> None:
    notebook.run(0, 1)
    notebook.select(2)
    expect(notebook.output(1)).to_contain_text("rows flipped")
    save(notebook.output(1), "experiment.png", flat=True)


NOTEBOOKS = {
    "answers": (ANSWERS, draw_answers),
    "explorer": (EXPLORER, draw_explorer),
    "inside": (INSIDE, draw_inside),
    "why": (WHY, draw_why),
    "samples": (SAMPLES, draw_samples),
    "experiment": (EXPERIMENT, draw_experiment),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chromium() as browser, jupyter_lab(Path(folder), browser) as lab:
        for name in sys.argv[1:] or NOTEBOOKS:
            cells, draw = NOTEBOOKS[name]
            with lab.notebook(f"{name}.ipynb", cells, height=3200, scale=1.5) as opened:
                draw(opened)
