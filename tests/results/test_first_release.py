"""What 0.1.0 pickled still opens whole and displays. The expected frames are those that it gave."""

import ast
import csv
import dataclasses
import gzip
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nbkit
from tests.support.echo import echoing
from tests.views.test_views import Page

DATA = Path(__file__).parents[1] / "data"
SHOWN = {
    "generation": "4 tokens",
    "choices": "yes",
    "schema": "5 tokens",
    "scores": "perplexity",
    "perplexity": "bits per byte",
    "comparison": "KL",
    "evaluation": "33.3%",
    "exam": "50.0%",
    "vision": "Łódź",
}
SHOWN_WITH_MEDIA = {
    "seen": "2 tokens",
    "heard": "whisper-tiny",
    "occlusion": "2 × 2 cells",
    "embeddings": "A tax.",
    "neighbours": "A cat.",
    "masks": "cat",
    "benchmark": "tiny",
    "simit": "five",
    "tuning": "held",
}
OF_REAL_MODELS = {
    "generation": "A river is a vital element",
    "choices": "yes",
    "scores": "The tide is out.",
    "comparison": "KL",
    "evaluation": "contains",
    "perplexity": "61.9",
    "ocr": "Nothing was found",
}


@pytest.fixture
def stored():
    return pickle.loads((DATA / "first-release.pickle").read_bytes())


@pytest.mark.parametrize("name", SHOWN)
def test_a_result_has_its_fields_its_frame_and_its_view(stored, name):
    result, frame = stored["results"][name], stored["frames"][name]
    for each in (result, pickle.loads(pickle.dumps(result))):
        assert type(each).__name__ in repr(each)
        assert SHOWN[name] in Page(each._repr_mimebundle_()["text/html"]).text
        assert each.to_frame()[frame.columns].to_csv() == frame.to_csv()
    if dataclasses.is_dataclass(result):
        assert [field.name for field in dataclasses.fields(result) if not hasattr(result, field.name)] == []


@pytest.mark.parametrize("name", ["generation", "choices", "schema"])
def test_a_generation_can_be_saved_in_the_present_format(stored, name, tmp_path):
    (old := stored["results"][name]).save(tmp_path / "new.json")
    new = nbkit.Generation.load(tmp_path / "new.json")
    pd.testing.assert_frame_equal(new.to_frame(), old.to_frame())
    assert (new.text, new.confidence) == (old.text, old.confidence)


def test_configs_and_a_chat_are_as_they_were(stored):
    configs = [nbkit.ModelConfig(n_ctx=512), nbkit.GenerationConfig(max_tokens=8), nbkit.SamplerConfig(top_k=3)]
    assert stored["configs"] == configs
    assert stored["chat"] == [{"role": "user", "content": "Hello"}]
    assert echoing().llm().generate("Hello there", config=stored["configs"][1]).text == "Hello th"


@pytest.fixture
def with_media():
    return pickle.loads(gzip.decompress((DATA / "first-release-media.pickle.gz").read_bytes()))


@pytest.mark.parametrize("name", SHOWN_WITH_MEDIA)
def test_a_result_with_media_has_its_frame_and_its_view(with_media, name):
    result, written = with_media["results"][name], with_media["frames"][name]
    columns = next(csv.reader(written.splitlines()))[result.to_frame().index.nlevels :]
    for each in (result, pickle.loads(pickle.dumps(result))):
        assert SHOWN_WITH_MEDIA[name] in Page(shown(each)).text
        assert without_addresses(each.to_frame()[columns].to_csv()) == without_addresses(written)


def test_sounds_pictures_and_the_other_configs_are_as_they_were(with_media):
    results = with_media["results"]
    assert results["heard"].audio == [with_media["sound"]]
    assert with_media["sound"].duration_s == 0.1
    assert results["seen"].images[0].getcolors() == [(256, (0, 128, 0))]
    assert results["masks"][0].mask.tolist() == np.eye(8, dtype=bool).tolist()
    configs = [nbkit.EmbeddingConfig(batch_size=2, truncate=True), nbkit.simit.SIMITConfig(k_max=2)]
    assert with_media["configs"] == configs


@pytest.mark.parametrize("name", OF_REAL_MODELS)
def test_a_real_models_result_opens_and_shows_in_a_new_process(name):
    """Nothing but the pickle imports nbkit there."""
    code = "import pickle, sys; print(ascii(pickle.load(sys.stdin.buffer)._repr_mimebundle_()['text/html']))"
    stored = (DATA / "0.1.0" / f"{name}.pickle").read_bytes()
    child = subprocess.run([sys.executable, "-c", code], input=stored, capture_output=True, check=True)
    assert OF_REAL_MODELS[name] in Page(ast.literal_eval(child.stdout.decode())).text


def test_a_real_models_file_says_what_its_pickle_does():
    loaded = nbkit.Generation.load(DATA / "0.1.0/generation.json")
    pickled = pickle.loads((DATA / "0.1.0/generation.pickle").read_bytes())
    pd.testing.assert_frame_equal(loaded.to_frame(), pickled.to_frame())
    assert (loaded.config, loaded.model, loaded.profile) == (pickled.config, pickled.model, pickled.profile)
    assert pickle.loads((DATA / "0.1.0/model-config.pickle").read_bytes()) == nbkit.ModelConfig(n_ctx=512)
    assert pickle.loads((DATA / "0.1.0/chat.pickle").read_bytes()) == nbkit.Chat([{"role": "user", "content": "Hello"}])


def shown(result):
    result = result.heatmap() if isinstance(result, nbkit.Embeddings) else result
    return result._repr_mimebundle_()["text/html"]


def without_addresses(text):
    return re.sub(r" at 0x\w+", "", text)
