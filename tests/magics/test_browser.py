"""JupyterLab in headless Chromium, with a real model."""

import re
import time

import nbconvert
import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.hostile import HOSTILE
from tests.support.lab import Notebook
from tests.support.reference import QUESTION, SMOL

TINTED = ".nbkit span[title][style*='background']"
# Plotly's copy off screen lasts a fraction of a second. This leaves a twin of it there, so that no run is lucky.
KEEP_COPIES = """
const remove = Node.prototype.removeChild;
Node.prototype.removeChild = function (child) {
    if (child.style?.left === "-5000px") this.append(child.cloneNode(true));
    return remove.call(this, child);
};
"""


def test_an_answer_streams_stops_and_survives_saving(lab, browser):
    cells = [
        f"%load_ext nbkit\n%model {SMOL} --backend llama_cpp",
        f"%%generate -t 0 --min-tokens 4000 -n 4000\n{QUESTION}",
        "print(_gen.stop_reason, len(_gen.tokens))",
        "%%generate --profile -n 10\nHello",
    ]
    with lab.notebook("live.ipynb", cells) as notebook:
        notebook.run(0)
        notebook.start(1)
        expect(notebook.output(1)).to_contain_text("Rayleigh scattering")
        assert notebook.running(1)
        notebook.command("notebook:interrupt-kernel")
        pressed = time.perf_counter()
        notebook.page.wait_for_function("() => document.body.textContent.includes('interrupted (user)')", polling=20)
        assert time.perf_counter() - pressed < 1
        notebook.wait(1)
        notebook.run(2, 3)
        expect(notebook.plots(3)).to_contain_text("decode")
        expect(notebook.output(2)).to_contain_text(re.compile(r"user \d+"))
        token = notebook.output(1).locator("span[title]", has_text="Ray").first
        copied = "pre => { getSelection().selectAllChildren(pre); return String(getSelection()); }"
        assert "called Rayleigh scattering" in notebook.output(1).locator("pre").first.evaluate(copied)
        token.hover()
        assert "rank 1" in token.evaluate("span => getComputedStyle(span, '::after').content")
        saved = notebook.save()
    assert "widget" not in nbformat.writes(saved)

    # A changed copy has no signature, so Lab treats it as a stranger's and sanitises it.
    saved.cells[0].source += " "
    nbformat.write(saved, lab.folder / "sent.ipynb")
    with lab.notebook("sent.ipynb") as notebook:
        expect(notebook.output(1)).to_contain_text("Rayleigh scattering")
        expect(notebook.output(1).locator(TINTED).first).to_be_visible()
        expect(notebook.output(3).locator("img:visible, .main-svg").first).to_be_visible()  # plotly saves a still
        assert notebook.output(1).locator(".nbkit style").count() == 0

    exported = lab.folder / "exported.html"
    exported.write_text(nbconvert.HTMLExporter().from_notebook_node(saved)[0], encoding="utf-8")
    with browser.new_context(java_script_enabled=False, offline=True) as context:
        page = context.new_page()
        page.goto(exported.as_uri())
        assert re.search(r"Rayleigh scattering.*probability.*prefill.*decode.*latency", page.inner_text("body"), re.S)
        assert page.locator(TINTED).first.is_visible()


def test_hostile_text_makes_no_element_request_or_formula(lab):
    setup = f"""%load_ext nbkit
from tests.support.scripted import saying
llm = saying(*{[text + " " for text in HOSTILE]!r}, name="$5 or $6 <b id=x>").llm()"""
    formats = [f"%%generate llm -f {form}\nhi" for form in ("heatmap", "markdown", "json")]
    control = "from IPython.display import HTML\nHTML('$x^2$')"
    with lab.notebook("hostile.ipynb", [setup, *formats, "%model", control], height=1400) as notebook:
        requests = []
        notebook.page.on("request", lambda request: requests.append(request.url))
        notebook.run(*range(6))
        expect(notebook.output(5).locator("mjx-container")).to_be_visible()  # so MathJax has had its turn
        for index in (1, 2, 3):
            assert "</script><b id=x>" in notebook.output(index).inner_text()
            assert "$3 or $4" in notebook.output(index).inner_text()
        assert notebook.page.locator("#x, .nbkit img, .nbkit mjx-container, [title=y]").count() == 0
        assert not [url for url in requests if "x.png" in url]


@pytest.mark.extras
def test_notebook_7_streams_charts_and_branches(lab, browser):
    cells = [
        f"%load_ext nbkit\n%model {SMOL} --backend llama_cpp",
        f"%%generate -t 0 -n 24 --profile --explore\n{QUESTION}",
    ]
    lab.write("seven.ipynb", cells)
    with browser.new_context(viewport={"width": 1120, "height": 1500}) as context:
        context.add_init_script(KEEP_COPIES)
        page = context.new_page()
        page.goto(f"{lab.url}/notebooks/seven.ipynb?token={lab.token}")
        expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")).to_be_visible()
        page.locator(".jp-Cell .cm-content").first.click()
        for _ in cells:
            page.keyboard.press("Shift+Enter")
        notebook = Notebook(page, lab.folder / "seven.ipynb")
        output = notebook.output(1)
        expect(output.locator(TINTED).first).to_be_visible()
        expect(page.locator("body > .js-plotly-plot").first).to_be_attached()
        expect(notebook.plots(1)).to_contain_text("decode")
        output.locator(".nbkit-text span").nth(3).click()
        output.locator(".nbkit-rows:not(.nbkit-stale) button").nth(1).click()
        expect(output.locator(".nbkit-tree button")).to_have_count(2)
