"""A loaded model outlives its files. Each test runs in a process that may die in place of this one."""

import shutil
import subprocess
import sys
from importlib.metadata import distribution

import onnx
import pytest
import safetensors.torch
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer.modules import Dense

import nbkit
from nbkit.sources.private_copies import private_copy
from tests.support import seeing, tiny_vision
from tests.support.photos import SCAN

_PROGRAM = """
import pathlib, sys, numpy, nbkit
from nbkit.core import machine

def numbers(model):
    if isinstance(model, nbkit.Embedder):
        return numpy.asarray(model.embed(["one two"])).tolist()
    if isinstance(model, nbkit.CVModel):
        return [result.confidence for result in model.infer(sys.argv[2])]
    prompt = [nbkit.open_image(sys.argv[2]), "one"] if model.capabilities.images else "one"
    return [token.logprob for token in model.generate(prompt, temperature=0, min_tokens=3, max_tokens=3).tokens]

usual = machine.available_memory
for folder, source, options in eval(sys.argv[1]):
    print(source, options, flush=True)
    machine.available_memory = (lambda: 0) if options.pop("too_large", False) else usual
    with nbkit.load(source, **options) as model:
        wanted = numbers(model)
    with nbkit.load(source, **options) as model:
        for path in pathlib.Path(folder).rglob("*"):
            if path.suffix in (".safetensors", ".bin", ".gguf", ".onnx", ".data"):
                path.write_bytes(b"")
        assert numbers(model) == wanted != []
"""
UNCHECKED, TOO_LARGE = {"check_memory": False}, {"check_memory": False, "too_large": True}


def survive(cases):
    listed = [(str(folder), source and str(source), options) for folder, source, options in cases]
    subprocess.run([sys.executable, "-c", _PROGRAM, repr(listed), str(SCAN)], check=True)


@pytest.fixture
def copied(tmp_path):
    def copy(path):
        folder = tmp_path / f"copy {len(list(tmp_path.iterdir()))}"
        if path.is_dir():
            return folder, shutil.copytree(path, folder)
        folder.mkdir()
        return folder, shutil.copy(path, folder)

    return copy


@pytest.fixture
def bert(tiny_tokenizer, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    for part in (tiny_tokenizer, transformers.BertModel(transformers.BertConfig(vocab_size=400, **sizes))):
        part.save_pretrained(tmp_path / "bert")
    (tmp_path / "bert/chat_template.jinja").unlink()  # sentence-transformers would put each text into it
    return tmp_path / "bert"


def pickled(folder, source):
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder, source


def with_dense_layer(folder, source):
    layers = sentence_transformers.SentenceTransformer(str(folder))
    layers.append(Dense(64, 16)).save(str(folder))
    return folder, source


def test_on_transformers(copied, tiny_folder, bert, tmp_path):
    tiny_vision.saved("vit", tmp_path / "vit")
    cases = [(*copied(tiny_folder), TOO_LARGE), (*pickled(*copied(tiny_folder)), TOO_LARGE)]
    for folder, options in [(tiny_folder, {}), (bert, {"task": "embed"}), (tmp_path / "vit", {})]:
        cases += [(*copied(folder), options | UNCHECKED), (*pickled(*copied(folder)), options)]
    survive([*cases, (*with_dense_layer(*copied(bert)), {})])


def test_on_llama_cpp(copied, tiny_gguf, tmp_path):
    seeing.saved_model("idefics3", tmp_path / "seeing")
    model = nbkit.convert(tmp_path / "seeing", "llama_cpp", "f32")
    folder, source = copied(model)
    projector = shutil.copy(model.with_name(model.name.replace("-f32", "-mmproj-f32")), folder / "mmproj.gguf")
    cases = [(folder, source, {"projector": str(projector), **UNCHECKED})]
    for options in (UNCHECKED, TOO_LARGE):
        cases += [(*copied(tiny_gguf), options), (*copied(tiny_gguf), {"task": "embed", **options})]
    survive(cases)


def test_on_mlx(copied, tiny_folder, bert):
    survive([(*copied(tiny_folder), {"backend": "mlx"}), (*copied(bert), {"backend": "mlx", "task": "embed"})])


def test_on_onnx_runtime(copied, tiny_folder, tmp_path):
    (ocr := tmp_path / "ocr").mkdir()
    files = {}
    for kind in ("det", "rec"):
        (bundled,) = distribution("rapidocr").locate_file("rapidocr/models").glob(f"*_{kind}_*.onnx")
        files[f"{kind}_model"] = str(ocr / f"{kind}.onnx")
        external = {"save_as_external_data": True, "convert_attribute": True, "location": f"{kind} weights.data"}
        onnx.save(onnx.load(bundled), ocr / f"{kind}.onnx", **external)
    survive([(*copied(nbkit.convert(tiny_folder, "onnx")), {}), (ocr, None, {"task": "ocr", **files})])


def test_private_copies_leave_nothing_behind_even_after_a_kill(tmp_path, monkeypatch):
    monkeypatch.setenv("NBKIT_CACHE_DIR", str(tmp_path / "cache"))
    (weights := tmp_path / "weights").write_text("1")
    program = f"""
import os, pathlib
from nbkit.sources.private_copies import private_copy
with private_copy(pathlib.Path({str(tmp_path)!r}), [pathlib.Path({str(weights)!r})]):
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert len(list(tmp_path.glob("cache/loading/*/*"))) == 1
    with private_copy(tmp_path, [weights]) as copy:
        weights.write_text("2")
        assert (copy / "weights").read_text() == "1"
    assert not list(tmp_path.glob("cache/loading/*/*"))
