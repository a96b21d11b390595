"""`compare(layers=True)`, against plain transformers with hooks."""

import base64
import json
import math
import pickle
import tracemalloc
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers

import nbkit
from nbkit.analysis import compare, layer_errors
from nbkit.core import progress
from nbkit.core.errors import InputError
from tests.support import seeing
from tests.support.http_stand_ins import Scripted, chunk
from tests.support.kernel import ROOT
from tests.support.reference import SMOL
from tests.support.scripted import hashing

TEXT = "the sun set one two thread a bee see the fee " * 9
DEPTH, CHANGED = 5, 2


def build(folder, **changes):
    shape = {"num_hidden_layers": DEPTH, **changes}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder, **shape))


def by_hooks(reference, other, ids):
    streams = []
    for model in (reference, other):
        seen = []
        hooks = [
            block.register_forward_hook(lambda _, __, out, seen=seen: seen.append(out[0]))
            for block in model.model.layers
        ]
        with torch.no_grad():
            model(torch.tensor([ids]))
        for hook in hooks:
            hook.remove()
        streams.append(torch.stack(seen).double())
    a, b = streams
    return torch.stack([((a - b).norm(dim=-1) / a.norm(dim=-1)).mean(1), torch.cosine_similarity(a, b, -1).mean(1)], 1)


def figures(comparison, name):
    frame = comparison.layers
    return frame[frame.model == name][["relative_error", "cosine"]].to_numpy()


def shown(comparison):
    return comparison._repr_mimebundle_()


@pytest.fixture(scope="module")
def plain(tiny_folder):
    whole, changed = build(tiny_folder), build(tiny_folder)
    changed.model.layers[CHANGED].mlp.down_proj.weight.data *= 0.7
    return whole, changed


@pytest.fixture(scope="module")
def models(plain, tiny_tokenizer):
    names = ("whole", "changed")
    return {name: nbkit.load(each, tokenizer=tiny_tokenizer) for name, each in zip(names, plain, strict=True)}


@pytest.mark.parametrize("stretch", [1, 37, 10_000])
def test_the_error_begins_at_the_block_that_was_changed(models, plain, tiny_tokenizer, monkeypatch, stretch):
    monkeypatch.setattr(layer_errors, "HELD_BYTES", stretch * 4 * DEPTH * 64)
    comparison = nbkit.compare(models, text=TEXT, layers=True)
    assert list(comparison.layers.columns) == ["model", "layer", "relative_error", "cosine"]
    assert comparison.layers.layer.tolist() == [*range(DEPTH)] * 2
    assert figures(comparison, "whole").tolist() == [[0, 1]] * DEPTH
    found = figures(comparison, "changed")
    np.testing.assert_allclose(found, by_hooks(*plain, tiny_tokenizer.encode(TEXT)), atol=1e-5)
    assert (found[:CHANGED, 0].max(), found[CHANGED, 0] > 0.05) == (0, True)
    assert f"changed begins to differ at layer {CHANGED} " in shown(comparison)["text/plain"]
    assert pickle.loads(pickle.dumps(comparison)).layers.equals(comparison.layers)


def test_on_a_prompt_every_model_reads_the_references_answer(models, plain):
    comparison = nbkit.compare(models, prompt="the sun", layers=True, max_tokens=20, min_tokens=20)
    own, other = comparison.answers.values()
    assert own.text != other.text
    ids = [*own.prompt_ids, *(token.id for token in own.tokens)]
    np.testing.assert_allclose(figures(comparison, "changed"), by_hooks(*plain, ids), atol=1e-5)


def test_variants_beside_their_parent(models, plain, tiny_tokenizer, tiny_folder):
    whole, vector = models["whole"], np.linspace(-1, 1, 64)
    variants = {"steered": whole.with_steering(nbkit.Direction(vector=vector, layer=3), 2)}
    variants["cut"] = whole.without_heads([(1, 0)])
    comparison = nbkit.compare({"whole": whole, **variants}, text=TEXT, layers=True)
    steered, cut, ids = build(tiny_folder), build(tiny_folder), tiny_tokenizer.encode(TEXT)
    steered.model.layers[3].register_forward_hook(lambda _, __, out: out + 2 * torch.tensor(vector).float())
    cut.model.layers[1].self_attn.o_proj.weight.data[:, :32] = 0
    for name, model in (("steered", steered), ("cut", cut)):
        np.testing.assert_allclose(figures(comparison, name), by_hooks(plain[0], model, ids), atol=1e-5)
    text = shown(comparison)["text/plain"]
    for words in (
        "B, shared",
        "steered at layer 3 × 2",
        "without head 1.0",
        "steered begins to differ at layer 3",
        "at layer 1 ",
    ):
        assert words in text


def test_variants_whose_caches_do_not_fit_together_are_not_read_again_and_again(plain, tiny_tokenizer):
    fed, text = [], TEXT * 4
    with plain[0].model.embed_tokens.register_forward_hook(lambda _, args, __: fed.append(args[0].numel())):
        whole = nbkit.load(plain[0], tokenizer=tiny_tokenizer)
        nbkit.compare({"whole": whole, "cut": whole.without_heads([(1, 0)])}, text=text)
    assert (length := len(whole.tokenize(text))) > max(whole.info.n_ctx / 2, 4 * 64)
    assert 2 * length <= sum(fed) < 2 * length + 200


def test_only_a_stretch_of_the_stream_is_held(tiny_folder, tiny_tokenizer, monkeypatch):
    depth, width, text = 16, 256, TEXT * 4
    wide = nbkit.load(build(tiny_folder, num_hidden_layers=depth, hidden_size=width), tokenizer=tiny_tokenizer)
    pair = {"wide": wide, "cut": wide.without_heads([(0, 0)])}
    monkeypatch.setattr(layer_errors, "HELD_BYTES", 32 * 4 * depth * width)
    monkeypatch.setattr(compare, "HELD_BYTES", 0)
    nbkit.compare(pair, text="the sun", layers=True)
    tracemalloc.start()
    nbkit.compare(pair, text=text, layers=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(wide.tokenize(text)) * 4 * depth * width / 2  # half of one model's stream


@pytest.mark.heavy
def test_quantizations_across_engines():
    models = {"full": nbkit.load(SMOL)}
    models |= {
        quant: nbkit.load(SMOL, backend="llama_cpp", quant=quant, n_ctx=256) for quant in ("f32", "q8_0", "q4_k_m")
    }
    comparison = nbkit.compare(models, text="The capital of France is Paris, on the river Seine.", layers=True)
    f32, q8, q4 = (figures(comparison, name)[:, 0] for name in ("f32", "q8_0", "q4_k_m"))
    assert (f32.max() < 1e-3, (3 * f32 < q8).all(), (2 * q8 < q4).all(), q8.max() < 0.1) == (True,) * 4
    a, b = (models[name].activations(comparison.text).residual for name in ("full", "q4_k_m"))
    np.testing.assert_allclose(q4, (np.linalg.norm(a - b, axis=2) / np.linalg.norm(a, axis=2)).mean(1), rtol=1e-3)


@pytest.mark.heavy
def test_an_images_positions_are_left_out(tmp_path, monkeypatch):
    model, _ = seeing.saved_model("llava", tmp_path)
    monkeypatch.setattr(layer_errors, "HELD_BYTES", 3 * 4 * 2 * model.config.text_config.hidden_size)
    vlm = nbkit.load(tmp_path, backend="transformers")
    pair, prompt = (
        {"whole": vlm, "cut": vlm.without_heads([(0, 0)])},
        ["one two ", seeing.circle("red"), " see the sun"],
    )
    comparison = nbkit.compare(pair, prompt=prompt, layers=True, max_tokens=3)
    a, b = (each.activations(comparison.answers["whole"]).residual for each in pair.values())
    errors = np.linalg.norm(a - b, axis=2) / np.linalg.norm(a, axis=2)
    assert np.isnan(errors).any()
    np.testing.assert_allclose(figures(comparison, "cut")[:, 0], np.nanmean(errors, axis=1), rtol=1e-3)


@pytest.mark.extras
def test_onnx_is_refused(models):
    with pytest.raises(InputError, match=r"layers of b cannot be compared.*onnx backend"):
        nbkit.compare({"a": models["whole"], "b": nbkit.load(SMOL, backend="onnx", n_ctx=256)}, text="a", layers=True)


def test_what_does_not_line_up_is_refused_before_any_model_answers(models, plain, tiny_folder, tiny_tokenizer):
    def load(model, tokenizer=tiny_tokenizer, **options):
        return nbkit.load(model, tokenizer=tokenizer, **options)

    whole, split = load(plain[0]), transformers.AutoTokenizer.from_pretrained(tiny_folder)
    split.add_tokens(["river"])
    with Scripted([chunk("Hi", "stop")]).serving() as url:
        others = {
            "other has 2 layers of width 64, and whole has 5": nbkit.load(tiny_folder),
            "other has 5 layers of width 32": load(build(tiny_folder, hidden_size=32)),
            "other has another tokenizer than whole": load(build(tiny_folder, vocab_size=len(split)), split),
            "other has another tokenizer or chat template": load(plain[1], chat_template="{{ messages[0].content }}"),
            "layers of other cannot be compared.*transformers, llama_cpp or mlx": nbkit.load(url),
            "scripted backend cannot look inside": hashing().llm(),
        }
        for message, other in others.items():
            with pytest.raises(InputError, match=message):
                nbkit.compare({"whole": whole, "other": other}, prompt="the sun", layers=True)
    assert whole.last is None
    with pytest.raises(InputError, match="layers must be True or False"):
        nbkit.compare(models, text=TEXT, layers=[1, 2])


def test_an_interrupt_between_stretches_leaves_the_models_as_they_were(models, monkeypatch):
    def interrupt(state):
        if state.label == "Comparing layers" and state.done:
            raise KeyboardInterrupt

    monkeypatch.setattr(layer_errors, "HELD_BYTES", 37 * 4 * DEPTH * 64)
    before = nbkit.compare(models, text=TEXT, layers=True)
    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        nbkit.compare(models, text=TEXT, layers=True)
    after = nbkit.compare(models, text=TEXT, layers=True)
    assert (after.layers.equals(before.layers), after.to_frame().equals(before.to_frame())) == (True, True)


def test_a_comparison_that_the_release_pickled_has_no_layers():
    comparison = pickle.loads((ROOT / "tests/data/0.1.0/comparison.pickle").read_bytes())
    assert comparison.layers.shape == (0, 4)
    assert ("mean KL" in (html := shown(comparison)["text/html"]), "by layer" in html) == (True, False)


def with_errors(errors, name="b"):
    comparison = nbkit.compare({"a": hashing().llm(), name: hashing().llm()}, text="abc")
    first, second = comparison.readings
    return replace(comparison, readings=[first, replace(second, relative_error=errors, cosine=errors)])


@pytest.mark.parametrize(
    ("errors", "sentence"),
    [
        ([0, 0], "b is the same in every layer."),
        ([1e-12, 4e-7], "b differs only by rounding (at most 4e-07)."),
        ([2e-7, 3e-7, 0.1, 0.9], "b begins to differ at layer 2 (error 0.1), and is furthest at layer 3 (0.9)."),
        ([0.01, 0.02, 0.021, 0.05, 0.001, 0.049], "b jumps most at layer 3 (error 0.021 to 0.05)."),
        ([0.1, 0.11, 0.12], "b has no jump: it differs from layer 0 on (error 0.1), and is furthest at layer 2"),
        ([1e-5, 1e-5], "b has no jump"),
        ([0.1], "b has no jump: it differs from layer 0 on (error 0.1)."),
        ([0.1, math.inf, math.nan], "b has an error that is NaN or infinite, first at layer 1."),
    ],
)
def test_a_sentence_names_the_layer(errors, sentence):
    bundle = shown(with_errors(errors))
    assert (sentence in bundle["text/plain"], sentence in bundle["text/html"]) == (True, True)


def test_the_chart_is_on_a_log_scale_and_a_name_stays_text():
    html = shown(with_errors([0, 0.001, 0.01, 0.1], name := "<b>'x' & y\uffff"))["text/html"]
    assert name not in html
    svg = ElementTree.fromstring(base64.b64decode(html.split("base64,")[1].split("'")[0]))
    labels = {each.text: float(each.get("y")) - 4 for each in svg.findall(".//{*}text[@text-anchor='end']")}
    heights = [float(each.get("cy")) for each in svg.findall(".//{*}circle[@r='2']")]
    assert heights == pytest.approx([labels[tick] for tick in ("0", "0.001", "0.01", "0.1")])
    assert heights[1] - heights[2] == pytest.approx(heights[2] - heights[3])
    assert svg.findall(".//{*}text")[-1].text.startswith("<b>'x' & y")


def test_the_view_of_a_long_text_stays_within_its_size(models):
    comparison = nbkit.compare(models, text=TEXT, layers=True)
    readings = [replace(each, tokens=each.tokens * 60, kl=each.kl * 60) for each in comparison.readings]
    bundle = shown(replace(comparison, text=TEXT * 60, readings=readings))
    assert 300_000 < len(json.dumps(bundle)) < 500_000
    assert f"of {len(readings[0].tokens):,} tokens are shown" in bundle["text/html"]
    assert "tokens are shown" not in shown(comparison)["text/html"]
