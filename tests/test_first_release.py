"""What 0.1.0 pickled still opens whole and displays. The expected frames are those that it gave."""

import dataclasses
import pickle
from pathlib import Path

import pandas as pd
import pytest

import nbkit
from tests.support.echo import echoing
from tests.test_views import Page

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


@pytest.fixture
def stored():
    return pickle.loads((Path(__file__).with_name("data") / "first-release.pickle").read_bytes())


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
