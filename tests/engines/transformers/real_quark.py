"""The real AMD Quark. Only `make test-quark` runs this; test_quark.py keeps what it showed."""

import re

import peft
import pytest
import torch
import transformers
from quark.torch import LLMTemplate, ModelQuantizer, export_gguf, export_safetensors, import_model_from_safetensors

import nbkit
from nbkit import NbkitError
from tests.support import reference as expected
from tests.support.kernel import ROOT
from tests.support.reference import ids_of, logprobs_of

TEXT = "one two thread throw the sunset"


def quantized(folder, tokenizer, scheme, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = LLMTemplate.get("llama").get_config(scheme, **options)
    for rotation in config.algo_config or ():  # one that stays in the layer, and not only in its weights
        rotation.r1, rotation.r2, rotation.r4, rotation.online_r1_rotation = False, False, True, None
    quantizer = ModelQuantizer(config)
    texts = torch.utils.data.DataLoader([torch.tensor(tokenizer.encode(TEXT))])
    return quantizer.freeze(quantizer.quantize_model(model, texts))


def export(model, tokenizer, folder, **options):
    """Gives the model's own logprobs, from before the export changes it."""
    own = expected.logprobs(model, tokenizer.encode(TEXT))
    export_safetensors(model, folder, **options)
    tokenizer.save_pretrained(folder)
    return own


def scored(llm):
    return logprobs_of(llm.score(TEXT))[1:]


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        *((scheme, {}) for scheme in ("int4_wo_64", "uint4_wo_32", "int8", "fp8", "mxfp4")),
        ("fp8", {"kv_cache_scheme": "fp8"}),
        ("int8", {"algorithm": "rotation"}),
        ("int4_wo_64", {"exclude_layers": []}),
    ],
    ids=str,
)
def test_a_checkpoint_gives_quarks_own_numbers(scheme, options, tiny_folder, tiny_tokenizer, tmp_path, capfd):
    model = quantized(tiny_folder, tiny_tokenizer, scheme, **options)
    with nbkit.load(model, tokenizer=tiny_tokenizer) as llm:
        assert llm.info.precision == f"quark {scheme}"
        assert scored(llm) == pytest.approx(expected.logprobs(model, tiny_tokenizer.encode(TEXT)), abs=1e-3)
    own = export(model, tiny_tokenizer, tmp_path)
    imported = import_model_from_safetensors(None, str(tmp_path), device="cpu")
    if "kv_cache_scheme" in options:  # the export gives keys and values one scale
        own = expected.logprobs(imported, tiny_tokenizer.encode(TEXT))
    capfd.readouterr()
    with nbkit.load(tmp_path) as llm:
        assert (llm.info.precision, capfd.readouterr().err) == (f"quark {scheme}", "")
        assert scored(llm) == pytest.approx(own, abs=1e-3)
        run = llm.generate(TEXT, raw=True, temperature=0, min_tokens=6, max_tokens=6)
        decoded = expected.logprobs(imported, run.prompt_ids + ids_of(run))[-6:]
        assert logprobs_of(run) == pytest.approx(decoded, abs=1e-3)
        assert llm.lens(TEXT).logprobs[-1, :-1] == pytest.approx(own, abs=1e-3)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [("fp8", {"custom_mode": "fp8"}), ("int8", {"weight_format": "fake_quantized"}), ("nvfp4", {})],
    ids=str,
)
def test_what_transformers_cannot_read_has_a_cure_that_works(scheme, options, tiny_folder, tiny_tokenizer, tmp_path):
    own = export(quantized(tiny_folder, tiny_tokenizer, scheme), tiny_tokenizer, tmp_path, **options)
    with pytest.raises(NbkitError, match="import_model_from_safetensors"):
        nbkit.load(tmp_path)
    with nbkit.load(import_model_from_safetensors(None, str(tmp_path), device="cpu"), tokenizer=tiny_tokenizer) as llm:
        assert llm.info.precision.startswith("quark")
        assert scored(llm) == pytest.approx(own, abs=1e-3)


def test_an_adapter_adds_to_the_quantized_layers(tiny_folder, tiny_tokenizer, tmp_path):
    export(quantized(tiny_folder, tiny_tokenizer, "int4_wo_64"), tiny_tokenizer, tmp_path / "model")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = peft.get_peft_model(quantized(tiny_folder, tiny_tokenizer, "int4_wo_64"), lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    with nbkit.load(tmp_path / "model") as llm, llm.with_adapter(tmp_path / "adapter") as variant:
        assert scored(variant) == pytest.approx(expected.logprobs(adapted, tiny_tokenizer.encode(TEXT)), abs=1e-3)


def test_its_gguf_file_is_labelled_by_its_tensors(tiny_folder, tiny_tokenizer, tmp_path):
    model = quantized(tiny_folder, tiny_tokenizer, "uint4_wo_32")
    own = expected.logprobs(model, tiny_tokenizer.encode(TEXT))
    model.config.rope_theta = model.config.rope_parameters["rope_theta"]
    export_gguf(model, tmp_path, "llama", str(tiny_folder))
    with nbkit.load(tmp_path / "llama.gguf") as llm:
        assert llm.info.precision == "q4_1"
        assert scored(llm) == pytest.approx(own, abs=0.15)  # llama.cpp rounds activations to 8 bits


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/quark.md").read_text(), re.S | re.M):
        exec(example, names := globals())
    assert all(
        label in names["comparison"]._repr_mimebundle_()["text/html"] for label in ("quark int4_wo_64", "quark fp8")
    )
