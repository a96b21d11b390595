"""A model's files on their way to a node, without Ray. `test_cluster.py` sends them to real ones."""

import json
import os
import shutil
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

import nbkit
from nbkit import NbkitError
from nbkit.models.base import client_of
from nbkit.models.mapping import shipping
from nbkit.models.mapping.cluster import RayExecutor
from nbkit.models.mapping.shipping import File, Mirror, Sender, Shipment
from nbkit.sources import conversions
from nbkit.sources.source import Source
from tests.models.test_variants import changed
from tests.support.adapters import save_adapter, scores
from tests.support.hub import as_the_hub, files_of


@pytest.fixture
def caller(tmp_path, monkeypatch):
    """The folder of all that the caller has."""
    monkeypatch.setenv("NBKIT_CACHE_DIR", str(tmp_path / "caller/cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "caller/hub"))
    (tmp_path / "caller").mkdir()
    return tmp_path / "caller"


def plan_of(llm):
    plans = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RayExecutor, "run", lambda self, *_: plans.append(self._plan))
        llm.map([{"n": 1}], "{{n}}", executor="ray", address="auto")
    return plans[0]


def sent_files(llm, caller):
    """The names of what is sent, once it has given the same numbers on a node where the caller's files are gone."""
    from nbkit.models.ray_driver import load_model  # Ray is slow to import

    plan, expected, node = plan_of(llm), scores(llm), caller.with_name("node")
    os.environ["NBKIT_CACHE_DIR"] = str(node)
    with closing(Mirror(plan.shipment)) as mirror, pytest.MonkeyPatch.context() as patch:
        patch.setattr(mirror, "candidates", dict)
        patch.setattr("nbkit.engines.converting.run", None)  # a node may be unable to fetch a converter
        delivery = Sender(plan.shipment).fill(mirror, lambda *_: None)
        shutil.rmtree(caller)
        with load_model(plan, delivery) as there:
            assert scores(there) == pytest.approx(expected, abs=1e-5)
    assert files_of(node) == {}
    return {file.path.name for file in plan.shipment.files}


def litter(folder, *more):
    for name in (".env", "server.key", "id_rsa", "rows.csv", "api_tokens.json", "token.txt", "train.py", *more):
        (folder / name).write_text("not the model's")


def test_an_onnx_folder_goes_without_what_lies_beside_it(caller, tiny_folder):
    folder = shutil.copytree(nbkit.convert(tiny_folder, "onnx"), caller / "onnx")
    own = set(files_of(folder))
    litter(folder, "patients.data", "other.onnx")
    with nbkit.load(folder) as llm:
        assert {"model.onnx", "model.onnx.data"} < sent_files(llm, caller) <= own


def test_a_models_own_code_goes_with_the_files_that_it_names(caller, tiny_folder):
    litter(folder := shutil.copytree(tiny_folder, caller / "model"))
    (folder / "words.txt").write_text("one")
    (folder / "own.py").write_text("WORDS = 'words.txt'")
    settings = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoBackbone": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(settings))
    with nbkit.load(folder, trust_remote_code=True) as llm:
        assert sent_files(llm, caller) == {*files_of(tiny_folder), "own.py", "words.txt"}


def test_a_variant_of_a_folder_goes_without_what_lies_beside_it(caller, tiny_folder):
    folder = shutil.copytree(tiny_folder, caller / "model [1]")
    litter(folder, "optimizer.bin", "other.gguf")
    with nbkit.load(folder) as llm:
        sent = sent_files(changed(llm.with_adapter(save_adapter(tiny_folder, caller / "lora"), scale=0.5)), caller)
    assert sent == {*files_of(tiny_folder), "adapter_config.json", "adapter_model.safetensors"}


def test_a_conversion_goes_with_its_source(caller, tiny_folder, tiny_gguf):
    folder = shutil.copytree(tiny_folder, caller / "model")
    for quant in ("f32", "q8_0"):
        entry = conversions.entry_path("gguf", conversions.entry_name(Source("", path=folder), quant) + ".gguf")
        entry.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tiny_gguf, entry)
    with nbkit.load(folder, backend="llama_cpp", quant="f32") as llm:
        assert [name[-8:] for name in sent_files(llm, caller) - {*files_of(tiny_folder)}] == ["f32.gguf"]


@pytest.mark.parametrize("source", ["org/plain", "org/gguf:f32"])
def test_a_node_never_asks_the_hub(caller, tiny_folder, tiny_gguf, source):
    quants = {f"tiny-{quant}.gguf": tiny_gguf.read_bytes() for quant in ("f32", "q8_0")}
    with as_the_hub({"org/plain": files_of(tiny_folder), "org/gguf": quants}, caller / "hub") as hub:
        nbkit.sources.hub.HubRepo("org/gguf", None).fetch(list(quants))
        with nbkit.load(source) as llm:
            hub.requests.clear()
            assert sent_files(llm, caller) == ({"tiny-f32.gguf"} if ":" in source else {*files_of(tiny_folder)})
    assert hub.requests == []


def test_a_model_that_is_loaded_in_another_way_is_refused(tiny_gguf, caller, monkeypatch):
    from nbkit.models.ray_driver import load_model

    with nbkit.load(tiny_gguf) as llm:
        monkeypatch.setattr(client_of(llm), "info", nbkit.ModelInfo(**{**vars(llm.info), "precision": "bf16"}))
        plan = plan_of(llm)
    with closing(Mirror(plan.shipment)) as mirror, pytest.raises(NbkitError, match="differs from the model here"):
        load_model(plan, Sender(plan.shipment).fill(mirror, lambda *_: None))


def written(folder, **contents):
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return [File.at(folder / name) for name in contents]


def test_a_nodes_own_file_is_used_only_if_its_content_is_the_same(caller, monkeypatch):
    shipment = Shipment(written(caller / "hub", same=b"123", other=b"456", empty=b""), [], caller / "hub")
    own = written(caller / "own", same=b"123", other=b"654")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(caller / "own"))
    (caller / "hub").rename(caller / "unseen")
    with closing(Mirror(shipment)) as mirror:
        found, sent = mirror.candidates(), []
        (caller / "unseen").rename(caller / "hub")
        monkeypatch.setattr(mirror, "candidates", lambda: found)
        delivery = Sender(shipment).fill(mirror, lambda *state: sent.append(state))
        assert files_of(delivery.place_of(caller / "hub")) == {"same": b"123", "other": b"456", "empty": b""}
    assert (delivery.linked, sent[-1]) == (own[:1], (3, 3))
    assert files_of(caller / "own") == {"same": b"123", "other": b"654"}


def test_memory_does_not_grow_with_the_file(caller, monkeypatch):
    monkeypatch.setattr(shipping, "CHUNK_BYTES", 100_000)
    shipment = Shipment(written(caller, weights=bytes(10_000_000)), [], None)
    with closing(Mirror(shipment)) as mirror:
        monkeypatch.setattr(mirror, "candidates", lambda: {0: "another digest"})
        tracemalloc.start()
        delivery = Sender(shipment).fill(mirror, lambda *_: None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1_000_000 < delivery.place_of(caller / "weights").stat().st_size


def test_a_full_disk_and_a_file_that_changes_are_errors(caller, monkeypatch):
    shipment = Shipment(written(caller, weights=b"123"), [], None)
    written(caller, weights=b"1234")
    with closing(Mirror(shipment)) as mirror:
        with pytest.raises(NbkitError, match="weights has changed during the run"):
            Sender(shipment).fill(mirror, lambda *_: None)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2))
        with pytest.raises(NbkitError, match="Free some space there"):
            mirror.link([])
