"""AMD Quark's checkpoints, on a stand-in for Quark, and on engines that cannot read them. See real_quark.py too."""

import platform
import struct
import sys

import pytest
import transformers

import nbkit
from nbkit import NbkitError
from nbkit.engines import registry
from nbkit.sources.quantized import name_of
from tests.support import quark_stand_in as quark
from tests.support import reference as expected
from tests.support.reference import ids_of, logprobs_of

MXFP4 = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}
FP8 = {"dtype": "fp8_e4m3"}
INT4, UINT4 = ({"dtype": dtype, "group_size": 64} for dtype in ("int4", "uint4"))
AS_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "export": quark.EXPORT}


@pytest.fixture
def saved(tiny_folder, tmp_path):
    return lambda quantization=quark.INT8: quark.save(tiny_folder, tmp_path / "quantized", quantization)


def test_a_checkpoint_has_its_own_numbers_and_label(saved, tiny_folder, monkeypatch, capfd):
    quark.install(monkeypatch)
    own = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    for layer in [module for name, module in own.named_modules() if name.endswith("_proj")]:
        layer.weight.data = quark.rounded(layer.weight.data, scale := quark.scale_of(layer.weight.data)) * scale
        layer.register_forward_pre_hook(lambda _, args: quark.rounded(args[0], quark.INPUT_SCALE) * quark.INPUT_SCALE)
    capfd.readouterr()
    with nbkit.load(saved(), device="cpu") as llm:
        assert (llm.info.precision, capfd.readouterr().err) == ("quark int8", "")
        run = llm.generate(list(range(10, 20)), seed=0, min_tokens=6, max_tokens=6)  # a block is recorded by the third
        with nbkit.load(tiny_folder) as original:
            comparison = nbkit.compare({"original": original, "smaller": llm}, text="one two three")
    assert logprobs_of(run) == pytest.approx(expected.logprobs(own, run.prompt_ids + ids_of(run))[-6:], abs=1e-3)
    assert all("quark int8" in result._repr_mimebundle_()["text/html"] for result in (run, comparison))


@pytest.mark.parametrize(
    ("quantization", "label"),
    [
        (quark.config(INT4), "quark int4_wo_64"),
        (quark.config(MXFP4), "quark mxfp4_wo"),
        (quark.config(MXFP4, FP8), "quark mxfp4_fp8"),
        (quark.config([FP8, {"dtype": "int4"}], FP8), "quark int4_fp8"),
        (quark.config(FP8, FP8, layer_quant_config={"*mlp*": {"weight": UINT4}}), "quark fp8+uint4_wo_64"),
        (AS_FP8, "quark fp8"),
    ],
)
def test_the_label_follows_quarks_names(quantization, label):
    assert name_of(quantization) == label


def test_without_quark_its_package_is_named(saved, monkeypatch):
    quark.set_available(monkeypatch, False)
    with pytest.raises(NbkitError, match=r"as quark int8.*pip install --upgrade amd-quark"):
        nbkit.load(saved(), backend="transformers")


@pytest.mark.parametrize(
    "quantization",
    [
        AS_FP8,
        quark.INT8 | {"export": quark.EXPORT | {"weight_format": "fake_quantized"}},
        quark.INT8 | {"kv_cache_post_rope": True, "kv_cache_quant_config": {"*k_proj": {}}},
        quark.config([FP8, INT4]),
    ],
)
def test_an_export_that_transformers_would_misread_is_refused(quantization, saved, monkeypatch):
    quark.install(monkeypatch)
    with pytest.raises(NbkitError, match="import_model_from_safetensors"):
        nbkit.load(saved(quantization), backend="transformers")


@pytest.mark.parametrize("task", ["generate", "embed"])
@pytest.mark.parametrize("quantization", [None, {"quant_method": "fp8", "activation_scheme": "static"}])
def test_scales_that_would_be_left_out_are_an_error(quantization, task, saved):
    with pytest.raises(NbkitError, match=r"would leave out .*down_proj\.weight_scale"):
        nbkit.load(saved(quantization), backend="transformers", device="cpu", task=task)


@pytest.mark.parametrize("backend", ["llama_cpp", "mlx", "onnx"])
@pytest.mark.parametrize("quantization", [quark.config(INT4), AS_FP8, {"quant_method": "novel"}], ids=name_of)
def test_another_engine_refuses_what_it_cannot_read(backend, quantization, saved):
    folder = saved(quantization)
    for attempt in (lambda: nbkit.load(folder, backend=backend), lambda: nbkit.convert(folder, backend)):
        with pytest.raises(NbkitError, match=f"as {name_of(quantization)}, which .* the transformers backend"):
            attempt()


def test_onnx_takes_unsigned_weights_only_as_they_are(saved):
    with pytest.raises(NbkitError, match="Pass quant int4"):
        nbkit.convert(saved(quark.config(UINT4)), "onnx")


def test_apple_silicon_takes_transformers_for_it(saved, tiny_folder, monkeypatch):
    config = nbkit.ModelConfig()
    sources = [registry.source_for(folder, None, None, config) for folder in (tiny_folder, saved())]
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert [registry.choose(source, "generate", config).name for source in sources] == ["mlx", "transformers"]


@pytest.mark.heavy
def test_a_gguf_file_that_only_claims_to_be_f32_is_labelled_by_its_tensors(tiny_folder, tmp_path):
    key = b"general.file_type" + struct.pack("<I", 4)
    before, found, after = nbkit.convert(tiny_folder, "llama_cpp", "q8_0").read_bytes().partition(key)
    (tmp_path / "llama.gguf").write_bytes(before + found + struct.pack("<I", 0) + after[4:])
    with nbkit.load(tmp_path / "llama.gguf") as llm:
        assert llm.info.precision == "q8_0"
