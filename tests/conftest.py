import gc

import hypothesis
import pytest
import torch
import transformers

import nbkit
from tests.support import real_servers, tiny
from tests.support.kernel import ROOT
from tests.support.lab import chromium, jupyter_lab
from tests.support.reference import SMOL

pytest.register_assert_rewrite("nbkit.conformance", "tests.support.agreement", "tests.support.inside")
hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
hypothesis.settings.load_profile("seeded")


HEAVY_FIXTURES = {"browser", "llama_server", "ollama", "reference", "tiny_gguf", "tokenizer"}


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if HEAVY_FIXTURES & set(getattr(item, "fixturenames", ())) - parameters.keys():
        item.add_marker("heavy")


@pytest.fixture(autouse=True)
def unlogged_progress(monkeypatch):
    """Whether a test that expects an empty stderr gets a line of progress would depend on the machine's speed."""
    monkeypatch.setattr("nbkit.views.script_progress._QUIET_LOG_S", float("inf"))


def pytest_collection_finish():
    gc.freeze()  # closing a model collects garbage, which is slow with all of torch to look through


@pytest.fixture(scope="session")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture(scope="session")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.saved_model("llama", tmp_path_factory.mktemp("models") / "tiny llama")


@pytest.fixture(scope="session")
def tiny_tokenizer(tiny_folder):
    return transformers.AutoTokenizer.from_pretrained(tiny_folder)


@pytest.fixture(scope="session")
def tiny_gguf(tiny_folder):
    return nbkit.convert(tiny_folder, "llama_cpp", "f32")


@pytest.fixture(scope="session")
def llama_server(tmp_path_factory):
    with real_servers.llama_server(tmp_path_factory.mktemp("llama-server")) as url:
        yield url


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    with real_servers.ollama(tmp_path_factory.mktemp("ollama")) as url:
        yield url


@pytest.fixture(scope="class")
def gemma_weights(tmp_path_factory):
    """A weights file for the stand-in of gemma.cpp's module, which is on the path while this is in use."""
    path = tmp_path_factory.mktemp("gemma") / "tiny-it.sbs"
    path.write_bytes(b"SBS\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "tests/support/gemma_module")
        yield path


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    nbkit.convert(SMOL, "llama_cpp")
    with jupyter_lab(tmp_path_factory.mktemp("lab"), browser) as running:
        yield running
