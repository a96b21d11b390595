"""`executor="ray"` on real clusters, which stay on loopback."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import polars as pl
import psutil
import pytest

import nbkit
from nbkit import NbkitError
from nbkit.core import progress
from nbkit.models.base import client_of
from nbkit.models.mapping.cluster import RayExecutor, local_environment
from tests.models.test_variants import changed
from tests.support.kernel import ROOT

GREEDY = {"temperature": 0, "max_tokens": 40, "min_tokens": 40}
FRAME = pd.DataFrame({"n": [None, *map(str, range(1, 320))]}, index=[0, 1] * 160)
CLUSTER = """
import sys, ray
sizes = {"num_cpus": 2, "num_gpus": int(sys.argv[2]), "resources": {"TPU": 0}, "object_store_memory": 10**8}
ray.init("local", include_dashboard=False, _temp_dir=sys.argv[1], **sizes)
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def llm(tiny_gguf):
    with nbkit.load(tiny_gguf, n_threads=1) as model:
        yield model


@pytest.fixture(autouse=True)
def logged(tmp_path, monkeypatch):
    """What the cluster's processes log of a kind. None of them may try an address other than loopback."""
    (log := tmp_path / "log").touch()
    monkeypatch.setenv("NBKIT_TEST_LOG", str(log))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.syspath_prepend(ROOT / "tests/support/watched")

    def of_kind(kind):
        return [line.split()[1] for line in log.read_text().splitlines() if line.startswith(kind)]

    yield of_kind
    assert of_kind("outside") == []


def assert_same(result, expected):
    pd.testing.assert_frame_equal(result, expected, rtol=1e-3)


def assert_ended(processes):
    _, alive = psutil.wait_procs(processes, timeout=3)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


def test_two_workers_give_the_local_answers_and_survive_losing_one(llm, logged, tmp_path):
    expected, path, others = llm.map(FRAME, "one {{n}}", **GREEDY), tmp_path / "rows", psutil.Process().children(True)
    llm.map(FRAME[:10], "one {{n}}", checkpoint=path, **GREEDY)
    killed, cluster, listening = [], [], set()

    def kill_a_worker(state):
        if state.done > 10 and not killed:
            killed.append(state.done)
            os.kill(int(logged("load")[0]), signal.SIGKILL)
            cluster.extend(set(psutil.Process().children(True)) - set(others))
            pids = {each.pid for each in cluster}
            listening.update(c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN")

    before = llm.stats.finished
    with progress.listening(kill_a_worker):
        result = llm.map(FRAME, "one {{n}}", executor="ray", workers=2, checkpoint=path, **GREEDY)
    assert_same(result, expected)
    assert killed[0] < 100
    assert len(logged("load")) == len(set(logged("load"))) in (2, 3)
    assert llm.stats.finished == before
    assert len(path.read_text().splitlines()) == 1 + 319
    assert listening
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert_ended(cluster)


def test_a_worker_runs_the_variant_and_not_its_parent(tiny_folder, logged, tmp_path):
    with nbkit.load(tiny_folder) as llm:
        variant, options = changed(llm), {"checkpoint": tmp_path / "rows", **GREEDY}
        result = variant.map(FRAME[:6], "one {{n}}", executor="ray", workers=1, **options)
        assert_same(variant.map(FRAME[:6], "one {{n}}", **options), result)
        assert (len(logged("load")), variant.stats.finished) == (1, 0)
        assert_same(result, variant.map(FRAME[:6], "one {{n}}", **GREEDY))
        assert result["output"].tolist() != llm.map(FRAME[:6], "one {{n}}", **GREEDY)["output"].tolist()


def test_workers_draw_the_samples_and_the_caller_counts_their_votes(llm):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    options = {"schema": schema, "samples": 5, "seed": 0, "vote_on": lambda text: "1" in text}
    rows, template = FRAME[:6].reset_index(drop=True), [{"role": "user", "content": "one {{n}}"}]
    result = llm.map(pl.from_pandas(rows), template, executor="ray", workers=1, **options).to_pandas()
    assert_same(result, llm.map(pl.from_pandas(rows), template, **options).to_pandas())
    assert result[["agreement", "p_field_n"]].count().tolist() == [5, 5]


@contextmanager
def cluster_with(gpus, monkeypatch, *first_on_path):
    """Ray takes its word for the GPUs."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        path = os.pathsep.join([*map(str, first_on_path), *sys.path])
        env = {**os.environ, **local_environment(Path(folder)), "PYTHONPATH": path}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLUSTER, folder, str(gpus)], env=env, **pipes) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address
            assert head.poll() is None


@pytest.mark.parametrize(
    ("device", "gpus", "reserved"), [("cpu", 2, ["none"]), ("gpu", 2, ["0", "1"]), ("gpu", 0, ["none"])]
)
def test_a_given_cluster_is_used_and_left_running(llm, logged, monkeypatch, tmp_path, device, gpus, reserved):
    monkeypatch.setenv("NBKIT_CACHE_DIR", str(tmp_path / "cache"))
    options = {"choices": ["one", "two"], "temperature": 0}
    monkeypatch.setattr(client_of(llm), "info", replace(llm.info, device=device))
    with cluster_with(gpus, monkeypatch) as address:
        result = llm.map(FRAME[:40], "one {{n}}", executor="ray", address=address, **options)
        assert [list(host.iterdir()) for host in tmp_path.glob("cache/loading/*")] == [[]]
    given = logged("gpus")  # one worker may finish the rows before the other has loaded
    assert 0 < len(given) == len(set(given))
    assert set(given) <= set(reserved)
    assert str(os.getpid()) not in logged("load")
    assert_same(result, llm.map(FRAME[:40], "one {{n}}", **options))


def test_a_node_with_another_nbkit_is_named(llm, monkeypatch, tmp_path):
    (other := tmp_path / "lib/nbkit").mkdir(parents=True)
    (other / "__init__.py").write_text('__version__ = "0.0.1"\nraise ImportError')
    monkeypatch.chdir(tmp_path)  # Ray puts the driver's folder on the workers' path
    with cluster_with(0, monkeypatch, other.parent) as address, pytest.raises(NbkitError) as caught:
        llm.map(FRAME[:2], "{{n}}", executor="ray", address=address)
    assert "(127.0.0.1) has nbkit 0.0.1. Install" in str(caught.value)


@pytest.mark.parametrize(
    ("backend", "device", "asked", "expected"),
    [
        ("vllm", None, None, (True, None)),
        ("vllm", "http://127.0.0.1:1", None, (False, None)),
        ("transformers", "cuda:1", "cuda:1", (True, "cuda")),
        ("transformers", "cuda:1,3", None, (True, "cuda:0,1")),
        ("onnx", "dml", "dml:1", (True, "dml")),
        ("mlx", "gpu", None, (True, None)),
    ],
)
def test_which_models_want_a_gpu(llm, monkeypatch, backend, device, asked, expected):
    plans = []
    monkeypatch.setattr(RayExecutor, "run", lambda self, *_: plans.append(self._plan))
    monkeypatch.setattr(client_of(llm), "info", replace(llm.info, backend=backend, device=device))
    monkeypatch.setattr(client_of(llm).origin, "config", replace(client_of(llm).origin.config, device=asked))
    llm.map(FRAME[1:2], "{{n}}", executor="ray")
    assert [(plan.on_gpu, plan.config.device) for plan in plans] == [expected]


def test_workers_on_a_local_cluster_never_wait_for_gpus_that_it_lacks(monkeypatch):
    from nbkit.models import ray_driver as driver  # Ray is slow to import

    def shares(workers, **options):
        plan = SimpleNamespace(on_gpu=True, address=None, workers=workers, config=nbkit.ModelConfig(**options))
        return driver._resources(plan)

    resources = {"CPU": 12, "GPU": 2}
    monkeypatch.setattr(driver.ray, "nodes", lambda: [{"Alive": True, "Resources": resources}])
    monkeypatch.setattr(driver.ray, "available_resources", lambda: resources)
    assert [shares(None), shares(3), shares(None, tensor_parallel_size=2)] == [(2, 6, 1), (3, 4, 0.5), (1, 12, 2)]
    with pytest.raises(NbkitError, match="need 4 GPUs, and Ray finds 2"):
        shares(2, tensor_parallel_size=2)


def test_no_cluster_starts_for_rows_that_are_done(llm, logged, tmp_path):
    expected = llm.map(FRAME[:3], "{{n}}", checkpoint=tmp_path / "rows", max_tokens=2)
    assert_same(llm.map(FRAME[:3], "{{n}}", checkpoint=tmp_path / "rows", max_tokens=2, executor="ray"), expected)
    assert logged("load") == []


@pytest.mark.parametrize(
    ("options", "message"),
    [({"workers": 0}, "workers"), ({"accept": bool}, "accept"), ({"address": "ray://127.0.0.1:1"}, "Ray Client")],
)
def test_what_cannot_run_on_ray_is_refused(llm, options, message):
    with pytest.raises(NbkitError, match=message):
        llm.map(FRAME, "{{n}}", executor="ray", **options)
