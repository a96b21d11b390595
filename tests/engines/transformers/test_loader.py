"""What the one loader does alike for every task."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

import nbkit
from nbkit import NbkitError
from nbkit.core import machine
from nbkit.engines.transformers import devices
from tests.support import tiny_vision
from tests.support.photos import CAT


@pytest.fixture(params=["generate", "embed", "classify"])
def task(request):
    return request.param


@pytest.fixture
def folder(task, tiny_folder, tmp_path):
    return tiny_vision.saved("vit", tmp_path) if task == "classify" else shutil.copytree(tiny_folder, tmp_path / "m")


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "novel"}, "does not know the model type novel. Upgrade transformers"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "If you trust its authors"),
        ({"num_hidden_layers": 5}, "part of the model would be random"),
        ({"quantization_config": {"quant_method": "novel"}}, "cannot read weights that are quantized as novel"),
    ],
)
def test_a_model_that_cannot_load_is_explained(task, folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(NbkitError, match=message):
        nbkit.load(folder, task=task)


def test_a_missing_device_is_refused(task, folder):
    with pytest.raises(NbkitError, match="torch has no device cuda:99"):
        nbkit.load(folder, task=task, device="cuda:99")


def test_the_label_has_the_dtype_that_was_asked_for(task, folder):
    with nbkit.load(folder, task=task, dtype="bfloat16", device="cpu") as model:
        assert (model.info.backend, model.info.precision, model.info.device) == ("transformers", "bfloat16", "cpu")


def test_a_language_model_s_thread_count_is_not_a_later_classifier_s(tiny_folder, monkeypatch):
    monkeypatch.setattr(devices, "TORCH_THREADS", 4)
    monkeypatch.setattr(machine, "cpu_count", lambda: 4)
    vit, processor = tiny_vision.made("vit")
    seen = []
    vit.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    with nbkit.load(tiny_folder, n_threads=1) as llm:
        llm.generate("a", max_tokens=1)
        with nbkit.load(vit, tokenizer=processor) as classifier:
            classifier.infer(CAT)
    assert seen == [4]


OWN_CODE = """
from transformers import {config}, {model}

class Config({config}):
    model_type = "own"

class Model({model}):
    config_class = Config
"""


def test_a_model_s_own_class_is_used_when_it_is_trusted(task, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    auto_class, config, model = {
        "generate": ("AutoModelForCausalLM", "LlamaConfig", "LlamaForCausalLM"),
        "embed": ("AutoModel", "LlamaConfig", "LlamaModel"),
        "classify": ("AutoModelForImageClassification", "ViTConfig", "ViTForImageClassification"),
    }[task]
    Path(folder, "own.py").write_text(OWN_CODE.format(config=config, model=model))
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config", auto_class: "own.Model"})
    with nbkit.load(folder, task=task, trust_remote_code=True) as loaded:
        assert loaded.info.precision == "float32"


def test_a_model_that_keeps_its_state_to_itself_is_refused(tiny_tokenizer):
    sizes = {"hidden_size": 32, "lru_width": 32, "intermediate_size": 32, "num_attention_heads": 2}
    settings = transformers.RecurrentGemmaConfig(vocab_size=len(tiny_tokenizer), num_hidden_layers=3, **sizes)
    with pytest.raises(NbkitError, match="RecurrentGemmaForCausalLM hands on no cache"):
        nbkit.load(transformers.RecurrentGemmaForCausalLM(settings), tokenizer=tiny_tokenizer)
