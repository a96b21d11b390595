"""The table from a result's type to its views."""

import pickle
import subprocess
import sys

import pytest

import nbkit
from nbkit.results.display import Displayed, draw, view_of
from nbkit.views.markup import PLOTLY, View
from nbkit.views.plots import figure, plot_of
from tests.views.test_embedding_views import made


def test_a_new_result_and_its_subclasses_find_their_views():
    class Count(Displayed):
        number = 3

    class Tally(Count):
        number = 4

    with pytest.raises(LookupError, match="Tally has no display view"):
        draw(Tally())

    @view_of(Count)
    @plot_of(Count)
    def count_view(count, times=1):
        return View(f"<b>{count.number}</b>", str(count.number), figure([{"y": [count.number * times]}], {}))

    bundle = Tally()._repr_mimebundle_(include=None, exclude=None)
    assert (bundle["text/html"], bundle["text/plain"], bundle[PLOTLY]["data"]) == ("<b>4</b>", "4", [{"y": [4]}])
    assert draw(Tally(), "plot", times=2).data[0].y == (8,)

    view_of(Tally)(lambda _: View("tally", "tally"))
    assert Tally()._repr_mimebundle_() == {"text/html": "tally", "text/plain": "tally"}
    assert draw(Count()).text == "3"


def test_an_unpickled_result_displays_in_a_fresh_process_without_heavy_imports():
    vectors = made(4)
    results = [vectors, vectors.nearest(0), nbkit.ProfilingData(total_time_s=2)]
    script = """if True:
        import pickle, sys
        results = pickle.load(sys.stdin.buffer)
        bundles = [result._repr_mimebundle_() for result in results]
        heavy = {"plotly", "pandas", "PIL"} & set(sys.modules)
        pickle.dump((bundles, heavy, results[0].heatmap().data[0].type), sys.stdout.buffer)
    """
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(results), capture_output=True, check=True)
    assert pickle.loads(done.stdout) == ([result._repr_mimebundle_() for result in results], set(), "heatmap")
