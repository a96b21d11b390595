"""Quantized and adapted transformers models: the memory they take, their label, and the adapters that cannot run."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

import nbkit
from nbkit import NbkitError
from nbkit.core import machine
from tests.support import reference as expected
from tests.support import tiny
from tests.support.reference import ids_of, logprobs_of

_SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}


def save(folder, tokenizer, kind, quantization, packed, **shape):
    """`packed` gives the tensors that stand for one weight. Returns the number of parameters."""
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), pad_token_id=0, **_SHAPE, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = {key: value for name, weight in model.state_dict().items() for key, value in packed(name, weight).items()}
    config.quantization_config = quantization
    for part in (config, tokenizer):
        part.save_pretrained(folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model.num_parameters()


def mxfp4(folder, tokenizer):
    def packed(name, weight):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return {name: weight}
        blocks = (len(weight), weight.shape[2], weight.shape[1] // 32)
        return {
            f"{name}_blocks": torch.randint(256, (*blocks, 16), dtype=torch.uint8),
            f"{name}_scales": torch.full(blocks, 120, dtype=torch.uint8),
        }

    quantization = {"quant_method": "mxfp4", "dequantize": True}  # as transformers decides where it has no kernels
    return save(folder, tokenizer, "gpt_oss", quantization, packed, num_local_experts=8, num_key_value_heads=2)


def fp8(folder, tokenizer):
    def packed(name, weight):
        if "_proj" not in name:
            return {name: weight}
        scales = torch.ones(weight.shape[0] // 128, weight.shape[1] // 128)
        return {name: weight.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    return save(folder, tokenizer, "llama", {"quant_method": "fp8", "weight_block_size": [128, 128]}, packed)


@pytest.mark.parametrize("task", ["generate", "embed"])
@pytest.mark.parametrize("make", [mxfp4, fp8])
def test_weights_that_are_widened_count_as_wide(make, task, tiny_tokenizer, tmp_path, monkeypatch):
    held = 4 * make(tmp_path, tiny_tokenizer)
    assert held > 3 * (tmp_path / "model.safetensors").stat().st_size
    options = {"device": "cpu", "n_ctx": 16, "task": task}
    monkeypatch.setattr(machine, "available_memory", lambda: int(0.85 * held))
    with pytest.raises(NbkitError, match="needs about"):
        nbkit.load(tmp_path, **options)
    monkeypatch.setattr(machine, "available_memory", lambda: int(1.1 * held))
    with nbkit.load(tmp_path, **options) as model:
        assert model.info.precision == f"float32 from {make.__name__}"
        if task == "generate":
            scores = model.score("one two three")
            own = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).float()
            assert logprobs_of(scores)[1:] == pytest.approx(expected.logprobs(own, ids_of(scores)), abs=1e-3)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [({"quant_method": "novel"}, "cannot read .* novel"), ({"quant_method": "aqlm"}, "as aqlm.*pip install")],
)
def test_a_quantization_that_cannot_be_loaded_is_named(quantization, message, tiny_folder, tmp_path):
    path = shutil.copytree(tiny_folder, tmp_path / "model") / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "quantization_config": quantization}))
    with pytest.raises(NbkitError, match=message):
        nbkit.load(path.parent)


@pytest.mark.parametrize(
    ("options", "label"),
    [({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "nf4"), ({"load_in_8bit": True}, "int8")],
)
def test_bitsandbytes_is_labelled_in_memory_and_on_disk(options, label, tiny_folder, tiny_tokenizer, tmp_path):
    quantization = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_folder, quantization_config=quantization, dtype=torch.float32, device_map="cpu"
    )
    for part in (model, tiny_tokenizer):
        part.save_pretrained(tmp_path)
    wanted = expected.logprobs(model, tiny_tokenizer.encode("one two three"))
    for llm in (nbkit.load(model, tokenizer=tiny_tokenizer), nbkit.load(tmp_path, device="cpu")):
        with llm:
            assert llm.info.precision == f"bitsandbytes {label}"
            assert logprobs_of(llm.score("one two three"))[1:] == pytest.approx(wanted, abs=0.1)
    del model.config.quantization_config  # as when its layers were put in by hand
    with nbkit.load(model, tokenizer=tiny_tokenizer) as llm:
        assert llm.info.precision == f"bitsandbytes {label}"


@pytest.mark.parametrize(
    ("adapter", "name"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "prompt tuning"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "prefix tuning"),
        (peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "p tuning"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[11, 12]), "activated LoRA"),
        (peft.LilyConfig(task_type="CAUSAL_LM"), "lily"),
        (peft.ShadowConfig(task_type="CAUSAL_LM"), "shadow"),
    ],
)
def test_an_adapter_that_needs_the_whole_text_is_refused(adapter, name, tiny_tokenizer):
    model = peft.get_peft_model(tiny.random_model("llama", tiny_tokenizer), adapter)
    with pytest.raises(NbkitError, match=f"uses {name}.*LoRA"):
        nbkit.load(model, tokenizer=tiny_tokenizer)


def test_lora_in_memory_gives_its_own_numbers(tiny_tokenizer):
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny.random_model("llama", tiny_tokenizer), adapter).eval()
    with nbkit.load(model, tokenizer=tiny_tokenizer, n_batch=8) as llm:
        run = llm.generate(list(range(10, 40)), seed=0, min_tokens=4, max_tokens=4)
    assert logprobs_of(run) == pytest.approx(expected.logprobs(model, run.prompt_ids + ids_of(run))[-4:], abs=1e-3)
