"""Finding, downloading, converting and refusing models."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from huggingface_hub import constants, hf_hub_download

import nbkit
from nbkit import NbkitError
from nbkit.core import machine, progress
from nbkit.core.files import cache_dir
from nbkit.engines.llamacpp import files, inspection
from nbkit.engines.mlx import spec as mlx
from tests.support.hub import COMMIT, as_the_hub, files_of
from tests.support.kernel import ROOT
from tests.support.reference import SMOL

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def edit(path, **settings):
    path.write_text(json.dumps({**json.loads(path.read_text()), **settings}))


@pytest.fixture
def hub(tiny_folder, tiny_gguf, tmp_path):
    model = files_of(tiny_folder)
    others = ["m-Q4_K_S.gguf", "m-Q8_0.gguf", "mmproj-Q4_K_M.gguf", "README.md"]
    repos = {
        "org/plain": {**model, "pytorch_model.bin": b"no", "onnx/model.onnx": b"no", "run.py": b"no"},
        "org/gated": model,
        "org/quants": {**dict.fromkeys(others, b"no"), "m-Q4_K_M.gguf": tiny_gguf.read_bytes()},
    }
    with as_the_hub(repos, tmp_path / "hub") as stand_in:
        yield stand_in


def test_importing_nbkit_imports_no_engine():
    code = "import sys, nbkit, nbkit.magics.extension; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=ROOT)
    engines = {"torch", "transformers", "llama_cpp", "mlx", "onnxruntime_genai"}
    heavy = {*engines, "pandas", "plotly", "huggingface_hub", "httpx", "filelock"}
    assert heavy.isdisjoint(modules.stdout.split())


def test_the_engine_follows_from_the_source(tiny_folder, tiny_gguf):
    for source, options, engine in [
        (tiny_folder, {"device": "cpu"}, "transformers float32 cpu"),
        (str(tiny_gguf), {"device": "cpu"}, "llama_cpp f32 cpu"),
        (tiny_folder, {"backend": "llama.cpp", "device": "cpu"}, "llama_cpp q8_0 cpu"),
        (tiny_folder, {"quant": "Q4_0", "device": "cpu"}, "llama_cpp q4_0 cpu"),
        (tiny_folder, {"quant": "4bit", "device": "cpu"}, "mlx 4bit cpu"),
        (nbkit.convert(tiny_folder, "mlx", "4bit"), {"backend": "mlx", "device": "cpu"}, "mlx 4bit cpu"),
        (tiny_folder, {"backend": "onnx"}, "onnx fp32 cpu"),
        (nbkit.convert(tiny_folder, "onnx"), {}, "onnx cpu"),
    ]:
        with nbkit.load(source, **options) as llm:
            assert llm.generate("one", max_tokens=1).model.engine == engine


def test_mlx_is_the_default_on_apple_silicon(tiny_folder, monkeypatch):
    monkeypatch.setattr(mlx, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(mlx, "platform", SimpleNamespace(machine=lambda: "arm64"))
    assert nbkit.load(tiny_folder).info.backend == "mlx"
    assert nbkit.load(tiny_folder, device="cpu").info.backend == "transformers"


def test_one_onnx_folder_of_several_is_downloaded_and_its_prompt_limit_kept(hub, tiny_folder):
    made = {path.name: path.read_bytes() for path in nbkit.convert(tiny_folder, "onnx").iterdir()}
    made["rai_config.json"] = b'{"max_prompt_length": {"1.5.0": 16}}'
    hub.repos["org/onnx"] = {f"{folder}/{name}": made[name] for folder in ("a/npu", "a/gpu") for name in made}
    with pytest.raises(NbkitError, match="a/gpu, a/npu"):
        nbkit.load("org/onnx")
    with nbkit.load("org/onnx:npu") as llm:
        assert {name.rpartition("/")[0] for name in hub.downloaded} == {"a/npu"}
        assert len(llm.generate([20] * 16, min_tokens=9, max_tokens=9).tokens) == 9
        with pytest.raises(NbkitError, match=r"17 tokens.* 16"):
            llm.generate([20] * 17)


def test_a_quant_downloads_only_its_file_and_then_needs_no_hub(hub):
    reports = []
    with progress.listening(reports.append), nbkit.load("org/quants:q4_K_m", task="generate") as llm:
        assert (llm.info.backend, llm.info.revision) == ("llama_cpp", COMMIT)
    assert hub.downloaded == ["m-Q4_K_M.gguf"]
    assert any(report.unit == "bytes" and report.done == report.total for report in reports)
    with pytest.raises(NbkitError, match=r"no whole q6_k file.*q4_k_m, q4_k_s, q8_0"):
        nbkit.load("org/quants:Q6_K")
    hub.repos.clear()
    nbkit.load("org/quants:Q4_K_M").close()


@pytest.mark.filterwarnings("ignore:The model is loaded for text alone")
def test_a_projector_is_downloaded_with_its_model(hub):
    nbkit.load("org/quants:Q4_K_M").close()
    assert hub.downloaded == ["mmproj-Q4_K_M.gguf", "m-Q4_K_M.gguf"]


def test_a_model_downloads_only_what_it_needs_and_then_works_offline(hub, monkeypatch):
    nbkit.load("org/plain").close()
    assert hub.downloaded[-1] == "model.safetensors"
    assert {"pytorch_model.bin", "onnx/model.onnx", "run.py"}.isdisjoint(hub.downloaded)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    nbkit.load("org/plain").close()
    with pytest.raises(NbkitError, match="not in the cache, and the hub cannot be reached"):
        nbkit.load("org/quants")


@pytest.mark.parametrize(("repo", "message"), [("org/gated", "gated.*Accept its terms"), ("org/nope", "not found")])
def test_a_missing_or_gated_repository_is_named(hub, repo, message):
    with pytest.raises(NbkitError, match=message):
        nbkit.load(repo)


def test_quants_are_told_apart_by_their_whole_name():
    shards = [f"Q6_K/m-Q6_K-0000{part}-of-00002.gguf" for part in (1, 2)]
    names = ["m.BF16.gguf", "m-fp16.gguf", "m-IQ4_XS.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", *shards]
    assert files.pick(names, "f16") == ["m-fp16.gguf"]
    assert files.pick(names, "q4_k_xl") == files.pick(names, "m-ud-q4_k_xl.gguf") == ["m-UD-Q4_K_XL.gguf"]
    assert files.pick(names, "q6_k") == shards
    assert files.pick(names, "q4_k") == files.pick(names, "q4_xs") == []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1000], "truncated"),
        (lambda data: POINTER, "Git LFS pointer"),
        (lambda data: b"<html>", "not a GGUF file"),
        (lambda data: data.replace(b"llama", b"yeti!"), "cannot load.*yeti"),
        # llama.cpp aborts on this one.
        (lambda data: data.replace(b"block_count\4\0\0\0\2\0", b"block_count\4\0\0\0\2\x7f"), "cannot load"),
    ],
)
def test_a_damaged_gguf_is_explained(tiny_gguf, tmp_path, damage, message):
    (tmp_path / "m.gguf").write_bytes(damage(tiny_gguf.read_bytes()))
    with pytest.raises(NbkitError, match=message):
        nbkit.load(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), "truncated"),
        (lambda folder: (folder / "model.safetensors").write_bytes(POINTER), "Git LFS pointer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "no tokenizer"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=3), "would be random"),
        (lambda folder: edit(folder / "config.json", architectures=["LlamaModel"]), "not a causal"),
    ],
)
def test_a_damaged_folder_is_explained(folder, damage, message):
    damage(folder)
    with pytest.raises(NbkitError, match=message):
        nbkit.load(folder)


@pytest.mark.parametrize("backend", ["transformers", "llama_cpp"])
def test_a_models_own_code_runs_only_when_trusted(folder, backend):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(NbkitError, match="trust_remote_code"):
        nbkit.load(folder, backend=backend)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "lama_cpp"}, "Did you mean llama_cpp"),
        ({"backend": "transformers", "quant": "q4_0"}, "no quant q4_0"),
        ({"backend": "llama_cpp", "quant": "q9"}, "cannot make the quant q9"),
        ({"quant": "q8_0", "dtype": "float32"}, "only one"),
        ({"backend": "transformers", "n_gpu_layers": 3}, "no n_gpu_layers"),
        ({"device": "tpu"}, "no device tpu"),
        ({"backend": "onnx", "device": "tpu"}, "no provider tpu"),
        ({"backend": "onnx", "device": "qnn"}, "package for that provider"),
        ({"backend": "onnx", "quant": "q4_0"}, "ONNX has no quant"),
        ({"backend": "mlx", "quant": "int4"}, "MLX has no quant"),
        ({"backend": "openai"}, "takes the URL of a running server"),
        ({"n_ctx": 513}, "ends at 512"),
        ({"nctx": 64}, "Did you mean n_ctx"),
        ({"dtype": "int3"}, "dtype"),
        ({"chat_template": "no such.jinja"}, "Cannot read the chat_template"),
    ],
    ids=str,
)
def test_an_option_that_cannot_be_honoured_is_an_error(tiny_folder, options, message):
    with pytest.raises(NbkitError, match=message):
        nbkit.load(tiny_folder, **options)


@pytest.mark.parametrize("source", ["./no/such/folder", "model.gguf", "a b", "x" * 5000])
def test_a_path_that_does_not_exist_is_not_sent_to_the_hub(source):
    with pytest.raises(NbkitError, match="no file or folder"):
        nbkit.load(source)


@pytest.mark.parametrize(
    ("backend", "package"),
    [("llama_cpp", "llama-cpp-python"), ("mlx", "mlx-lm"), ("onnx", "onnxruntime-genai"), ("vllm", "vllm")],
)
def test_a_missing_engine_names_its_package(tiny_folder, monkeypatch, backend, package):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.delenv("NBKIT_VLLM_PYTHON", raising=False)
    with pytest.raises(NbkitError, match=f"pip install {package}"):
        nbkit.load(tiny_folder, backend=backend)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_reads_the_same_however_it_was_saved(tiny_folder, tmp_path, encoding):
    (tmp_path / "t.jinja").write_bytes("é {{ messages[0].content }}\r\nA:\r\n".encode(encoding))
    with nbkit.load(tiny_folder, chat_template=tmp_path / "t.jinja") as llm:
        assert llm.generate("one", max_tokens=1).prompt == "é one\nA:"


def test_a_model_is_converted_once_and_again_when_it_changes(folder):
    path = nbkit.convert(folder, "llama_cpp", "FP32")
    made = path.stat().st_mtime_ns
    assert nbkit.convert(folder, "llama_cpp", "f32").stat().st_mtime_ns == made
    edit(folder / "config.json", max_position_embeddings=256)
    assert inspection.inspect(nbkit.convert(folder, "llama_cpp", "f32")).trained_context == 256


def test_an_interrupted_conversion_leaves_nothing(tmp_path):
    nbkit.convert(SMOL, "llama_cpp")
    downloaded = Path(hf_hub_download(SMOL, "config.json")).parent
    unconverted = shutil.copytree(downloaded, tmp_path / "halfway")

    def interrupt_while_writing(report):
        if report.label.startswith("Converting") and report.done is not None:
            raise KeyboardInterrupt

    def stored():
        return {path for path in cache_dir().rglob("*halfway*") if path.suffix != ".lock"}

    before, running = stored(), psutil.Process().children()
    with pytest.raises(KeyboardInterrupt), progress.listening(interrupt_while_writing):
        nbkit.convert(unconverted, "llama_cpp", "f16")
    assert (stored(), psutil.Process().children()) == (before, running)


@pytest.mark.parametrize("backend", ["llama_cpp", "transformers"])
def test_a_model_outlives_the_overwriting_of_its_file(folder, tiny_gguf, backend):
    gguf = shutil.copy(tiny_gguf, folder.parent / "m.gguf")
    source, weights = (gguf, gguf) if backend == "llama_cpp" else (folder, folder / "model.safetensors")
    program = f"""
import nbkit
llm = nbkit.load({str(source)!r})
before = llm.score("one two three").logprob
open({str(weights)!r}, "wb").close()
assert llm.score("one two three").logprob == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_long_word_does_not_overflow_llama_cpps_stack(tmp_path):
    """DeepSeek's pre-tokenizer goes through std::regex, which recurses once for each letter."""
    data = nbkit.convert(SMOL, "llama_cpp").read_bytes()
    (tmp_path / "m.gguf").write_bytes(data.replace(b"\6\0\0\0\0\0\0\0smollm", b"\6\0\0\0\0\0\0\0falcon"))
    with nbkit.load(tmp_path / "m.gguf", n_ctx=256) as llm:
        assert llm.detokenize(llm.tokenize("!" * 200_000)) == "!" * 200_000
        with pytest.raises(NbkitError, match=r"limit.* 250,000"):
            llm.tokenize("!" * 300_000)


@pytest.fixture(params=[1, 2])
def small_cgroup(request, tmp_path, monkeypatch):
    """One CPU and 2 GB, of which 1.7 GB are in use, on a host with 64 cores."""
    groups = {
        1: {"cpu/pod/cpu.cfs_quota_us": "100000", "cpu/pod/cpu.cfs_period_us": "100000"}
        | {"memory/pod/memory.limit_in_bytes": "2000000000", "memory/pod/memory.stat": "total_rss 1700000000"}
        | {"own": "4:cpu,cpuacct:/pod/box\n3:memory:/pod/box"},
        2: {"pod/cpu.max": "100000 100000", "pod/box/cpu.max": "max 100000", "pod/box/memory.max": "max"}
        | {"pod/memory.max": "2000000000", "pod/memory.stat": "anon 1700000000\nfile 250000000"}
        | {"own": "0::/pod/box"},
    }
    for name, text in groups[request.param].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)


def threads_used(folder, **options):
    seen = set()
    with nbkit.load(folder, device="cpu", **options) as llm:
        llm.generate("one", max_tokens=1, accept=lambda _: seen.add(torch.get_num_threads()) or True)
    return seen


def test_threads_follow_the_quota(small_cgroup, tiny_folder):
    assert (machine.cpu_count(), threads_used(tiny_folder)) == (1, {1})


def test_one_models_thread_count_is_not_the_next_ones(tiny_folder):
    usual = threads_used(tiny_folder)
    assert (threads_used(tiny_folder, n_threads=1), threads_used(tiny_folder)) == ({1}, usual)


@pytest.mark.parametrize(("backend", "weights"), [("transformers", "(437|538) MB"), ("llama_cpp", "143 MB")])
def test_a_model_that_cannot_fit_is_refused_unless_told_otherwise(small_cgroup, backend, weights):
    with pytest.raises(NbkitError, match=f"{weights} of weights.*300 MB is free.*check_memory=False"):
        nbkit.load(SMOL, backend=backend, device="cpu")
    nbkit.load(SMOL, backend=backend, device="cpu", check_memory=False).close()
