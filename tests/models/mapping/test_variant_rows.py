"""A variant shares no checkpoint row with its parent or another variant, and an equal one resumes."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import nbkit
from nbkit import Direction
from nbkit.models.inside.variants import variant_of
from tests.decoding.test_contexts import ABLATED
from tests.models.mapping.test_identity import redone, run, short
from tests.models.test_variants import ONE, OTHER
from tests.support import tiny
from tests.support.echo import echoing
from tests.support.kernel import ROOT
from tests.support.scripted import END, LayeredEngine

DONE = 0, ""
ELSEWHERE = """
import sys, nbkit, pandas as pd
llm = nbkit.load(sys.argv[1])
variant = llm.with_steering(llm.direction(["one two", "bee see"], ["the sunset"], layer=0), 2)
frame = pd.DataFrame({"text": ["one", "two", "one"]})
variant.map(frame, "{{text}}", checkpoint=sys.argv[2], max_tokens=3, temperature=0)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.jsonl"


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with nbkit.load(tiny_folder) as model:
        yield model


def test_a_parent_and_its_variant_each_get_their_own_rows_back(llm, path):
    variant = llm.with_steering(ONE, 2)
    assert short(llm, path) == (3, "")
    said = "The checkpoint has 3 rows, and none is reused: they are from a plain model, and this is a variant."
    assert short(variant, path) == (3, said)
    first = llm.last_map, variant.last_map
    assert first[0]["output"].tolist() != first[1]["output"].tolist()
    for model, frame in zip((llm, llm.with_steering(ONE, 2.0)), first, strict=True):
        assert short(model, path) == DONE
        pd.testing.assert_frame_equal(model.last_map, frame)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda llm: llm.with_steering(OTHER, 2), "the steering's direction"),
        (lambda llm: llm.with_steering(ONE, 2.0000001), "the steering's strength"),
        (lambda llm: llm.with_steering(Direction(vector=ONE.vector, layer=1), 2), "the steering"),
        (lambda llm: llm.with_steering(ONE, 2).with_steering(ONE, 2), "the steering"),
        (lambda llm: llm.with_steering(ONE, 2).without_heads([(0, 0)]), "the heads that are off"),
        (lambda llm: llm.without_heads([]), "the heads that are off and the steering"),
    ],
)
def test_another_variant_is_told_what_changed(llm, path, change, cause):
    short(llm.with_steering(ONE, 2), path)
    assert short(change(llm), path) == redone(cause)


def test_the_order_of_stacking_does_not_count(llm, path):
    short(llm.without_heads([(0, 0)]).with_steering(ONE).with_steering(OTHER).without_heads([(1, 1)]), path)
    assert short(llm.with_steering(OTHER).with_steering(ONE).without_heads([(1, 1), (0, 0)]), path) == DONE
    assert short(llm, path)[1].endswith("they are from a variant, and this is a plain model.")


def test_a_direction_that_is_found_again_in_another_process_resumes(llm, tiny_folder, path, tmp_path):
    subprocess.run(
        [sys.executable, "-c", ELSEWHERE, shutil.copytree(tiny_folder, tmp_path / "moved"), path], check=True
    )
    llm.lens("one two three")
    assert short(llm.with_steering(llm.direction(["one two", "bee see"], ["the sunset"], layer=0), 2), path) == DONE


@pytest.mark.filterwarnings("ignore:The checkpoint has")
def test_evaluate_scores_each_by_its_own_rows(llm, path):
    frame = pd.DataFrame({"text": ["one", "two"], "choices": [["bee", "see"]] * 2, "answer": ["A", "B"]})

    def evaluated(model, **options):
        before = model.stats.finished
        return nbkit.evaluate(model, frame, "{{text}}", **options).to_frame()["p_A"], model.stats.finished > before

    for runs in (True, False):
        for model in (llm, llm.with_steering(ONE), llm.with_steering(OTHER)):
            found, ran = evaluated(model, checkpoint=path)
            assert (found.tolist(), ran) == (pytest.approx(evaluated(model)[0].tolist(), rel=1e-3), runs)


def test_a_model_in_memory_keeps_its_key_while_its_variant_runs_and_gives_it_its_weights(tiny_tokenizer, path):
    with nbkit.load(model := tiny.random_model("llama", tiny_tokenizer), tokenizer=tiny_tokenizer) as llm:
        short(llm, path)
        variant = llm.with_steering(ONE).without_heads([(0, 0)])
        assert short(variant, path)[0] == 3
        variant.attention("one two")
        running = variant.submit("one", min_tokens=400, max_tokens=400)
        assert short(llm, path) == DONE
        running.cancel()
        assert short(variant, path) == DONE
        model.lm_head.weight.data[5, 0] += 1
        assert short(variant, path) == redone("the weights", 6)


def test_rows_from_before_there_were_variants_are_still_the_plain_models(path):
    shutil.copy(ROOT / "tests/data/map-v1.jsonl", path)
    assert short(echoing().llm(), path) == DONE


def test_the_first_releases_rows_never_go_to_a_variant(path):
    shutil.copy(ROOT / "tests/data/map-first-release.jsonl", path)
    (engine := LayeredEngine()).logits = lambda *_: np.eye(257)[END] * 30
    llm, options = engine.llm(), {"seed": 7, "max_tokens": 4000}
    assert run(llm, path, **options) == DONE
    answered, said = run(variant_of(llm, ABLATED), path, **options)
    assert (answered, said.endswith("it is from an earlier release, which had no variants.")) == (3, True)
