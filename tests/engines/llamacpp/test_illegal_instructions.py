"""Builds of llama.cpp that die of SIGILL, as those for AMX do when gcc 12 compiled them."""

import json
import os
import shutil
import signal
import subprocess
import sys

import llama_cpp
import psutil
import pytest
import transformers

import nbkit
from nbkit.core import progress
from nbkit.engines.llamacpp.inspection import TOOLS
from nbkit.processes.child import Child
from tests.support import reference as expected
from tests.support.kernel import ROOT

TEXT = "one two three see the sunset"


@pytest.fixture
def quantized(tiny_folder, tmp_path):
    """A new copy, of which nothing is known yet."""
    return shutil.copy(nbkit.convert(tiny_folder, "llama_cpp", "q8_0"), tmp_path / "m.gguf")


def break_build(monkeypatch, when):
    monkeypatch.setenv("NBKIT_TEST_ILLEGAL", when)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "tests/support/illegal"), str(ROOT)]))


@pytest.mark.parametrize("when", ["prompt", "token"])
def test_a_model_runs_though_the_repacked_kernels_die(quantized, tiny_folder, tiny_tokenizer, monkeypatch, when):
    break_build(monkeypatch, when)
    program = f"""
import nbkit
llm = nbkit.load({str(quantized)!r})
assert len(llm.generate("one", min_tokens=3, max_tokens=3).tokens) == 3
assert len(nbkit.load({str(quantized)!r}, task="embed").embed(["one two", "see"])) == 2
print([token.logprob for token in llm.score({TEXT!r}).tokens[1:]])
"""
    printed = subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE).stdout
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    assert json.loads(printed) == pytest.approx(expected.logprobs(model, tiny_tokenizer.encode(TEXT)), abs=0.3)


def test_weights_are_repacked_exactly_where_a_real_model_survives_it(quantized, monkeypatch):
    program = f"""
import llama_cpp
llama_cpp.Llama({str(quantized)!r}, verbose=False).eval(list(range(10, 50)))
"""
    sound = subprocess.run([sys.executable, "-c", program], cwd=quantized.parent).returncode == 0
    real, asked = llama_cpp.llama_model_load_from_file, []

    def load(path, params):
        asked.append(params.use_extra_bufts)
        return real(path, params)

    monkeypatch.setattr(llama_cpp, "llama_model_load_from_file", load)
    nbkit.load(quantized).close()
    assert asked == [sound]


def test_the_trial_model_takes_every_tensor_type():
    from_llama_cpp = "f32 f16 bf16 q4_0 q4_1 q5_0 q5_1 q8_0 q2_K q3_K q4_K q5_K q6_K iq1_s iq2_xxs iq3_s iq4_nl iq4_xs"
    with Child(TOOLS, "try_decoding", [*from_llama_cpp.split(), "tq2_0", "mxfp4", "i32"], False) as trial:
        assert trial.receive() is None


@pytest.mark.parametrize("when", ["any", "import"])
@pytest.mark.parametrize("task", [None, "embed"])
def test_a_build_that_dies_either_way_is_named(quantized, monkeypatch, when, task):
    break_build(monkeypatch, when)
    with pytest.raises(nbkit.NbkitError, match=r"SIGILL.*instructions.*pip install") as caught:
        nbkit.load(quantized, task=task)
    assert "Download" not in str(caught.value)


def test_a_benchmark_names_what_killed_its_process(quantized):
    before = set(psutil.Process().children())

    def kill(state):
        if "100 prompt tokens, warming up" in state.label:
            for child in set(psutil.Process().children()) - before:
                child.rlimit(psutil.RLIMIT_CORE, (0, 0))
                child.send_signal(signal.SIGILL)

    with progress.listening(kill), pytest.raises(nbkit.NbkitError, match="SIGILL") as caught:
        nbkit.bench(quantized, prompt_tokens=100, new_tokens=2, repeats=200)
    assert "memory" not in str(caught.value)
