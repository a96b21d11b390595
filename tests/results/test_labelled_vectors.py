"""Vectors stay with their texts, and texts with their labels."""

import copy
import pickle
import random
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import nbkit
from nbkit.views.markup import PLOTLY
from tests.support.kernel import Kernel

TEXTS = ["one two", "the sun set", "a bee", "see the thread throw"]


@pytest.fixture(scope="module")
def embedder(tiny_folder):
    with nbkit.load(tiny_folder, task="embed") as model:
        yield model


def unlocked(array):
    while isinstance(array, np.ndarray):
        with suppress(ValueError):
            array.flags.writeable = True
            array[...] = 0
        array = array.base
    raise ValueError("read-only")


CHANGES = {
    "shuffle": lambda v: np.random.RandomState(0).shuffle(v),
    "a generator's shuffle": lambda v: np.random.default_rng(0).shuffle(v),
    "Python's shuffle": lambda v: random.Random(0).shuffle(v),
    "sort": lambda v: v.sort(axis=0),
    "assignment": lambda v: v.__setitem__([0, 1], v[[1, 0]]),
    "a row": lambda v: v[0].fill(1),
    "out": lambda v: np.take(v, [3, 2, 1, 0], axis=0, out=v),
    "an operator": lambda v: v.__imul__(-1),
    "a view": lambda v: np.asarray(v).T.sort(),
    "the flag": unlocked,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_no_row_can_leave_its_text(embedder, change):
    made = embedder.embed(TEXTS)
    before = np.array(made)
    for vectors in (made, copy.deepcopy(made), *(pickle.loads(pickle.dumps(made, protocol)) for protocol in (4, 5))):
        with pytest.raises(ValueError, match=r"read-only|not writ"):
            change(vectors)
        assert [vectors.nearest(row, k=1).texts[0] for row in before] == TEXTS


def test_a_copy_can_be_changed_and_has_no_texts(embedder):
    vectors = embedder.embed(TEXTS)
    for other in (vectors.copy(), copy.copy(vectors), np.sort(vectors, axis=0), vectors[[1, 0]]):
        other[0] = 0
        assert not hasattr(other, "texts")


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([30, 2, 2, 0], name="id"),
        pd.Index(["columns", "<b id=x>", "c", "d"]),
        pd.to_datetime(["2020-01-01", "2020-03-05", "2021-01-01", "2019-01-01"]),
        pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["file", "line"]),
    ],
    ids=["numbers", "names", "dates", "levels"],
)
def test_a_series_keeps_its_index(embedder, index):
    series = pd.Series(TEXTS, index=index)
    vectors = pickle.loads(pickle.dumps(embedder.embed(series)))
    pd.testing.assert_index_equal(vectors.to_frame().index, index)
    for found in (embedder.nearest(TEXTS[1], series), embedder.nearest(TEXTS[1], vectors)):
        assert (found.indices[0], found.positions[0]) == (index[1], 1)
        frame, expected = found.to_frame(), series.iloc[list(found.positions)]
        assert (list(frame.text.items()), frame.index.names) == (list(expected.items()), index.names)
        bundle = found._repr_mimebundle_()
        assert str(index.tolist()[1]) in bundle["text/plain"]
        assert "<b id" not in bundle["text/html"] + str(bundle[PLOTLY])


def test_pickles_from_before_labels_still_open(embedder):
    vectors = embedder.embed(TEXTS)
    found = vectors.nearest(0)
    del vars(vectors._provenance)["index"], vars(found)["_positions"], vars(found)["_index_names"]
    vectors, found = pickle.loads(pickle.dumps((vectors, found)))
    assert vectors.to_frame().index.tolist() == [0, 1, 2, 3]
    assert found.to_frame().index.tolist() == list(found.positions) == list(vectors.nearest(0).indices)


@pytest.fixture(scope="module")
def kernel(tiny_folder):
    with Kernel() as running:
        running.check(
            f"%load_ext nbkit\nimport nbkit, pandas as pd\nm = nbkit.load({str(tiny_folder)!r}, task='embed')"
        )
        running.check(f"frame = pd.DataFrame({{'text': {TEXTS!r}}}, index=[40, 30, 20, 10])\nby_id = dict(frame.text)")
        yield running


def test_the_magic_keeps_a_columns_index(kernel):
    kernel.check('%%embed m -q "a bee" -k 1\n{{frame.text}}')
    assert kernel.value("_neighbours.indices") == (20,)
    kernel.check("%%embed m --view none\none\n{{frame.text}}")
    assert kernel.value("_embeddings.index.tolist()") == [None, 40, 30, 20, 10]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("\n{{frame}}", """as in {{frame["COLUMN"]}}. It has ['text']"""),
        ("\npassage: {{frame}}", "is a table"),
        ("\npassage: {{frame.text}}", "alone on a line"),
        (" -q {{frame}}\none", "is a table"),
        ("\n{{by_id}}", "a list of texts"),
    ],
)
def test_a_table_never_becomes_one_text(kernel, cell, message):
    assert message in kernel.run(f"%%embed m{cell}").printed("stderr")


def test_an_unquoted_query_is_not_taken_for_a_model(kernel):
    said = kernel.run("%%embed --query cheap flights\none").printed("stderr")
    assert '--query "cheap flights"' in said
