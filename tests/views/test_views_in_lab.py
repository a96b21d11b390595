"""Every kind of view in JupyterLab, with no kernel: exported, untrusted, and in a narrow window."""

import io
import json
import re

import nbformat
import pytest
from nbformat.sign import NotebookNotary
from PIL import Image
from playwright.sync_api import expect

from nbkit.views.markup import PLOTLY
from tests.support import gallery
from tests.support.lab import jupyter_lab

# Pieces of text that touch on the page, other than the tokens of one passage.
TOUCHING = """output => {
    const walker = document.createTreeWalker(output, NodeFilter.SHOW_TEXT), found = [];
    const box = (node, at) => {
        const range = document.createRange();
        range.setStart(node, at), range.setEnd(node, at + 1);
        return range.getBoundingClientRect();
    };
    const passage = node => node.parentElement.closest(".jp-RenderedText pre");
    for (let last, node; (node = walker.nextNode()); ) {
        if (!node.parentElement.checkVisibility()) continue;
        if (last && /[\\w%]$/.test(last.data) && /^\\w/.test(node.data)) {
            const one = box(last, last.length - 1), other = box(node, 0);
            const touch = Math.abs(one.bottom - other.bottom) < 6 && Math.abs(other.left - one.right) < 1;
            if (touch && !(passage(node) && passage(node) === passage(last))) found.push([last.data, node.data]);
        }
        last = node;
    }
    return found;
}"""
# What scrolls sideways, and the pictures and charts' words that stick out of the output.
CLIPPED = """output => {
    const frame = output.getBoundingClientRect(), all = selector => [...output.querySelectorAll(selector)];
    const scrolls = [output, ...all("[style*='overflow-x']")].filter(each => each.scrollWidth > each.clientWidth + 1);
    const outside = all("img, .main-svg text").filter(each => {
        const box = each.getBoundingClientRect(), around = each.closest(".main-svg")?.getBoundingClientRect() ?? frame;
        return box.width && (box.left < around.left - 1 || box.right > around.right + 1);
    });
    return [...scrolls, ...outside].map(each => each.textContent.slice(0, 60));
}"""

# Whether the lens has wrapped, and what its axis says level with each cell of layer 7.
BESIDE_LAYER_7 = """output => {
    const middle = box => box.top + box.height / 2, labels = [];
    const cells = [...output.querySelectorAll("span[title^='layer 7,']")]
        .map(each => middle(each.getBoundingClientRect()));
    for (const axis of output.querySelectorAll("span[style*='absolute'] > span"))
        for (const found of axis.textContent.matchAll(/.+/g)) {
            const range = document.createRange();
            range.setStart(axis.firstChild, found.index), range.setEnd(axis.firstChild, found.index + 1);
            labels.push([found[0], middle(range.getBoundingClientRect())]);
        }
    const beside = cells.map(y => labels.find(([, at]) => Math.abs(at - y) < 2)?.[0]);
    return {bands: new Set(cells).size > 2, labels: [...new Set(beside)]};
}"""
# The numbers in a grid of which only a part can be seen.
CUT_NUMBERS = """output => [...output.querySelectorAll("td[title] > div")].filter(cell => {
    const range = document.createRange(), box = cell.getBoundingClientRect();
    range.setStart(cell.firstChild, 1), range.setEnd(cell.firstChild, cell.firstChild.length);
    const lines = [...range.getClientRects()].filter(each => each.width);
    const seen = lines.filter(each => each.top < box.bottom);
    return seen.length && (seen.length < lines.length || seen[0].width > box.width + 1);
}).map(cell => cell.textContent)"""


@pytest.fixture(scope="module")
def bundles():
    return {name: json.loads(json.dumps(view._repr_mimebundle_())) for name, view in gallery.views().items()}


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("views")
    settings = folder / ".settings/@jupyterlab/notebook-extension/tracker.jupyterlab-settings"
    settings.parent.mkdir(parents=True)
    settings.write_text(json.dumps({"windowingMode": "none"}))  # so that every cell is on the page
    (folder / ".data").mkdir()
    with jupyter_lab(folder, browser) as running:
        yield running


def saved(lab, name, bundles, *, trusted):
    outputs = {key: [nbformat.v4.new_output("display_data", bundle)] for key, bundle in bundles.items()}
    cells = [nbformat.v4.new_code_cell(f"# {name}: {key}", outputs=each) for key, each in outputs.items()]
    notebook = nbformat.v4.new_notebook(cells=cells)
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, lab.folder / name)
    if trusted:
        NotebookNotary(data_dir=str(lab.folder / ".data")).sign(notebook)
    return name


def outputs_of(page, bundles):
    outputs = page.locator(".jp-OutputArea-output")
    expect(outputs).to_have_count(len(bundles))
    return dict(zip(bundles, outputs.all(), strict=True))


def faults(outputs, check):
    return {name: found for name, output in outputs.items() if (found := output.evaluate(check))}


def assert_readable(outputs):
    texts = {name: output.inner_text() for name, output in outputs.items()}
    markup = r"<(?!/?think>)/?[a-z]+\d?[ >]|base64|\d(?:px|em)\b"
    assert {name: found for name, text in texts.items() if (found := re.findall(markup, text))} == {}
    assert faults(outputs, TOUCHING) == {}
    assert re.search(r"prefill\s.*500 ms · 5,000 tokens", texts["profile"], re.S)
    assert re.search(r"hour\s+cups\s+8\s+2", texts["markdown"])
    assert re.search(r"1\s+2\s+3\s+4\s+1\s+3\.0\s", texts["occlusion"])
    assert "full (reference)" in texts["compare"]
    assert re.search(r"token\s.*␣John\s.*target", texts["lens"], re.S)
    assert re.search(r"2 ␣John ← ␣Paul", texts["patching"])


def test_the_default_export_reads_well(lab, browser, bundles):
    with lab.notebook(saved(lab, "export.ipynb", bundles, trusted=True)) as notebook:
        page = notebook.page
        expect(outputs_of(page, bundles)["simit"]).to_contain_text("Final answer")
        page.locator(".lm-MenuBar").get_by_text("File", exact=True).click()
        page.locator(".lm-Menu").get_by_text(re.compile("Save and Export Notebook As")).click()
        page.locator(".lm-Menu").get_by_text("HTML", exact=True).click()
        expect(page.get_by_label("Sanitize HTML output")).to_be_checked()
        with page.expect_download() as exported:
            page.locator(".jp-Dialog .jp-mod-accept").click()
        html = exported.value.path().read_text(encoding="utf-8")
    with browser.new_context(java_script_enabled=False, offline=True) as context:
        page = context.new_page()
        page.set_content(html)
        outputs = outputs_of(page, bundles)
        assert page.locator(".nbkit [style]").count() == 0
        assert_readable(outputs)
        assert "It is 4." in outputs["thinking"].inner_text()
        tint = outputs["scores"].locator("pre span", has_text="2").locator("visible=true").first
        assert tint.evaluate("span => getComputedStyle(span).backgroundColor") != "rgba(0, 0, 0, 0)"


def test_an_untrusted_notebook_reads_well_and_fits_a_narrow_window(lab, bundles):
    static = {name: {"text/html": bundle["text/html"]} for name, bundle in bundles.items()}
    with lab.notebook(saved(lab, "untrusted.ipynb", static, trusted=False)) as notebook:
        outputs = outputs_of(notebook.page, static)
        expect(outputs["simit"]).to_contain_text("Final answer")
        assert notebook.page.locator(".nbkit style").count() == 0
        tint = outputs["scores"].locator("pre span", has_text="2").locator("visible=true").first
        assert tint.evaluate("span => getComputedStyle(span).backgroundColor").startswith("rgba(245, 115, 20, 0.")
        assert_readable(outputs)
        assert not re.search(r"█|\[image|export holds", "".join(each.inner_text() for each in outputs.values()))
        notebook.page.set_viewport_size({"width": 500, "height": 900})
        notebook.page.wait_for_function("() => document.querySelector('.jp-Notebook').clientWidth < 500")
        assert faults(outputs, CLIPPED) == {}
        assert outputs["lens"].evaluate(BESIDE_LAYER_7) == {"bands": True, "labels": ["7"]}
        assert outputs["patching of heads"].evaluate(CUT_NUMBERS) == []


def test_every_view_fits_a_narrow_window(lab, bundles):
    with lab.notebook(saved(lab, "narrow.ipynb", bundles, trusted=True)) as notebook:
        page, charts = notebook.page, sum(PLOTLY in bundle for bundle in bundles.values())
        outputs = outputs_of(page, bundles)
        expect(page.locator(".jp-OutputArea .js-plotly-plot")).to_have_count(charts)
        page.set_viewport_size({"width": 500, "height": 900})
        page.wait_for_function(
            "() => [...document.querySelectorAll('.jp-OutputArea .main-svg')].every(svg => svg.clientWidth < 500)"
        )
        for name in ("answer", "thinking"):
            outputs[name].locator("summary").first.click()
        expect(outputs["thinking"].locator("details")).to_contain_text("It is 4.", use_inner_text=True)
        assert faults(outputs, CLIPPED) == {}
        assert outputs["profile"].locator(".nsewdrag").first.bounding_box()["width"] > 250
        expect(outputs["similarity"]).to_contain_text("WARNING: MAXIMUM MEMORY WAS")

        picture = Image.open(io.BytesIO(outputs["occlusion"].locator("img").screenshot())).convert("RGB")
        assert picture.getpixel((picture.width // 8, picture.height // 8)) == gallery.GREEN
        assert picture.getpixel((2, picture.height // 8)) == (245, 115, 20)
