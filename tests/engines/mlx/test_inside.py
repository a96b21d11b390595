"""What looking inside an MLX model leaves alone, skips and refuses."""

import json
import threading
from contextlib import closing, contextmanager

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import llama

import nbkit
from nbkit.core.errors import InputError
from nbkit.decoding.edits import Edit, Sweep
from nbkit.engines.mlx import attention
from nbkit.engines.mlx.engine import MlxEngine
from nbkit.models.base import client_of
from tests.engines.mlx.odd_models import KEPT_KEYS
from tests.support import tiny
from tests.support.agreement import GREEDY, prompt
from tests.support.reference import logprobs_of

STEERING = nbkit.Direction(vector=np.ones(64, np.float32), layer=0)


@pytest.fixture
def llm(tiny_folder):
    with nbkit.load(tiny_folder, backend="mlx", dtype="float32", n_batch=8) as model:
        yield model


def on_engine(llm, work):
    return client_of(llm).engine_runner()._owner.call(lambda scheduler: work(scheduler.engine))


def modules(llm):
    return on_engine(llm, lambda engine: [(type(each), set(vars(each))) for each in engine._model.module.modules()])


def answer(llm):
    return logprobs_of(llm.generate(prompt(12), **GREEDY))


def last_head_patch(runs=2):
    return Edit("heads", 1, np.zeros((1, 1, 1, 1), np.float32), np.eye(runs, dtype=bool)[:, None, :, None])


def test_plain_decoding_never_looks_for_blocks(llm, monkeypatch):
    expected = answer(llm)
    monkeypatch.delattr(MlxEngine, "_blocks")
    assert answer(llm) == expected


def test_steered_decoding_runs_ahead(llm, monkeypatch):
    variant, queued, queue = llm.with_steering(STEERING), [], MlxEngine.queue
    monkeypatch.setattr(MlxEngine, "queue", lambda *args: queued.append(queue(*args)))
    ahead = answer(variant)
    assert len(queued) >= len(ahead) - 1
    monkeypatch.setattr(MlxEngine, "queue", lambda *args: None)
    assert answer(variant) == ahead != answer(llm)


def test_variants_and_their_parent_share_a_forward_pass(llm, monkeypatch):
    models, sizes, call = [llm, llm.with_steering(STEERING), llm.without_heads([(0, 1)])], set(), llama.Model.__call__

    def noting(model, tokens, **options):
        sizes.add(len(tokens))
        return call(model, tokens, **options)

    monkeypatch.setattr(llama.Model, "__call__", noting)
    for stream in [model.stream(prompt(5), min_tokens=200, max_tokens=200) for model in models]:
        stream.result()
    assert len(models) in sizes


def test_an_error_in_the_forward_pass_leaves_no_hook(llm, monkeypatch):
    before, expected = modules(llm), answer(llm)
    variant = llm.with_steering(STEERING).without_heads([(0, 0)])
    uses = answer, lambda model: model.attention(prompt(5)), lambda model: model.patch(prompt(5), prompt(5, 9), 5, 6)
    with monkeypatch.context() as patch:
        patch.setattr(llama.MLP, "__call__", lambda *_: 1 / 0)
        for use in uses:
            with pytest.raises(nbkit.NbkitError, match="ZeroDivisionError"):
                use(variant)
    assert (modules(llm), answer(llm)) == (before, expected)


def test_another_model_runs_as_ever_in_the_middle_of_a_capture(llm, tiny_folder, monkeypatch):
    with nbkit.load(tiny_folder, backend="mlx", dtype="float32") as other:
        variant, expected, meanwhile, threads = llm.with_steering(STEERING), answer(other), [], set()
        alone, weights = variant.attention(prompt(5)).weights, attention._weights

        def pausing(*args, **options):
            threads.add(threading.get_ident())
            meanwhile.append(answer(other))
            return weights(*args, **options)

        monkeypatch.setattr(attention, "_weights", pausing)
        assert np.array_equal(variant.attention(prompt(5)).weights, alone)
    assert (meanwhile, len(threads)) == ([expected] * 2, 1)


def test_a_cancelled_sweep_stops_at_the_next_block_and_leaves_no_hook(llm):
    before, expected, sweep = modules(llm), answer(llm), Sweep(prompt(20), (), [last_head_patch()] * 2, 3)

    def run(engine, allowed):
        asked = []
        with closing(engine.patched(sweep, lambda: asked.append(1) or len(asked) > allowed)) as batches:
            return len(list(batches)), len(asked)

    batches, blocks = on_engine(llm, lambda engine: run(engine, 1000))
    assert (batches, blocks) == (2, 2 + 3 * 2 + 2 * 3)  # the prefix; three chunks unpatched; their last block, twice
    for allowed in range(blocks):
        assert on_engine(llm, lambda engine, allowed=allowed: run(engine, allowed)) == (allowed > 10, allowed + 1)
    assert (modules(llm), answer(llm)) == (before, expected)


def test_a_sweep_and_the_lens_unembed_no_more_than_they_need(llm, monkeypatch):
    llm.activations(prompt(2))
    shapes, call = [], llama.LlamaModel.__call__

    def noting(*args):
        shapes.append((normed := call(*args)).shape[:2])
        return normed

    monkeypatch.setattr(llama.LlamaModel, "__call__", noting)
    llm.patch(prompt(6), [*prompt(3), *prompt(3, 9)], 5, 6, by="head")
    assert set(shapes) == {(1, 1), (2, 1)}
    shapes.clear()
    llm.lens(prompt(6))
    assert shapes == [(1, 1), (1, 12)]


def test_unembedding_runs_no_block(llm, monkeypatch):
    stream, expected = llm.activations(prompt(6)).residual[-1], llm.lens(prompt(6)).top_ids[-1, :, 0].tolist()
    monkeypatch.setattr(llama.TransformerBlock, "__call__", None)
    assert on_engine(llm, lambda engine: [mx.argmax(row).item() for row in engine.unembed(stream)]) == expected


@contextmanager
def odd(name, folder):
    config = tiny.saved_model("llama", folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_file": "odd.py"}))
    (folder / "odd.py").write_text(f"from tests.engines.mlx.odd_models import ModelArgs, {name} as Model")
    with nbkit.load(folder, backend="mlx", dtype="float32", trust_remote_code=True) as model:
        yield model
        assert len(answer(model)) == GREEDY["max_tokens"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("Looped", "one residual stream"), ("Rescaled", "one residual stream"), ("Shortcut", "model's own logits")],
)
def test_a_model_that_is_no_plain_stack_of_blocks_is_refused(name, cause, tmp_path):
    with odd(name, tmp_path) as model, pytest.raises(InputError, match=f"cannot look inside.*{cause}"):
        model.lens("one two")


def test_attention_that_cannot_be_reached_is_refused_and_the_rest_works(tmp_path, llm):
    with odd("Indirect", tmp_path) as model:
        for refused in (
            lambda: model.attention("one two"),
            lambda: model.without_heads([(1, 1)]),
            lambda: model.patch(prompt(4), prompt(4, 9), 5, 6, by="head"),
        ):
            with pytest.raises(InputError, match=r"cannot reach the attention .* layer 1 .* transformers backend"):
                refused()
        assert model.lens("one two").logprobs == pytest.approx(llm.lens("one two").logprobs, abs=1e-5)
        assert model.attention("one two", 0).weights == pytest.approx(llm.attention("one two", 0).weights, abs=1e-5)


def test_attention_to_keys_whose_places_are_unknown_is_refused(tmp_path):
    with odd("Forgetful", tmp_path) as model, pytest.raises(InputError, match="attention weights in layer 1"):
        model.attention(prompt(KEPT_KEYS + 1))
