"""`Embeddings` as an array and as charts, and `%%embed` and `transcribe` in a real kernel and browser."""

import copy
import html
import json
import pickle
import re

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect
from scipy.spatial.distance import cdist, pdist
from sklearn.decomposition import PCA

import nbkit
from nbkit.results.embeddings import Provenance, embeddings_of
from nbkit.views.embeddings import projection
from nbkit.views.markup import PLOTLY
from tests.support import voice
from tests.support.embedding import LONG, MINILM, TEXTS
from tests.support.hostile import HOSTILE
from tests.support.kernel import Kernel
from tests.support.lab import jupyter_lab

BUNDLE = {PLOTLY, "text/html", "text/plain"}


def made(count, dim=8, vectors=None, texts=()):
    vectors = np.random.default_rng(0).normal(size=(count, dim)) if vectors is None else vectors
    texts, info = texts or tuple(f"text {row}" for row in range(count)), nbkit.ModelInfo(source="m", backend="b")
    about = Provenance(texts, (False,) * count, info, nbkit.EmbeddingConfig(), nbkit.ProfilingData(), ())
    return embeddings_of(vectors.astype(np.float32), about)


def test_it_is_an_array_and_what_is_made_of_it_is_plain():
    vectors = made(4)
    for derived in (vectors[1:], vectors @ vectors.T, vectors * 2, vectors.mean(axis=0), next(iter(vectors))):
        assert type(derived) is np.ndarray
    assert type(vectors.sum()) is np.float32
    assert not hasattr(vectors.T, "texts")
    assert vectors.T._repr_mimebundle_() == {}
    for again in (pickle.loads(pickle.dumps(vectors)), copy.deepcopy(vectors)):
        np.testing.assert_array_equal(again, vectors)
        assert again.texts == vectors.texts
    assert vectors.to_frame().text.tolist() == list(vectors.texts)


def test_similarities_and_neighbours_are_scipys():
    vectors = made(30)
    expected = 1 - cdist(vectors, vectors, "cosine")
    np.testing.assert_allclose(vectors.similarity(), expected, atol=1e-6)
    np.testing.assert_allclose(vectors.heatmap().data[0].z, expected, atol=6e-4)
    order = np.argsort(-expected[3]).tolist()
    assert vectors.nearest(3, k=4).to_frame().index.tolist() == order[1:5]
    assert vectors.nearest(vectors[3] * 5, k=99).similarities == pytest.approx(expected[3, order], abs=1e-6)
    for query, message in (("cat", "needs the model"), (30, "row must be"), (np.ones(7), "vector of 8")):
        with pytest.raises(nbkit.NbkitError, match=message):
            vectors.nearest(query)


@pytest.mark.parametrize("count", [5, 30])
def test_the_map_is_scikit_learns_pca(count):
    vectors = np.asarray(made(count))
    points, kept = projection(vectors)
    expected = (pca := PCA(2)).fit_transform(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    np.testing.assert_allclose(pdist(points), pdist(expected), atol=1e-4)
    assert kept == pytest.approx(pca.explained_variance_ratio_.sum(), abs=1e-4)


@pytest.mark.parametrize(
    "vectors",
    [made(0), made(1), made(2), made(3, vectors=np.ones((3, 4))), made(3, vectors=np.zeros((3, 1))), made(6000)],
)
def test_every_view_is_a_small_bundle_at_any_size(vectors):
    for view in (vectors.heatmap(), vectors.map(), vectors.nearest(np.ones(vectors.shape[1]), k=99).plot()):
        bundle = view._repr_mimebundle_()
        assert bundle.keys() == BUNDLE
        assert len(json.dumps(bundle, allow_nan=False)) < 700_000
        assert "<script" not in bundle["text/html"]
        assert (" of 6,000" in bundle["text/plain"] or " of 99" in bundle["text/plain"]) == (len(vectors) == 6000)


def test_hostile_text_is_escaped_in_every_bundle():
    vectors = made(len(HOSTILE), texts=tuple(HOSTILE))
    for view in (vectors.heatmap(), vectors.map(), vectors.nearest(0, k=20)):
        bundle = view._repr_mimebundle_()
        page, plot = bundle["text/html"], json.dumps(bundle[PLOTLY], ensure_ascii=False)
        assert set(re.findall(r"</?([^\s>]+)", page)) <= {"div", "pre", "span", "b", "i", "table", "tr", "td"}
        assert set(re.findall(r"</?([^>]*)", plot)) <= {"b", "br", "extra"}
        assert not re.search(r"\$|\\\(", plot)
        assert "' id='" not in "".join(re.findall("<[^>]*>", page))
        assert not re.search("[\x1b\u202e]", page + plot + bundle["text/plain"])
        assert HOSTILE[1] in html.unescape(page)
        assert HOSTILE[1] in html.unescape(plot)


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.check("%load_ext nbkit\nimport nbkit")
        yield running


def test_the_magic_shows_a_heatmap_and_a_map(kernel):
    cell = kernel.check(f"%%embed -o vectors --profile --truncate\n{TEXTS[0]}\n\n  {TEXTS[1]}\r\n{TEXTS[2]}\n{LONG}")
    summary, *charts = cell.outputs
    assert f"this uses {MINILM}" in summary["text/plain"]
    assert "Text 3 was truncated" in summary["text/html"]
    assert "4 texts × 384 dimensions" in summary["text/html"]
    assert [chart.keys() for chart in charts] == [BUNDLE] * 3
    assert [chart[PLOTLY]["data"][0]["type"] for chart in charts] == ["heatmap", "scatter", "bar"]
    assert not cell.of_type("comm_open", "stream")
    assert kernel.value("(vectors is _embeddings, vectors.texts[:3])") == (True, tuple(TEXTS[:3]))


def test_a_query_finds_its_neighbours_among_a_column(kernel):
    kernel.check(f"import pandas as pd\nframe = pd.DataFrame({{'text': {TEXTS[:3]!r}}})\npet = 'dog'")
    cell = kernel.check('%%embed all-MiniLM-L6-v2 -q "a {{pet}}" -k 2\n{{frame.text}}\nMy {{pet}} barks.')
    assert kernel.value("(_neighbours.query, _neighbours.indices[0], len(_neighbours))") == ("a dog", 3, 2)
    assert [output.keys() for output in cell.outputs[1:]] == [BUNDLE]
    assert "My dog barks." in cell.html


@pytest.mark.parametrize(
    ("cell", "message"),
    [("%%embed\n\n ", "no texts"), ("%%embed -k 2\na", "go with a query"), ("%%embed\n{{nope}}", "names no variable")],
)
def test_a_mistake_is_one_line(kernel, cell, message):
    assert message in kernel.run(cell).printed("stderr")


def test_an_interrupt_keeps_the_vectors_so_far(kernel):
    kernel.check("many = [f'text number {n}' for n in range(100_000)]")
    cell, _ = kernel.interrupt_when("%%embed\n{{many}}", lambda cell: "Embedding 100,000 texts" in cell.text)
    assert cell.reply["ename"] == "KeyboardInterrupt"
    assert f"Only {kernel.value('len(_embeddings)'):,} of 100,000 texts" in cell.text
    kept = kernel.value("(_embeddings.texts[-1], _embeddings[-1].tolist())")
    kernel.check(f"%%embed\n{kept[0]}")
    assert kernel.value("_embeddings[0].tolist()") == pytest.approx(kept[1], abs=1e-5)


@pytest.mark.extras
def test_an_interrupt_keeps_the_transcript_so_far(kernel, tmp_path):
    said = [voice.spoken("The train left the station early in the morning."), np.zeros(voice.RATE * 8)]
    soundfile.write(path := tmp_path / "long.flac", np.tile(np.concatenate(said), 100), voice.RATE)
    kernel.check("whisper = nbkit.load('openai/whisper-tiny')")
    cell, _ = kernel.interrupt_when(f"whisper.transcribe({str(path)!r})", lambda cell: "station" in cell.text)
    assert cell.reply["ename"] == "KeyboardInterrupt"
    assert "interrupted (user)" in cell.text
    assert "<audio" in cell.html
    assert kernel.value("whisper.last.text").startswith("The train left the station")
    assert kernel.value(f"whisper.transcribe({str(path)!r}, max_tokens=2).text") == "The train"


def test_hostile_text_stays_text_in_every_view(browser, tmp_path):
    texts = [*HOSTILE, "<a href='x.png'>a</a> %{z} &lt;", "$$x^2$$"]
    cells = [
        f"%load_ext nbkit\ntexts = {texts!r}\nquery = '<b id=x> $3 or $4'",
        "%%embed -q {{query}} -k 20 --view heatmap --view map\n{{texts}}",
        "from IPython.display import HTML\nviews = _embeddings.heatmap(), _embeddings.map(), _neighbours, _embeddings\n"
        "HTML(''.join(view._repr_mimebundle_()['text/html'] for view in views))",
        "HTML('$x^2$')",
    ]
    with jupyter_lab(tmp_path, browser) as lab, lab.notebook("hostile.ipynb", cells, height=3400) as notebook:
        page, requests = notebook.page, []
        page.on("request", lambda request: requests.append(request.url))
        notebook.run(*range(4))
        expect(notebook.output(3).locator("mjx-container")).to_be_visible()  # so MathJax has had its turn
        plots = notebook.plots(1)
        expect(plots).to_have_count(3)
        shown = [text for text in texts if text.isprintable()]
        for view in (plots.nth(0), plots.nth(1), notebook.output(2)):
            expect(view).to_contain_text(shown[0])
            assert [text for text in shown if text not in view.text_content()] == []
        ranks = "plot => plot.data[1].hovertext.length"
        hover = """(plot, [x, y]) => {
            const {xaxis, yaxis} = plot._fullLayout, box = plot.getBoundingClientRect();
            return [box.x + xaxis._offset + xaxis.l2p(x), box.y + yaxis._offset + yaxis.l2p(y)];
        }"""
        places = [
            [(0.01, rank) for rank in range(plots.nth(0).evaluate(ranks))],
            [(row, row) for row in range(len(texts))],
            plots.nth(2).evaluate("plot => plot.data[0].x.map((x, at) => [x, plot.data[0].y[at]])"),
        ]
        for plot, points in zip(plots.all(), places, strict=True):
            hovered = ""
            for point in points:
                page.mouse.move(*plot.evaluate(hover, point))
                page.wait_for_timeout(120)  # plotly throttles hovering
                hovered += plot.locator(".hoverlayer").text_content()
                assert plot.locator("a[*|href]").count() == 0
            assert [text for text in shown if text not in hovered] == []
        assert page.locator("#x, .nbkit img, .nbkit a, [title=y]").count() == 0
        assert page.locator(".jp-OutputArea").locator("mjx-container, [class*=math-group]").count() == 1
        assert not [url for url in requests if "x.png" in url]
