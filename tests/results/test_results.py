"""Results as data: profiles, files, frames and pickles."""

import json
import math
import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from nbkit import Alternative, Generation, GenerationConfig, ModelInfo, NbkitError, ProfilingData, Token
from nbkit.decoding import jobs
from nbkit.decoding.detokenizer import Step
from tests.support.scripted import saying, with_logits

SAVED_V1 = Path(__file__).parents[1] / "data" / "generation-v1.json"


@pytest.fixture
def generation():
    return saying("Hé", "llo", "\n").llm().generate("x", stop=["zz", 3], accept=lambda token: True)


def timed(monkeypatch, *times):
    clock = SimpleNamespace(perf_counter=iter([0, *times, times[-1]]).__next__)
    monkeypatch.setattr(jobs, "time", clock)
    job = jobs.GenerationJob(ModelInfo(source="m", backend="b"), GenerationConfig(max_tokens=len(times)))
    for _ in times:
        job.add(Step(piece=b"a"))
    job.cancel()
    return job.result().profile


def test_decoding_speed_counts_the_gaps_between_tokens(monkeypatch):
    profile = timed(monkeypatch, 1.0, 1.1, 1.2)
    assert (profile.ttft_s, profile.decoding_speed) == pytest.approx((1.0, 10))
    assert timed(monkeypatch, 1.0).decoding_speed is None


def test_prefill_speed_counts_only_computed_tokens():
    assert ProfilingData(prompt_tokens=100, cached_tokens=64, prompt_time_s=0.5).prefill_speed == 72
    assert ProfilingData().prefill_speed is ProfilingData().real_time_factor is None


def test_only_the_first_request_carries_the_load_time():
    llm = saying("a").llm()
    assert [llm.generate("x").profile.load_time_s is None for _ in range(2)] == [False, True]


def test_confidence_is_a_geometric_mean_without_the_end_token():
    llm = with_logits([math.log(0.5), math.log(0.4), math.log(0.1)]).llm()
    generation = llm.generate("x", temperature=0, presence_penalty=9, stop=2)
    assert (generation.confidence, generation.end_token.id) == (pytest.approx(math.sqrt(0.2)), 2)
    assert saying().llm().generate("x").confidence is None


def test_results_survive_pickling_saving_and_dicts(generation, tmp_path):
    generation.save(tmp_path / "new folder" / "g.json")
    assert Generation.load(tmp_path / "new folder" / "g.json") == generation
    assert pickle.loads(pickle.dumps(generation)) == generation
    assert ProfilingData.from_dict(json.loads(json.dumps(generation.profile.to_dict()))) == generation.profile


def test_odd_logprobs_are_strict_json_and_look_different(generation, tmp_path):
    odd = [None, -math.inf, math.nan]
    tokens = [Token(1, "a", i, logprob, top=[Alternative(2, "b", -math.inf)]) for i, logprob in enumerate(odd)]
    replace(generation, tokens=tokens).save(tmp_path / "g.json")
    json.loads((tmp_path / "g.json").read_text(), parse_constant=pytest.fail)
    loaded = Generation.load(tmp_path / "g.json")
    assert repr(loaded.tokens) == repr(tokens)
    html = loaded.heatmap().html
    assert html.count("dotted #888' title='unknown") == 2
    assert html.count("solid #5a6eff' title='impossible") == 1


def test_a_version_2_file_opens_with_its_media():
    loaded = Generation.load(SAVED_V1.with_name("generation-v2.json"))
    assert (loaded.text, loaded.config.detail, loaded.config.draft) == ("ok", "low", True)
    assert [(image.size, image.getpixel((0, 0))) for image in loaded.images] == [((3, 2), (10, 20, 30))]
    assert loaded.audio[0].samples.tolist() == pytest.approx([0.5] * 16, abs=1e-4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_version_1_file_opens_whole(tmp_path, encoding):
    text = SAVED_V1.read_text(encoding="utf-8")
    (tmp_path / "g.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    loaded, stored = Generation.load(tmp_path / "g.json"), json.loads(text)
    assert (loaded.text, loaded.seed, loaded.stop_reason) == (stored["text"], 0, "eos")
    assert (loaded.model.backend, loaded.end_token.text) == ("transformers", "<|im_end|>")
    assert loaded.prompt_ids == stored["prompt_ids"]
    assert loaded.profile.decoding_speed == stored["profile"]["decoding_speed"]
    assert [t.top[1].logprob for t in loaded.tokens] == [t["top"][1]["logprob"] for t in stored["tokens"]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "not whole JSON"),
        (lambda text: "[1]", "not a saved nbkit generation"),
        (lambda text: text.replace('"version": 1', '"version": 99', 1), "version 99.*Upgrade"),
        (lambda text: text.replace('"tokens"', '"tokes"'), "damaged.*tokens"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, change, message):
    (tmp_path / "g.json").write_text(change(SAVED_V1.read_text()))
    with pytest.raises(NbkitError, match=message):
        Generation.load(tmp_path / "g.json")


def test_a_failed_save_leaves_nothing_behind(generation, tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(NbkitError, match="Cannot write"):
        generation.save(tmp_path / "taken")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_a_frame_has_one_row_a_token(generation):
    frame = generation.to_frame()
    assert frame["text"].tolist() == ["Hé", "llo", "\n"]
    assert frame["probability"].tolist() == pytest.approx([1, 1, 1])
    assert list(saying().llm().generate("x").to_frame()) == list(frame)
    assert saying().llm().score("ab").to_frame()["rank"].isna().tolist() == [True, False]
