"""`executor="ray"` on hosts that share no folder with the caller, and have no way to the hub."""

import json
import shutil
import time
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import psutil
import pytest
from PIL import Image

import nbkit
from nbkit import NbkitError
from nbkit.core import progress
from nbkit.core.files import cache_dir
from nbkit.sources.hub import HubRepo
from tests.models.test_variants import changed
from tests.support import seeing
from tests.support.adapters import save_adapter
from tests.support.cluster import ADDRESS, HOSTS, WORKERS, separate_hosts
from tests.support.reference import SMOL

pytestmark = pytest.mark.cluster
ROWS = 2000
RAY = {"executor": "ray", "address": ADDRESS}
GREEDY = {"temperature": 0, "max_tokens": 2}
NUMBERS = pd.DataFrame({"n": range(ROWS)}, index=[0, 1] * (ROWS // 2))


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with separate_hosts(tmp_path_factory.getbasetemp()) as running:
        yield running


@pytest.fixture
def cluster(hosts):
    hosts.start(*WORKERS)
    yield hosts
    assert hosts.attempts_to_leave() == 0


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Each row has another picture: a path in one column, or a PIL image in the other. One file is missing."""
    folder, draw = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    images = [Image.fromarray(draw.integers(0, 256, (4, 4, 3), np.uint8)).resize((56, 56)) for _ in range(ROWS)]
    for at, image in enumerate(images[1:], 1):
        image.save(folder / f"{at}.png")
    return pd.DataFrame({"path": [str(folder / f"{at}.png") for at in range(ROWS)], "image": images})


def half_way(action):
    """Listens to a run, and acts once. Afterwards, `done` has the number of rows that had been answered."""

    def listen(state):
        if not listen.done and state.total == ROWS and state.done >= ROWS // 2:
            listen.done = state.done
            action()

    listen.done = 0
    return listen


def named(cluster, host, title):
    found = []
    for process in cluster.processes(host):
        with suppress(psutil.Error):
            found += [process] * (title in " ".join(process.cmdline()))
    return found


def assert_same(result, expected):
    pd.testing.assert_frame_equal(result, expected, rtol=1e-3)


def assert_same_checkpoints(path, expected, rows):
    def read(file):
        saved = pd.DataFrame(map(json.loads, file.read_text().splitlines()[1:]))
        return saved.drop(columns=["time_s", "setup", "seed"]).sort_values("row", ignore_index=True)

    assert read(path)["row"].tolist() == list(rows)
    assert_same(read(path), read(expected))


def test_the_hosts_see_nothing_of_the_callers(cluster, tiny_gguf, tiny_folder):
    HubRepo(SMOL, None).fetch(["config.json"])
    for path in (tiny_folder, tiny_gguf, HubRepo(SMOL, None).snapshot(), nbkit.__file__):
        assert not any(cluster.sees(host, path) for host in HOSTS)
    assert all(cluster.sees(host, cache_dir()) for host in HOSTS)  # as an empty folder


def test_a_variant_answers_each_row_once_though_a_host_is_lost(cluster, tiny_folder, tmp_path):
    with nbkit.load(tiny_folder, n_threads=1) as llm:
        variant = changed(llm.with_adapter(save_adapter(tiny_folder, tmp_path / "lora"), scale=0.5))
        run = partial(variant.map, NUMBERS, "one {{n}}", **GREEDY)
        with progress.listening(listener := half_way(lambda: cluster.end("two"))):
            result = cluster.call(run, checkpoint=tmp_path / "there", **RAY)
        assert variant.stats.finished == 0
        assert_same(result, run(checkpoint=tmp_path / "here"))
    assert ROWS // 2 <= listener.done < ROWS * 0.6
    assert result["confidence"].nunique() > ROWS * 0.9
    assert_same_checkpoints(tmp_path / "there", tmp_path / "here", range(ROWS))
    assert cluster.files_on("one") == []
    assert cluster.files_on("two")  # until the next run there


def test_images_are_evaluated_once_though_a_worker_is_killed(cluster, pictures, tmp_path):
    seeing.saved_model("llava", tmp_path)
    with nbkit.load(tmp_path, n_threads=1) as vlm:
        expected = vlm.map(pictures, "What?", images="path", checkpoint=tmp_path / "here", **GREEDY)
        frame = pictures.assign(answer=expected["output"].where(pictures.index % 4 > 0, "nothing of the kind"))
        run = partial(nbkit.evaluate, vlm, frame, "What?", images="path", metric=lambda text, right: text in right)
        with progress.listening(listener := half_way(lambda: named(cluster, "one", "ray::MapWorker")[0].kill())):
            result = cluster.call(run, checkpoint=tmp_path / "there", max_tokens=2, **RAY)
        assert_same(result.to_frame(), run(checkpoint=tmp_path / "here", max_tokens=2).to_frame())
    assert ROWS // 2 <= listener.done < ROWS * 0.6
    assert expected["output"].nunique() > 20
    assert_same_checkpoints(tmp_path / "there", tmp_path / "here", range(1, ROWS))
    assert [cluster.files_on(host) for host in WORKERS] == [[], []]


def test_a_gguf_and_its_projector_see_pil_images(cluster, pictures, tmp_path):
    seeing.saved_model("idefics3", tmp_path)
    model = shutil.copy(converted := nbkit.convert(tmp_path, "llama_cpp", "f32"), tmp_path / "model.gguf")
    (tmp_path / "eyes").mkdir()
    projector = shutil.copy(str(converted).replace("f32.gguf", "mmproj-f32.gguf"), tmp_path / "eyes/own.gguf")
    with nbkit.load(model, projector=projector, n_threads=1, n_seq_max=1) as vlm:
        run = partial(vlm.map, pictures[:40], "{{image}} What?", **GREEDY)
        assert_same(result := cluster.call(run, **RAY), run())
    assert result["confidence"].nunique() == 40


@pytest.mark.parametrize("options", [{}, {"quant": "q8_0", "n_seq_max": 1}], ids=["as it is", "converted"])
def test_a_hub_model_is_sent_once_to_each_host(cluster, options):
    before = {host: cluster.received_bytes(host) for host in WORKERS}
    size = sum(path.stat().st_size for path in HubRepo(SMOL, None).fetch(["model.safetensors"]).iterdir())
    size += nbkit.convert(SMOL, "llama_cpp").stat().st_size if options else 0
    with nbkit.load(SMOL, n_threads=1, **options) as llm:
        run = partial(llm.map, NUMBERS[:36], "What comes after {{n}}?", temperature=0, max_tokens=6)
        assert_same(cluster.call(run, **RAY), run())
    for host in WORKERS:
        assert (cluster.received_bytes(host) - before[host]) / size == pytest.approx(1, abs=0.1)
        assert cluster.files_on(host) == []


def test_an_interrupt_leaves_no_files_and_no_actors(cluster, tiny_gguf):
    def interrupt():
        held.extend(path.name for host in WORKERS for path in cluster.files_on(host))
        raise KeyboardInterrupt

    held = []
    with nbkit.load(tiny_gguf) as llm, progress.listening(half_way(interrupt)), suppress(KeyboardInterrupt):
        cluster.call(llm.map, NUMBERS, "one {{n}}", **GREEDY, **RAY)
    assert tiny_gguf.name in held
    for _ in range(600):
        if not (
            left := [each for host in WORKERS for each in cluster.files_on(host) + named(cluster, host, "::Store")]
        ):
            break
        time.sleep(0.1)
    assert left == []


def test_hosts_with_no_nbkit_or_another_are_named(cluster, tiny_gguf):
    one, two = map(cluster.package_on, WORKERS)
    one.rename(one.with_name("aside"))
    (two / "more.py").write_text("more = 1")
    try:
        with nbkit.load(tiny_gguf) as llm, pytest.raises(NbkitError) as caught:
            cluster.call(llm.map, NUMBERS[:2], "{{n}}", **RAY)
    finally:
        one.with_name("aside").rename(one)
        (two / "more.py").unlink()
    assert f"one ({HOSTS['one']}) has no nbkit" in str(caught.value)
    assert f"two ({HOSTS['two']}) has other code as nbkit {nbkit.__version__}" in str(caught.value)
