"""Today's architectures on the engines that read safetensors. Those that convert are in test_families_converted.py."""

import json

import pytest
import torch
import transformers

import nbkit
from nbkit.models.base import client_of
from nbkit.models.inside.activations import read_attention
from nbkit.models.inside.inspector import Inspector
from tests.support import families, reference
from tests.support.agreement import CHUNK, GREEDY, TOLERANCES, Agrees, RescalesAlike, paired, pairs, prompt
from tests.support.families import FAMILIES, WINDOW
from tests.support.inside import AgreesInside, assert_close

WITHOUT_ROPE = ("granite_hybrid", "nemotron_h")


class TestTransformers(Agrees, AgreesInside):
    pair = pairs("transformers", FAMILIES)


class TestMlx(Agrees, AgreesInside):
    pair = pairs("mlx", FAMILIES)

    def test_the_last_position_of_one_text_after_another(self, pair, plain):
        """A chunk of one token is where a rotating cache wraps around, and where latent attention takes a shortcut."""
        inspector, layers = Inspector(client_of(pair.llm)), range(len(plain.blocks))
        for length in (3 * CHUNK + 1, 3 * CHUNK + 2, WINDOW + 3):
            weights = read_attention(inspector, inspector.read(prompt(length)), layers, first=length - 1)
            assert_close(weights, plain.run(prompt(length)).attention[:, :, -1:], 1e-4)


class TestLongRopeOnTransformers(RescalesAlike):
    pair = pairs("transformers", ["phi3_longrope"])


class TestLongRopeOnMlx(RescalesAlike):
    pair = pairs("mlx", ["phi3_longrope"])


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in WITHOUT_ROPE])
def test_a_wrong_rope_or_window_would_show(family, tmp_path):
    config = families.save(family, tmp_path) / "config.json"
    stated = config.read_text()

    def logprobs(settings):
        config.write_text(settings)
        return reference.logprobs(families.auto_class(family).from_pretrained(tmp_path), prompt(80))

    right = logprobs(stated)
    mistakes = [('"rope_theta": ', '"rope_theta": 1'), (f'"sliding_window": {WINDOW}', '"sliding_window": 25')]
    for wrong in {stated.replace(*mistake) for mistake in mistakes} - {stated}:
        assert logprobs(wrong) != pytest.approx(right, abs=2 * max(TOLERANCES.values()))
    assert "rope_theta" in stated


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
        ("qwen2", {"rope_parameters": families.yarn(attention_factor=1.5)}),
        ("glm4_moe", {"rope_parameters": families.yarn(partial_rotary_factor=0.5)}),
    ],
    ids=["a window on some layers", "YaRN's own gain", "YaRN where it is ignored"],
)
def test_mlx_follows_settings_that_its_models_do_not_read(family, changes, tmp_path):
    pair = paired("mlx", family, tmp_path, changes)
    with pair.llm:
        pair.check_greedy(pair.llm.generate(prompt(50), **GREEDY))


def test_mlx_reads_gemma_3_as_it_was_released(tmp_path):
    """Before transformers 5, the config had other words for the same."""
    pair = paired("transformers", "gemma3", tmp_path)
    pair.llm.close()
    settings = json.loads((tmp_path / "config.json").read_text())
    del settings["rope_parameters"], settings["layer_types"]
    settings |= {"rope_theta": 500.0, "rope_local_base_freq": 100.0, "sliding_window_pattern": 6}
    settings["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with nbkit.load(tmp_path, backend="mlx", dtype="float32") as llm:
        pair.check_greedy(llm.generate(prompt(50), **GREEDY))


def test_mlx_refuses_a_pattern_of_layers_that_it_cannot_follow(tmp_path):
    families.save("gemma3", tmp_path, num_hidden_layers=2, layer_types=["full_attention", "sliding_attention"])
    with pytest.raises(nbkit.NbkitError, match=r"regular intervals.*Use the transformers backend"):
        nbkit.load(tmp_path, backend="mlx")


def test_longrope_leaves_no_hooks_on_a_model_in_memory(tmp_path, tiny_tokenizer):
    model = families.auto_class("phi3_longrope").from_pretrained(families.save("phi3_longrope", tmp_path))
    before = reference.logprobs(model, prompt(10))
    with nbkit.load(model, tokenizer=tiny_tokenizer, n_batch=8) as llm:
        llm.generate(prompt(60), max_tokens=2)
        assert reference.logprobs(model, prompt(10)) == pytest.approx(before, abs=1e-5)


def test_gemma_2s_cap_on_attention_scores_is_applied(tiny_tokenizer, tmp_path):
    shape = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "head_dim": 8,
        "initializer_range": 1.0,
    }
    torch.manual_seed(0)
    config = transformers.Gemma2Config(vocab_size=len(tiny_tokenizer), attn_logit_softcapping=1.0, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    tiny_tokenizer.save_pretrained(tmp_path)
    with nbkit.load(tmp_path, backend="transformers") as llm:
        tokens = llm.score("one two thread the sunset").tokens
    ids = torch.tensor([token.id for token in tokens])
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert [token.logprob for token in tokens[1:]] == pytest.approx(expected.tolist(), abs=1e-3)
