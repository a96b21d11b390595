"""Looking inside 16-bit files and unusual models. Each family is in tests/engines/test_families_converted.py."""

import pytest
import torch
import transformers

import nbkit
from nbkit.core.errors import InputError
from tests.support import families
from tests.support.agreement import CHUNK
from tests.support.inside import LONG, assert_close, check_patching, relative_error
from tests.support.inside_reference import Reference
from tests.support.reference import SMOL

pytestmark = pytest.mark.usefixtures("quick_conversions")


def check_in_16_bits(folder, model, tolerance=0.02):
    """Any file but a float32 one has flash attention, whose weights nbkit computes."""
    plain = Reference(model)
    heads = [(plain.attending[0], 1)]
    with nbkit.load(folder, backend="llama_cpp", task="generate", quant="f16", n_batch=CHUNK) as llm:
        assert_close(llm.attention(LONG).weights, plain.run(LONG).attention, tolerance)
        stream = llm.without_heads(heads).activations(LONG).residual
    assert relative_error(stream, plain.run(LONG, heads_off=heads).stream) < tolerance
    assert relative_error(stream, plain.run(LONG).stream) > 2 * tolerance


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {}),
        ("gemma2", {"attn_logit_softcapping": 1.0}),
        ("gemma4", {}),
        ("gpt_oss", {"num_experts_per_tok": 4}),
        ("deepseek_v3", {"num_experts_per_tok": 4}),
        ("qwen3_5", {}),
    ],
    ids=["an ignored window", "a cap", "shared keys", "sinks", "latent attention", "a gate"],
)
def test_flash_attention(family, changes, tmp_path):
    families.save(family, tmp_path, for_llama_cpp=True, **changes)
    model = families.auto_class(family).from_pretrained(tmp_path)
    check_in_16_bits(tmp_path, model, 0.05 if family == "gemma4" else 0.02)


def saved(kind, folder, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), initializer_range=0.15, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return model


def test_flash_attention_with_alibi(tmp_path):
    check_in_16_bits(tmp_path, saved("bloom", tmp_path, hidden_size=96, n_head=3, n_layer=2))


def test_a_model_without_attention(tmp_path):
    plain = Reference(saved("mamba", tmp_path, hidden_size=64, num_hidden_layers=2, state_size=8))
    with nbkit.load(tmp_path, backend="llama_cpp", quant="f32") as llm:
        assert relative_error(llm.activations(LONG).residual, plain.run(LONG).stream) < 1e-3
        check_patching(llm, plain, 12, 3, "layer")
        with pytest.raises(InputError, match="no attention heads"):
            llm.attention(LONG)
