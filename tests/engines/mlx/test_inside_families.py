"""Looking inside unusual models on MLX. What every family must do is in tests/engines/test_families.py."""

import mlx.core as mx
import numpy as np
import pytest
import safetensors.torch
import torch

import nbkit
from tests.support import families, seeing, tiny
from tests.support.agreement import CHUNK, paired, prompt
from tests.support.families import FAMILIES, SHORT_CONTEXT
from tests.support.inside import LONG, assert_close, check_patching, relative_error, steered
from tests.support.inside_reference import Reference
from tests.support.reference import ids_of, logprobs_of


def test_a_sweep_keeps_its_rotation_beside_requests_with_the_other(tmp_path):
    pair = paired("mlx", "phi3_longrope", tmp_path)
    plain, clean, corrupted = Reference(pair.model), prompt(12), prompt(3) + prompt(9, 100)
    with pair.llm as llm:
        llm.activations(clean)
        long = llm.stream(prompt(SHORT_CONTEXT + 5), min_tokens=400, max_tokens=400)
        patching = llm.patch(clean, corrupted, 5, 6)
        long.result()
    assert_close(patching.effects, plain.effects(clean, corrupted, 5, 6, "layer"), 1e-3)


def test_a_sweep_whose_caches_would_not_fit_together(tmp_path):
    pair = paired("mlx", "llama3", tmp_path, n_ctx=40, n_seq_max=2)
    with pair.llm:
        check_patching(pair.llm, Reference(pair.model), 24, 19, "layer")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gptj", {"rotary_dim": 8, "rope_parameters": None}),
        ("falcon_h1", {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 32, "head_dim": 16}),
    ],
    ids=["blocks that take the stream by name", "a cache that a sweep cannot share"],
)
def test_other_families(family, settings, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, family, (family, settings))
    pair = paired("mlx", family, tmp_path)
    plain = Reference(pair.model)
    with pair.llm as llm:
        assert_close(llm.attention(LONG).weights, plain.run(LONG).attention, 1e-4)
        for by in ("layer", "head"):
            check_patching(llm, plain, CHUNK + 4, 3, by)


def test_a_model_without_attention(tmp_path):
    tiny.saved_model("recurrent", tmp_path)
    plain = Reference(families.auto_class("mamba").from_pretrained(tmp_path))
    with nbkit.load(tmp_path, backend="mlx", dtype="float32", n_batch=CHUNK) as llm:
        assert relative_error(llm.activations(LONG).residual, plain.run(LONG).stream) < 1e-4
        check_patching(llm, plain, 8, 3, "layer")
        with pytest.raises(nbkit.NbkitError, match="has no attention heads"):
            llm.attention(LONG)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["llama3", "gemma2", "gemma4", "deepseek_v3", "nemotron_h"])
def test_half_precision(family, dtype, tmp_path):
    """On the CPU, MLX runs experts only in float32, so these have none."""
    families.save(family, tmp_path, **({"first_k_dense_replace": 2} if family == "deepseek_v3" else {}))
    plain, ids = Reference(families.auto_class(family).from_pretrained(tmp_path)), prompt(12)
    with nbkit.load(tmp_path, backend="mlx", task="generate", dtype=dtype) as llm:
        variant, steering = steered(llm, plain, 0)
        expected = plain.run(ids, steering)
        assert relative_error(variant.activations(ids).residual[0], expected.stream[0]) < 0.1
        first = plain.attending[0]
        assert_close(variant.attention(ids, first).weights[0], expected.attention[first], 0.1)
        lens, scores = variant.lens("one two three"), variant.score("one two three")
        assert_close(lens.logprobs[-1, :-1], logprobs_of(scores)[1:], 0.05)
        patching = variant.patch(ids, [*ids[:-1], 200], 5, 6, layers=0)
        assert_close(patching.clean_lead, expected.lead(5, 6), 0.3)
        assert np.isfinite(patching.effects).all()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_model_is_as_transformers_with_its_rounded_weights(bits, tmp_path):
    pair = paired("mlx", "qwen3", tmp_path)
    pair.llm.close()
    folder = nbkit.convert(tmp_path, "mlx", f"{bits}bit")
    stored = mx.load(str(folder / "model.safetensors"))
    for name, weight in pair.model.state_dict().items():
        if (scales := name.replace(".weight", ".scales")) != name and scales in stored:
            rounded = mx.dequantize(stored[name], stored[scales], stored[name.replace(".weight", ".biases")], bits=bits)
            weight.copy_(torch.tensor(np.array(rounded)))
    plain = Reference(pair.model)
    with nbkit.load(folder, backend="mlx", dtype="float32", n_batch=CHUNK) as llm:
        assert llm.info.precision == f"{bits}bit"
        variant, steering = steered(llm, plain, 0)
        variant, expected = variant.without_heads([(1, 2)]), plain.run(LONG, steering, [(1, 2)])
        assert relative_error(variant.activations(LONG).residual, expected.stream) < 1e-4
        assert_close(variant.attention(LONG).weights, expected.attention, 1e-4)
        assert_close(variant.lens(LONG).top_logprobs[..., 0], plain.lens(expected.stream).max(-1), 1e-3)
        check_patching(llm, plain, 12, 3, "head")
    with nbkit.load(folder, backend="mlx", dtype="bfloat16") as llm:  # as on Metal
        assert relative_error(llm.activations(LONG).residual, plain.run(LONG).stream) < 0.1


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_with_an_image(family, tmp_path):
    model, processor = seeing.saved_model(family, tmp_path)
    weights = safetensors.torch.load_file(path := tmp_path / "model.safetensors")  # under the published names
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in weights.items()}
    safetensors.torch.save_file(renamed, path, {"format": "pt"})
    plain, parts = Reference(model), ["one ", seeing.circle("red"), "see the sun"]
    inputs = seeing.inputs_for(processor, parts, **({"do_image_splitting": False} if family == "idefics3" else {}))
    del inputs["input_ids"], inputs["attention_mask"]
    with nbkit.load(tmp_path, backend="mlx", dtype="float32", n_batch=8) as vlm:
        variant, steering = steered(vlm, plain, 0)
        variant = variant.without_heads([(0, 1)])
        answer = variant.generate(parts, temperature=0, max_tokens=3, detail="low")
        stream, attention, lens = variant.activations(answer), variant.attention(answer), variant.lens(answer)
    ids = answer.prompt_ids + ids_of(answer)
    expected, text = plain.run(ids, steering, [(0, 1)], **inputs), np.array(ids) != model.config.image_token_id
    assert not text.all()
    assert np.isnan(stream.residual[:, ~text]).all()
    read = ~np.isnan(stream.residual[0, :, 0])
    assert read[-6:].all()
    assert relative_error(stream.residual[:, read], expected.stream[:, read]) < 1e-3
    assert_close(attention.weights[:, :, read], expected.attention[:, :, read], 1e-3)
    logprobs = plain.lens(expected.stream[-1, -4:-1])[range(3), ids[-3:]]
    assert_close([logprobs_of(answer), lens.logprobs[-1, -4:-1]], [logprobs, logprobs], 2e-3)
