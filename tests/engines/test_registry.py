"""An engine is one spec: the registry chooses it, checks for it and opens it with no other code."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import nbkit
from nbkit import NbkitError
from nbkit.core.config import ModelConfig
from nbkit.engines import registry
from nbkit.engines.capability_table import capability_table
from nbkit.engines.embedding.encoder import Encoder
from nbkit.engines.embedding.recipe import Recipe
from nbkit.engines.spec import EngineSpec, Opener
from nbkit.models.base import client_of
from nbkit.plugin import Backend, Capabilities, Report, Step


class Echo(Backend):
    def __init__(self, source, config):
        self.info = source.info("toy", config.quant, "cpu")

    def stream(self, request):
        yield Step(piece=request.messages[-1]["content"].encode())
        yield Report(stop_reason=nbkit.StopReason.COMPLETED)


class Lengths(Encoder):
    """A text's vector is its count of bytes, and 1."""

    recipe, vocabulary_size = Recipe(["mean"]), 256

    def __init__(self, source):
        self.info = source.info("toy", None, "cpu", 64)

    def tokenize(self, texts, special):
        return [list(text.encode()) for text in texts]

    def pooled(self, texts, counted):
        return np.array([[row.sum(), 1] for row in counted], np.float32)

    def close(self):
        pass


TOY = EngineSpec(
    name="toy",
    options={"quant", "n_batch"},
    quants=r"t\d",
    ready_made=(".toy",),
    files_beside=lambda file: [file.with_suffix(".words")],
    capabilities=Capabilities(),
    generate=Opener(Echo),
    embed=Opener(lambda source, config: lambda: Lengths(source), options=(), quantized=False),
)


@pytest.fixture
def register(monkeypatch):
    """Adds an engine for one test."""

    def add(spec):
        monkeypatch.setattr(registry, "ENGINES", [*registry.ENGINES, spec])

    return add


@pytest.fixture
def toy_file(tmp_path, register):
    register(TOY)
    (tmp_path / "model.words").write_text("words")
    (tmp_path / "model.toy").write_text("weights")
    return tmp_path / "model.toy"


def test_an_engine_is_chosen_by_its_files_its_quant_or_its_name(toy_file, tiny_folder):
    for source, options in [
        (toy_file, {}),
        (toy_file.parent, {}),
        (tiny_folder, {"quant": "t2"}),
        (f"{tiny_folder}:T2", {}),
        (tiny_folder, {"backend": "toy"}),
    ]:
        with nbkit.load(source, **options) as llm:
            generation = llm.generate("Hello")
            assert (llm.info.backend, generation.text) == ("toy", "Hello")
            assert generation.profile.load_time_s > 0


def test_a_new_engine_embeds_and_is_listed(toy_file):
    with nbkit.load(toy_file, task="embed") as embedder:
        assert embedder.embed(["abc", "hello"], normalize=False).tolist() == [[3, 1], [5, 1]]
    assert registry.backends()["toy"].status() == "ready"
    assert "toy" in [row[0] for row in capability_table()]


def test_an_engine_that_only_embeds_needs_no_task(register, tmp_path):
    register(replace(TOY, generate=None))
    (tmp_path / "model.toy").touch()
    for options in ({}, {"backend": "toy"}):
        with nbkit.load(tmp_path / "model.toy", **options) as model:
            assert isinstance(model, nbkit.Embedder)


def test_a_quant_of_another_engine_changes_the_engine(toy_file):
    varied = registry.varied(ModelConfig(n_batch=4, n_ctx=64), "transformers", {"quant": "t2"})
    assert varied == ModelConfig(quant="t2", n_batch=4)


@pytest.mark.parametrize(("folder", "changed"), [(True, "model.toy"), (False, "model.toy"), (False, "model.words")])
def test_a_new_engines_files_identify_its_model(toy_file, folder, changed):
    with nbkit.load(toy_file.parent if folder else toy_file) as llm:
        assert not client_of(llm).origin.changed()
        toy_file.with_name(changed).write_text("something else")
        assert client_of(llm).origin.changed()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_ctx": 64}, "toy backend has no n_ctx for the task generate"),
        ({"task": "embed", "n_batch": 4}, "toy backend has no n_batch for the task embed"),
        ({"task": "transcribe", "backend": "toy"}, "transcribe runs on transformers, not on toy"),
        ({"task": "ocr", "backend": "toy"}, "ocr runs on rapidocr, not on toy"),
        ({"backend": "transformers"}, "not a model's folder"),
        ({"backend": "mindie"}, "takes the URL of a running server"),
        ({"backend": "rapidocr"}, "no backend rapidocr"),
        ({"backend": "toys"}, "no backend toys.*toy"),
    ],
)
def test_every_task_gets_the_same_checks(toy_file, options, message):
    with pytest.raises(NbkitError, match=message):
        nbkit.load(toy_file, **options)


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_a_missing_package_is_named_for_any_task(register, tiny_folder, task):
    register(replace(TOY, packages={"no_such_toy_library": "toy-library"}))
    with pytest.raises(NbkitError, match=r"%pip install toy-library$"):
        nbkit.load(tiny_folder, backend="toy", task=task)


def test_an_openers_own_error_is_restated(register, tiny_folder):
    register(replace(TOY, embed=Opener(lambda source, config: {}["weights"])))
    with pytest.raises(NbkitError, match=r"toy did not load .*KeyError: 'weights'"):
        nbkit.load(tiny_folder, backend="toy", task="embed")


def test_listing_the_engines_imports_none_of_their_libraries():
    code = "import sys; from nbkit.engines import registry; registry.backends(); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    libraries = {module for spec in registry.ENGINES for module in spec.packages}
    assert {"httpx", *libraries}.isdisjoint(imported)


@pytest.mark.parametrize("task", ["classify", "transcribe"])
def test_no_other_backend_is_advised_for_a_task_that_none_quantizes(tiny_folder, task):
    with pytest.raises(NbkitError, match=rf"no quant q8_0 for the task {task}\. Use dtype instead\.$"):
        nbkit.load(tiny_folder, task=task, quant="q8_0")


def test_a_missing_chat_template_is_refused_before_the_models_files_are_read(tmp_path):
    with pytest.raises(NbkitError, match=r"missing\.jinja"):
        nbkit.load(tmp_path, chat_template=tmp_path / "missing.jinja")  # the folder lacks a model, too
