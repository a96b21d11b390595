"""Images after a sliding window has filled, and sounds longer than a processor keeps."""

import base64
import importlib.util
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers

import nbkit
from nbkit.engines.transformers.audio_limit import AudioLimit
from tests.engines.test_multimodal import BLUE, GREEDY, RED, assert_matches
from tests.support import seeing
from tests.support.http_stand_ins import Sampling
from tests.support.kernel import ROOT

LATE = ["one two " * 50, RED, "see", BLUE, "the sun"]


def tone(seconds):
    return np.sin(np.arange(int(seconds * 16000)) / 5, dtype=np.float32)


def assert_same(llm, model, processor, parts):
    given = [nbkit.open_audio(p, rate=16000) if isinstance(p, np.ndarray) else p for p in parts]
    assert_matches(llm.generate(given, **GREEDY), model, seeing.inputs_for(processor, parts))


def assert_takes_30_s(llm, model, processor):
    assert_same(llm, model, processor, [tone(30), "What?"])
    for sound in (tone(45), np.concatenate([tone(2), np.zeros(43 * 16000, np.float32)])):
        with pytest.raises(nbkit.NbkitError, match=r"lasts 45\.0 s, and this model takes 30 s"):
            llm.generate([nbkit.open_audio(sound, rate=16000), "What?"])


def test_gemma_3_reads_an_image_after_its_window_has_filled(tmp_path):
    """It is transformers 5.15, which `make test-colab` has, that needs help with this."""
    model, processor = seeing.saved_model("gemma3", tmp_path)
    for source, options in [(tmp_path, {"backend": "transformers"}), (model, {"tokenizer": processor})]:
        with nbkit.load(source, **options) as vlm:
            assert_same(vlm, model, processor, LATE)
    assert not model.get_decoder()._forward_pre_hooks


def check_gemma_4():
    model, processor = seeing.saved_model("gemma4", Path.cwd())
    with nbkit.load(Path.cwd(), backend="transformers") as llm:
        assert_same(llm, model, processor, [*LATE, tone(2)])
        assert_takes_30_s(llm, model, processor)


def test_gemma_4_reads_late_media_and_refuses_a_long_sound(tmp_path):
    """Its processor needs torchvision, which only the second torch has, or Colab's."""
    paths = [ROOT] if importlib.util.find_spec("torchvision") else [ROOT / ".venv/timm", ROOT]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-c", "import tests.engines.test_late_and_long_media as t; t.check_gemma_4()"]
    child = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-3000:]


def test_qwen2_audio_refuses_a_long_sound(tmp_path):
    model, processor = seeing.saved_model("qwen2_audio", tmp_path)
    with nbkit.load(tmp_path, backend="transformers") as llm:
        assert_takes_30_s(llm, model, processor)


@pytest.mark.parametrize(
    ("name", "settings", "options", "limit"),
    [
        ("Gemma3nAudio", {}, {}, "30"),
        ("Gemma4Audio", {"dither": 1e-4}, {"max_length": 200_000}, "12.5"),
        ("Whisper", {"chunk_length": 8}, {"do_normalize": True}, "8"),
        ("Whisper", {}, {"truncation": False, "padding": "longest"}, None),
        ("Phi4Multimodal", {}, {}, None),
    ],
)
def test_a_cut_is_found_wherever_it_is(name, settings, options, limit):
    extractor = getattr(transformers, f"{name}FeatureExtractor")(**settings)
    hearing = AudioLimit(lambda samples: extractor([samples], sampling_rate=16000, return_tensors="pt", **options))
    hearing.require_whole(int(float(limit or 45.03) * 16000))
    if limit:
        with pytest.raises(nbkit.NbkitError, match=f"takes {limit} s"):
            hearing.require_whole(45 * 16000)


class Listening(Sampling):
    """A vLLM whose model makes `count(seconds)` tokens of a sound."""

    def __init__(self, count):
        super().__init__("vllm")
        self.count = count

    def answer(self, method, path, body, handler):
        if path == "/tokenize" and isinstance(parts := body.get("messages", [{}])[0].get("content"), list):
            files = (base64.b64decode(part["input_audio"]["data"]) for part in parts if "input_audio" in part)
            return 200, {"tokens": [7] * (5 + sum(self.count(nbkit.open_audio(file).duration_s) for file in files))}
        return super().answer(method, path, body, handler)


@pytest.mark.parametrize(
    ("count", "limit"),
    [
        (lambda seconds: 188, 30),
        (lambda seconds: int(25 * min(seconds, 40)), 40),
        (lambda seconds: 375 * math.ceil(seconds / 30), None),
        (lambda seconds: 1, None),
    ],
)
def test_a_cut_on_vllm_is_found_from_its_counts(count, limit):
    with Listening(count).serving() as url, nbkit.load(url) as llm:
        assert llm.generate([nbkit.open_audio(tone(limit or 45), rate=16000), "What?"], max_tokens=1).text == "a"
        if limit:
            with pytest.raises(nbkit.NbkitError, match=f"takes {limit} s"):
                llm.generate([nbkit.open_audio(tone(45), rate=16000), "What?"])
