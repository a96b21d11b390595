"""Backends whose engine is a child process: gemma.cpp's stand-in, and vLLM."""

import math
import sys
import time

import psutil
import pytest
from PIL import Image

import nbkit
from nbkit import ModelConfig, NbkitError
from nbkit.backends.servers import vllm_process
from tests.support import real_servers
from tests.support import reference as expected
from tests.support.kernel import Kernel
from tests.support.reference import SMOL


def survivors(processes, timeout=40):
    deadline = time.monotonic() + timeout
    while True:
        alive = psutil.wait_procs(processes, timeout=0.2)[1]
        alive = [process for process in alive if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
        if not alive or time.monotonic() > deadline:
            return alive


class TestGemmaCpp:
    def test_it_streams_greedily_with_probabilities_by_default(self, gemma_weights):
        with nbkit.load(gemma_weights.parent) as llm:
            generation = llm.generate("short")
            filtered = llm.generate("short", accept=lambda token: token in (386, 107))
        assert (generation.text, generation.stop_reason, generation.end_token.id) == ("The sky", "eos", 107)
        assert (generation.tokens[0].logprob, generation.config.temperature) == (math.log(0.75), None)
        assert (filtered.text, filtered.confidence) == (" is is", None)

    def test_an_abort_keeps_the_text_and_the_next_request_works(self, gemma_weights):
        with nbkit.load(gemma_weights) as llm:
            with pytest.raises(NbkitError, match=r"gemma\.cpp stopped.*Assertion failed"):
                llm.generate("crash")
            assert llm.last.text == "The sky"
            with pytest.raises(NbkitError, match="ZeroDivisionError"):
                llm.generate("short", accept=lambda token: 1 / 0)
            assert llm.generate("short").text == "The sky"

    def test_sampled_requests_gather_into_a_batch_and_leak_nothing(self, gemma_weights):
        with nbkit.load(gemma_weights) as llm:
            busy = llm.stream("hi", max_tokens=200, accept=lambda token: token == 384)
            next(busy)
            streams = [llm.stream("hi", temperature=1, max_tokens=30) for _ in range(4)]
            texts = {stream.result().text for stream in streams}
            assert (len(texts), gemma_weights.with_suffix(".log").read_text().split()) == (4, ["4"])
            assert llm.generate("short").confidence == pytest.approx(0.75)

    def test_a_bad_or_cancelled_request_does_not_hold_up_the_others(self, gemma_weights):
        with nbkit.load(gemma_weights) as llm:
            endless = llm.stream("hi", temperature=1, max_tokens=10**6)
            good, bad = (llm.stream(prompt, temperature=1, max_tokens=3) for prompt in ("ok", "a " * 9000))
            endless.close()
            assert (good.result().stop_reason, good.result().profile.generated_tokens) == ("length", None)
            with pytest.raises(NbkitError, match="9000 tokens"):
                list(bad)

    def test_an_image_reaches_weights_that_see_and_no_later_prompt(self, gemma_weights, tmp_path):
        (seeing := tmp_path / "pali.sbs").write_bytes(b"SBS\n")
        image = Image.new("RGB", (30, 10), (1, 2, 3))
        with nbkit.load(seeing, task="vlm") as vlm:
            vlm.generate("hi", temperature=1, max_tokens=2)
            answer = vlm.generate("caption", images=image)
            assert (answer.text, answer.stop_reason) == ("caption (10, 30, 3) [1.0, 2.0, 3.0]", "eos")
            assert vlm.generate("short").text == "The sky"
            with pytest.raises(NbkitError, match="one image"):
                vlm.generate("caption", images=[image, image])
        with nbkit.load(gemma_weights) as llm, pytest.raises(NbkitError, match="no image with these weights"):
            llm.generate("caption", images=image)

    def test_closing_ends_the_child(self, gemma_weights):
        before = set(psutil.Process().children())
        with nbkit.load(gemma_weights):
            (child,) = set(psutil.Process().children()) - before
        assert not child.is_running()

    def test_bad_weights_are_explained(self, gemma_weights):
        (bad := gemma_weights.with_name("bad.bin")).write_bytes(b"junk")
        with pytest.raises(NbkitError, match="BlobStore"):
            nbkit.load(bad, backend="gemma_cpp")


def test_a_missing_gemma_module_says_where_to_get_it(tmp_path):
    (tmp_path / "m.sbs").write_bytes(b"SBS\n")
    with pytest.raises(NbkitError, match=r"google/gemma\.cpp"):
        nbkit.load(tmp_path / "m.sbs")


def test_vllms_arguments_pass_through_but_not_its_address():
    more = {"enforce_eager": True, "enable-prefix-caching": False, "compilation_config": {"mode": 0}}
    config = ModelConfig(quant="AWQ", tensor_parallel_size=2, gpu_memory_utilization=0.5, engine_args=more)
    assert vllm_process._arguments(config) == [
        "--quantization=awq",
        "--tensor-parallel-size=2",
        "--gpu-memory-utilization=0.5",
        "--max-logprobs=100",
        "--enforce-eager",
        "--no-enable-prefix-caching",
        '--compilation-config={"mode": 0}',
    ]
    with pytest.raises(NbkitError, match="host itself"):
        vllm_process._arguments(ModelConfig(engine_args={"host": "localhost"}))


@pytest.fixture
def stuck_vllm(tmp_path):
    """The environment of a kernel in which vLLM starts a worker, and never becomes ready."""
    module = tmp_path / "vllm/entrypoints/openai/api_server.py"
    module.parent.mkdir(parents=True)
    module.write_text(
        "import subprocess, sys, time\n"
        "if '--broken' in sys.argv: raise ValueError('no such GPU')\n"
        "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(120)'])\n"
        "print('(Worker pid=1) INFO 01-01 00:00:00 [a.py:1] Warming up'); time.sleep(120)"
    )
    return {"NBKIT_VLLM_PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}


def test_vllms_start_up_is_shown_and_an_interrupt_or_failure_ends_it(stuck_vllm, tiny_folder):
    line, started = f"%model '{tiny_folder}' --backend vllm", []
    with Kernel(env=stuck_vllm) as kernel:
        kernel.check("%load_ext nbkit")

        def warming_up(cell):
            started[:] = psutil.Process(kernel.manager.provisioner.pid).children(recursive=True)
            return "Starting vLLM: Warming up" in cell.text

        kernel.interrupt_when(line, warming_up)
        assert (len(started), survivors(started)) == (3, [])
        assert "ValueError: no such GPU" in kernel.run(f"{line} --engine-arg broken").printed("stderr")


@pytest.mark.vllm
def test_real_vllm_scores_like_transformers_and_dies_with_its_kernel(reference, tokenizer):
    text = "A fox 🦊 (狐) ran."
    with Kernel(env=real_servers.VLLM_ENV) as kernel:
        options = "--dtype float32 --n-ctx 256 --engine-arg enforce_eager --as llm"
        cell = kernel.check(f"%load_ext nbkit\n%model {SMOL} --backend vllm {options}")
        assert sum("Starting vLLM: " in frame["content"]["data"]["text/plain"] for frame in cell.frames) > 3
        assert "perplexity" in kernel.check(f"%%score\n{text}").text
        wanted = expected.logprobs(reference, tokenizer.encode(text))
        assert kernel.value("[t.logprob for t in _scores.tokens[1:]]") == pytest.approx(wanted, abs=0.01)
        assert kernel.value("llm.server_stats()['vllm:num_requests_running']") == 0
        process = psutil.Process(kernel.manager.provisioner.pid)
        started = process.children(recursive=True)
        process.kill()
        assert (len(started) >= 3, survivors(started)) == (True, [])
