"""Looking inside transformers models, against plain transformers with hooks."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import nbkit
from nbkit import NbkitError
from tests.support import families, seeing
from tests.support.agreement import CHUNK, Pair, prompt
from tests.support.families import WINDOW
from tests.support.inside import (
    GPT2,
    AgreesInside,
    FindsGpt2Results,
    assert_close,
    check_patching,
    relative_error,
    steered,
)
from tests.support.inside_reference import Reference
from tests.support.kernel import ROOT
from tests.support.reference import ids_of, logprobs_of

_SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "eos_token_id": 2, "pad_token_id": 0}
_MLP = {"intermediate_size": 64}
OTHERS = {
    "gpt2": {"bos_token_id": 1},
    "gpt_neo": {"attention_types": [[["local", "global"], 1]], "window_size": WINDOW, "bos_token_id": 1},
    "gptj": {"rotary_dim": 8, "bos_token_id": 1},
    "gpt_neox": _MLP,
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "falcon": {},
    "bloom": {},
    "phi": _MLP,
    "cohere": {**_MLP, "logit_scale": 0.5},
    "minimax": {**_MLP, "num_key_value_heads": 2, "num_local_experts": 2, "block_size": 8},
}


def made(kind, tokenizer, **settings):
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **_SHAPE | settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        families.shake(model)
    return model


class TestOtherFamilies(AgreesInside):
    @pytest.fixture(scope="class", params=OTHERS)
    @staticmethod
    def pair(request, tiny_tokenizer):
        model = made(request.param, tiny_tokenizer, **OTHERS[request.param])
        with nbkit.load(model, tokenizer=tiny_tokenizer, n_batch=CHUNK) as llm:
            yield Pair(llm, model, None)


class TestMamba(AgreesInside):
    @pytest.fixture(scope="class")
    @staticmethod
    def pair(tiny_tokenizer):
        model = made("mamba", tiny_tokenizer, state_size=8)
        with nbkit.load(model, tokenizer=tiny_tokenizer, n_batch=CHUNK) as llm:
            yield Pair(llm, model, None)

    def test_attention(self, pair):
        with pytest.raises(NbkitError, match="has no attention heads"):
            pair.llm.attention(prompt(5))

    def test_without_heads(self, pair):
        with pytest.raises(NbkitError, match="has no attention heads"):
            pair.llm.without_heads([(0, 0)])

    def test_patching_by_head(self, pair):
        with pytest.raises(NbkitError, match="has no attention heads"):
            pair.llm.patch(prompt(5), prompt(5, first=9), 7, 8, by="head")

    def test_patching_a_long_text_from_its_first_token(self, pair, plain):
        check_patching(pair.llm, plain, 4 * CHUNK + 2, 0, "layer", [1])


@pytest.mark.heavy
class TestGpt2(FindsGpt2Results):
    @pytest.fixture(scope="class")
    @staticmethod
    def gpt2():
        with nbkit.load(GPT2, backend="transformers") as llm:
            yield llm


def test_a_sweep_whose_runs_do_not_fit_in_the_pool_together(tiny_tokenizer):
    model = made("llama", tiny_tokenizer, **_MLP)
    with nbkit.load(model, tokenizer=tiny_tokenizer, n_ctx=32, n_seq_max=3) as llm:
        for by in ("layer", "head"):
            check_patching(llm, Reference(model), 30, 20, by)


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_a_prompt_with_an_image(family, tmp_path):
    check_image(family, tmp_path)


@pytest.mark.extras
@pytest.mark.heavy
def test_a_prompt_with_an_image_whose_processor_needs_torchvision(tmp_path):
    code = f"import pathlib, {__name__} as t\nfor name in ('gemma4', 'qwen2_vl'):\n"
    code += "    pathlib.Path(name).mkdir(); t.check_image(name, pathlib.Path(name).resolve())"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / ".venv/timm"), str(ROOT)])}
    done = subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def check_image(family, folder):
    model, processor = seeing.saved_model(family, folder)
    parts, plain = ["one two ", seeing.circle("red"), " see the sun"], Reference(model)
    inputs = seeing.inputs_for(processor, parts)
    ids = inputs["input_ids"][0].tolist()
    with nbkit.load(folder, backend="transformers", n_batch=CHUNK) as vlm:
        variant, steering = steered(vlm, plain, 0)
        expected, activations = plain.run(ids, steering, **inputs), variant.activations(parts)
        is_text = np.array(activations.tokens) != "[media]"
        assert activations.ids == ids
        assert not is_text[np.array(ids) == model.config.image_token_id].any()
        assert np.isnan(activations.residual[:, ~is_text]).all()
        assert relative_error(activations.residual[:, is_text], expected.stream[:, is_text]) < 1e-4
        assert_close(variant.attention(parts).weights[:, :, is_text], expected.attention[:, :, is_text], 1e-4)
        assert_close(
            variant.lens(parts, track=7).logprobs[:, is_text], plain.lens(expected.stream)[:, is_text, 7], 1e-3
        )
        answer = variant.generate(parts, temperature=0, max_tokens=4)
    with plain.changed(steering) as changed:
        greedy_ids, logprobs = seeing.greedy(changed, inputs, len(answer.tokens))
    assert ids_of(answer) == greedy_ids
    assert_close(logprobs_of(answer), logprobs, 1e-3)


def test_a_model_with_several_streams_is_refused(tiny_tokenizer):
    settings = {
        **_MLP,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size_per_layer_input": len(tiny_tokenizer),
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 0,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    with nbkit.load(made("gemma3n_text", tiny_tokenizer, **settings), tokenizer=tiny_tokenizer) as llm:
        with pytest.raises(NbkitError, match=r"cannot look inside .* several streams"):
            llm.lens(prompt(5))
        assert len(llm.generate(prompt(5), min_tokens=2, max_tokens=2).tokens) == 2


def test_heads_that_are_mixed_before_the_projection_are_refused(tiny_tokenizer):
    model = made("diffllama", tiny_tokenizer, **_MLP)
    with nbkit.load(model, tokenizer=tiny_tokenizer) as llm:
        with pytest.raises(NbkitError, match="cannot reach the heads in layer 1"):
            llm.without_heads([(1, 0)])
        assert_close(llm.attention(prompt(9)).weights, Reference(model).run(prompt(9)).attention, 1e-4)


def test_attention_that_gives_no_weights_is_refused_and_not_shown_as_none(tiny_tokenizer):
    model = made("llama", tiny_tokenizer, **_MLP)
    model.model.layers[1].self_attn.register_forward_hook(lambda _, __, output: (output[0], None))
    with nbkit.load(model, tokenizer=tiny_tokenizer) as llm:
        with pytest.raises(NbkitError, match=r"layer 1 .* does not give one set of attention weights"):
            llm.attention(prompt(5))
        assert llm.attention(prompt(5), layers=0).weights.sum(-1) == pytest.approx(1)
