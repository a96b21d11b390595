"""Finding an adapter on the hub, and telling its base by name."""

import pytest

import nbkit
from nbkit import NbkitError
from nbkit.sources.adapter_base import Identity, mismatch
from tests.support.adapters import gap, save_adapter, with_peft
from tests.support.hub import as_the_hub, files_of


@pytest.fixture
def hub(tmp_path):
    with as_the_hub({}, tmp_path / "hub") as stand_in:
        yield stand_in


def test_from_the_hub(hub, tiny_folder, tiny_tokenizer, tmp_path):
    files = files_of(save_adapter(tiny_folder, tmp_path / "lora"))
    files["adapter_config.json"] = files["adapter_config.json"].replace(str(tiny_folder).encode(), b"org/base")
    hub.repos["org/base"] = files_of(tiny_folder)
    hub.repos["org/lora"] = {**files, "optimizer.pt": b"large"}
    hub.repos["org/runs"] = {f"step-9/{name}": content for name, content in files.items()}
    merged = with_peft(tiny_folder, tmp_path / "lora")
    merged.save_pretrained(tmp_path / "merged")
    hub.repos["org/both"] = files_of(tiny_folder) | files_of(tmp_path / "merged") | files
    with nbkit.load("org/both") as tuned:
        assert gap(tuned, merged, tiny_tokenizer) < 1e-3
    with nbkit.load("org/lora") as tuned, nbkit.load("org/base") as base:
        assert (tuned.info.source, gap(tuned, merged, tiny_tokenizer) < 1e-3) == ("org/base", True)
        assert gap(base.with_adapter("org/runs:step-9"), merged, tiny_tokenizer) < 1e-3
        with pytest.raises(NbkitError, match="name one of: step-9"):
            base.with_adapter("org/runs")
    assert "optimizer.pt" not in hub.downloaded


@pytest.mark.parametrize(
    ("named", "loaded", "same"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", "bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M", True),
        ("unsloth/Qwen3-4B-unsloth-bnb-4bit", "mlx-community/Qwen3-4B-8bit", True),
        ("google/gemma-3-1b-it", "/m/google_gemma-3-1b-it-UD-IQ2_XXS.gguf", True),
        ("meta-llama/Llama-2-7b-chat-hf", "/m/llama-2-7b-chat.Q5_K_S-00001-of-00002.gguf", True),
        ("Qwen/Qwen3-4B", "/cache/Qwen3-4B-ca1e13a679e5-q8_0.gguf", True),
        ("Qwen/Qwen3-4B", "/m/model.gguf", True),
        ("/scratch/smol-135m", "HuggingFaceTB/SmolLM2-135M-Instruct", True),
        ("meta-llama/Llama-3.1-8B", "bartowski/Meta-Llama-3.1-8B-Instruct-GGUF", False),
        ("Qwen/Qwen2-0.5B", "/m/qwen2.5-0.5b-q8_0.gguf", False),
        ("/scratch/Qwen3-4B-Instruct-2507", "Qwen/Qwen3-4B", False),
        ("org/poet", "org/lawyer", False),
    ],
)
def test_without_weights_to_compare_names_decide(named, loaded, same):
    base = None if named.startswith("/") else named
    assert (mismatch(named, base, Identity([loaded], published=not loaded.startswith("/"))) is None) == same
