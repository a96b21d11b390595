"""A vLLM server that nbkit starts."""

import sys

import psutil
import pytest

from nbkit import ModelConfig, NbkitError
from nbkit.engines.servers import vllm_process
from tests.processes.test_child import survivors
from tests.support import real_servers
from tests.support import reference as expected
from tests.support.kernel import Kernel
from tests.support.reference import SMOL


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
