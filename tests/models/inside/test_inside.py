"""What looking inside does alike on every engine: reading texts, refusing bad input, and stopping."""

import pickle
import threading

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import nbkit
from nbkit import Direction, NbkitError
from nbkit.core import machine
from nbkit.engines.transformers.engine import TransformersEngine
from tests.support import tiny
from tests.support.kernel import Kernel
from tests.support.reference import SMOL, logprobs_of

TEXT, OTHER = "one two see the sun a bee", "one two see the fee a bee"
SUN, FEE = " sun", " fee"


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with nbkit.load(tiny_folder, backend="transformers", n_batch=4) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def joy(llm):
    return llm.direction([TEXT], [OTHER], layer=0)


def test_a_text_is_read_as_score_reads_it(llm):
    lens, scores = llm.lens(TEXT), llm.score(TEXT)
    assert lens.ids == [token.id for token in scores.tokens]
    assert lens.targets[:-1] == lens.tokens[1:]
    assert lens.logprobs[-1, :-1] == pytest.approx([token.logprob for token in scores.tokens[1:]], abs=1e-4)
    assert lens.ranks[-1, :-1].tolist() == [token.rank for token in scores.tokens[1:]]
    assert lens.entropy[-1, :-1] == pytest.approx([token.entropy for token in scores.tokens[1:]], abs=1e-4)
    assert lens.top_ids[-1, 2].tolist() == [each.id for each in scores.tokens[3].top]
    assert (lens.ranks[-1, -1], lens.targets[-1]) == (1, lens.top_tokens[-1, -1, 0])


def test_messages_ids_and_an_answer_are_read_as_generate_read_them(llm):
    messages = [{"role": "user", "content": TEXT}]
    answer = llm.generate(messages, min_tokens=5, max_tokens=5, seed=0)
    assert llm.activations(messages).ids == llm.activations(np.array(answer.prompt_ids)).ids == answer.prompt_ids
    lens = llm.lens(answer)
    assert lens.answer_start == len(answer.prompt_ids)
    assert lens.logprobs[-1, lens.answer_start - 1 : -1] == pytest.approx(logprobs_of(answer), abs=1e-4)


def test_one_token_is_a_text_too(llm):
    assert llm.attention([1]).weights.tolist() == [[[[1.0]]] * 2] * 2
    assert llm.lens([1]).ranks[-1].tolist() == [1]


@pytest.mark.parametrize(("layers", "rows"), [(1, [1]), ([1, 0], [1, 0]), (range(1), [0]), (np.array([1]), [1])])
def test_layers_come_in_the_order_given(llm, layers, rows):
    for look, field in [(llm.activations, "residual"), (llm.attention, "weights"), (llm.lens, "logprobs")]:
        chosen = look(TEXT, layers=layers)
        assert list(chosen.layers) == rows
        assert np.allclose(getattr(chosen, field), getattr(look(TEXT), field)[rows], atol=1e-5)
    for by in ("layer", "head"):
        whole = llm.patch(TEXT, OTHER, SUN, FEE, by).effects
        assert llm.patch(TEXT, OTHER, SUN, FEE, by, layers=layers).effects == pytest.approx(whole[rows], abs=1e-3)


def test_results_pickle(llm, joy):
    for result, field in [(llm.lens(TEXT), "top_tokens"), (llm.attention(TEXT), "weights"), (joy, "vector")]:
        assert np.array_equal(getattr(pickle.loads(pickle.dumps(result)), field), getattr(result, field))


def test_each_text_weighs_the_same_in_a_direction(llm):
    texts = pd.Series([TEXT, "a bee", "the sun " * 9])
    means = [llm.activations(text, 1).residual[0, 1:].mean(axis=0) for text in [*texts, OTHER]]
    assert llm.direction(texts, OTHER).vector == pytest.approx(np.mean(means[:3], axis=0) - means[3], abs=1e-4)


def test_a_vector_of_ones_own_steers(llm, joy):
    own = Direction(vector=torch.tensor(joy.vector) * 2, layer=0)
    steered = [model.activations(TEXT, 0).residual for model in (llm.with_steering(own), llm.with_steering(joy, 2))]
    assert np.allclose(steered[0], steered[1])
    assert np.allclose(steered[0] - llm.activations(TEXT, 0).residual, 2 * joy.vector, atol=1e-4)


def test_a_direction_is_for_its_own_model_on_any_engine(llm, joy, tiny_folder, tiny_tokenizer):
    with nbkit.load(tiny_folder, backend="llama_cpp", quant="q8_0") as quantized:
        assert quantized.with_steering(joy).info.changes == llm.with_steering(joy).info.changes
    torch.manual_seed(1)
    same_shape = transformers.AutoModelForCausalLM.from_config(tiny.random_model("llama", tiny_tokenizer).config)
    for source, options in [(same_shape, {"tokenizer": tiny_tokenizer}), (SMOL, {})]:
        with nbkit.load(source, **options) as other, pytest.raises(NbkitError, match=r"another model, .*tiny llama"):
            other.with_steering(joy)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.lens(""), "text is empty"),
        (lambda llm: llm.lens(None), "must be a string, a list of chat messages"),
        (lambda llm: llm.lens([TEXT, OTHER]), "one text at a time"),
        (lambda llm: llm.lens([1, 10**6]), "1000000|1,000,000"),
        (lambda llm: llm.lens([5] * 513), "513 tokens, and this model takes 512"),
        (lambda llm: llm.lens(TEXT, track=" sun bee"), "track must be one token.* 2: ' sun', ' bee'"),
        (lambda llm: llm.lens(TEXT, track=10**6), "track must be a whole number from 0"),
        (lambda llm: llm.attention(TEXT, 2), "from 0 to 1, not 2"),
        (lambda llm: llm.attention(TEXT, [-1]), "from 0 to 1, not -1"),
        (lambda llm: llm.attention(TEXT, range(10**12)), "from 0 to 1, not 2"),
        (lambda llm: llm.attention(TEXT, "0"), "a layer's number, or a list"),
        (lambda llm: llm.attention(TEXT, [0, 0]), "0 twice"),
        (lambda llm: llm.attention(TEXT, []), "layers is empty"),
        (lambda llm: llm.patch(TEXT, OTHER + " a", SUN, FEE), "equally long.* 8 tokens.* 9. They part at position 5"),
        (lambda llm: llm.patch(TEXT, TEXT, SUN, FEE), "texts are the same"),
        (lambda llm: llm.patch(TEXT, OTHER, " sun bee", FEE), "answer must be one token"),
        (lambda llm: llm.patch(TEXT, OTHER, SUN, ""), "foil must be one token"),
        (lambda llm: llm.patch(TEXT, OTHER, SUN, SUN), "same token"),
        (lambda llm: llm.patch(TEXT, OTHER, SUN, FEE, by="heads"), "'layer' or 'head'"),
        (lambda llm: llm.without_heads(np.ndindex(2, 2)).patch(TEXT, OTHER, SUN, FEE), "nothing to restore"),
        (lambda llm: llm.direction([], [TEXT]), "toward has no texts"),
        (lambda llm: llm.direction([TEXT], [TEXT, [5]]), "Text 2 of away is the one token"),
        (lambda llm: llm.direction([TEXT], [TEXT, float("nan")]), "Text 2 of away must be a string"),
        (lambda llm: llm.direction([TEXT], [OTHER], layer=2), "from 0 to 1, not 2"),
        (lambda llm: llm.with_steering(np.ones(64)), "must be a Direction"),
        (lambda llm: llm.with_steering(Direction(vector=[1.0], layer=0)), "1 numbers.* has 64"),
        (lambda llm: llm.with_steering(Direction(vector=[1.0] * 64, layer=2)), "from 0 to 1, not 2"),
        (lambda llm: llm.with_steering(Direction(vector=[1.0] * 64, layer=0), np.nan), "strength must be a number"),
        (lambda _: Direction(vector=[np.nan], layer=0), "finite numbers"),
        (lambda llm: llm.without_heads([(0, 2)]), "head in layer 0 .* from 0 to 1, not 2"),
        (lambda llm: llm.without_heads([(2, 0)]), "layer of .* from 0 to 1, not 2"),
        (lambda llm: llm.without_heads((0, 1)), r"list of \(layer, head\) pairs"),
    ],
)
def test_bad_input_gets_its_cause(llm, call, message):
    with pytest.raises(NbkitError, match=message):
        call(llm)


@pytest.mark.heavy
def test_an_answer_that_lacks_its_space_is_caught_and_its_id_is_not():
    texts = "The capital of France is", "The capital of Italy is"
    with nbkit.load(SMOL, backend="transformers") as llm:
        with pytest.raises(NbkitError, match=r"leads to ' Paris', with a space.* id, (\d+)") as refusal:
            llm.patch(*texts, "Paris", " Rome", layers=0)
        (meant,) = llm.tokenize("Paris")
        assert str(meant) in str(refusal.value)
        assert llm.patch(*texts, meant, " Rome", layers=0).answer == "Paris"


def test_arrays_that_would_not_fit_are_refused_with_their_size(llm, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 5_000_000)
    with pytest.raises(NbkitError, match=r"4 MB \(2 × 2 × 500 × 500 numbers\).* 5 MB .*layers="):
        llm.attention([5] * 500)
    assert llm.attention([5] * 500, layers=1).weights.shape == (1, 2, 500, 500)


def test_a_model_whose_lens_misses_its_own_logits_is_refused(tiny_folder, monkeypatch):
    unembed = TransformersEngine.unembed
    monkeypatch.setattr(
        TransformersEngine, "unembed", lambda self, stream: [1.1 * row for row in unembed(self, stream)]
    )
    with nbkit.load(tiny_folder, backend="transformers") as llm:
        for look in (llm.lens, llm.attention, llm.activations):
            with pytest.raises(NbkitError, match="does not give the model's own logits"):
                look(TEXT)
        assert len(llm.generate(TEXT, min_tokens=2, max_tokens=2).tokens) == 2


def test_closing_the_model_ends_a_sweep(tiny_folder):
    llm = nbkit.load(tiny_folder, backend="transformers")
    llm.lens(TEXT)
    (closer := threading.Timer(0.5, llm.close)).start()
    with pytest.raises(NbkitError, match="closed"):
        llm.patch([5] * 500, [6] * 500, SUN, FEE)
    closer.join()


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["transformers", "llama_cpp"])
def test_an_interrupt_keeps_a_sweeps_effects_and_leaves_no_patch_behind(backend):
    with Kernel() as kernel:
        kernel.check(f"import numpy as np, nbkit\nllm = nbkit.load({SMOL!r}, backend={backend!r})")
        numbers = "[token.logprob for token in llm.generate('Hi', temperature=0, max_tokens=5).tokens]"
        before = kernel.value(numbers)
        kernel.check(
            "texts = [f'{land} is a land. ' + 'It is large. ' * 8 + 'Its capital is' for land in ('France', 'Italy')]"
        )
        cell, _ = kernel.interrupt_when(
            "llm.patch(*texts, ' Paris', ' Rome')", lambda cell: sum("Patching" in str(f) for f in cell.frames) > 3
        )
        assert cell.reply["ename"] == "KeyboardInterrupt"
        assert kernel.value("llm.last_patch.complete") is False
        assert kernel.value("bool(np.isnan(llm.last_patch.effects[-1]).all())")
        assert kernel.value("float(llm.last_patch.effects[0, 0])") == pytest.approx(1, abs=0.05)
        assert kernel.value(numbers) == before


def test_an_overflow_is_put_down_to_the_steering(llm):
    variant = llm.with_steering(Direction(vector=np.full(64, 1e36), layer=0), strength=1e6)
    for call in (
        variant.generate,
        variant.score,
        variant.lens,
        lambda text: variant.direction([text], [OTHER]),
        lambda text: variant.patch(text, OTHER, 7, 8),
    ):
        with pytest.raises(NbkitError, match=r"NaN or infinite\. Steer with less strength"):
            call(TEXT)


def test_a_variant_that_is_closed_midway_says_so(llm, joy, monkeypatch):
    variant, unembed = llm.with_steering(joy), TransformersEngine.unembed
    monkeypatch.setattr(TransformersEngine, "unembed", lambda *args: variant.close() or unembed(*args))
    with pytest.raises(NbkitError, match=r"closed while it was reading a text\. Make the variant again"):
        variant.lens(TEXT)
