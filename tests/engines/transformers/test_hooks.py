"""Looking inside a model that the user holds: in whatever state it is, and without a trace left on it."""

import copy
import signal
import threading

import numpy as np
import peft
import pytest
import torch
import transformers

import nbkit
from nbkit import NbkitError
from tests.support import reference, tiny
from tests.support.agreement import GREEDY, Pair, prompt
from tests.support.inside import assert_close, check_patching, relative_error, steered
from tests.support.inside_reference import Reference
from tests.support.reference import logprobs_of

IDS, OTHER = prompt(12), prompt(12, first=60)


@pytest.fixture
def model(tiny_tokenizer):
    return tiny.random_model("llama", tiny_tokenizer).eval()


@pytest.fixture
def llm(model, tiny_tokenizer):
    with nbkit.load(model, tokenizer=tiny_tokenizer) as loaded:
        yield loaded


def state_of(model):
    modules = [
        (name, sorted(vars(each)), each.training, [*each._forward_pre_hooks, *each._forward_hooks])
        for name, each in model.named_modules()
    ]
    return modules, model.config._attn_implementation


def check_everything(llm, plain):
    expected = plain.run(IDS)
    assert relative_error(llm.activations(IDS).residual, expected.stream) < 1e-4
    assert_close(llm.attention(IDS).weights, expected.attention, 1e-4)
    assert_close(llm.lens(IDS, track=7).logprobs, plain.lens(expected.stream)[..., 7], 1e-3)
    for by in ("layer", "head"):
        check_patching(llm, plain, 8, 3, by)
    variant, steering = steered(llm, plain, 0)
    with plain.changed(steering, [(1, 1)]) as changed:
        Pair(llm, changed, None).check_greedy(variant.without_heads([(1, 1)]).generate(IDS, **GREEDY))


def test_a_model_in_training_mode_is_left_as_it_was(tiny_tokenizer):
    model = tiny.random_model("dropout", tiny_tokenizer).train()
    before = state_of(model)
    with nbkit.load(model, tokenizer=tiny_tokenizer) as llm:
        check_everything(llm, Reference(model))
        assert state_of(model) == before


def test_only_a_call_for_attention_is_eager_and_plain_calls_have_no_hooks(model, llm):
    variant, seen = steered(llm, Reference(model), 0)[0], []
    block = model.model.layers[0]
    block.mlp.register_forward_hook(
        lambda *_: seen.append((model.config._attn_implementation, len(block._forward_hooks)))
    )
    llm.attention(IDS)
    llm.activations(IDS)
    variant.generate(IDS, max_tokens=1)
    llm.generate(IDS, max_tokens=1)
    assert seen == [("eager", 0), ("sdpa", 1), ("sdpa", 1), ("sdpa", 0)]


def test_a_sweep_batches_its_runs_and_leaves_out_what_precedes_the_patch(model, llm):
    shapes = {}
    for name in ("model.layers.0.mlp", "model.layers.1.mlp", "lm_head"):
        note = shapes.setdefault(name, set()).add
        model.get_submodule(name).register_forward_hook(lambda _, __, output, note=note: note(output.shape[:2]))
    llm.patch(IDS, IDS[:9] + OTHER[9:], 7, 8, by="head", layers=1)
    assert [[shape for shape in each if shape[0] > 1] for each in shapes.values()] == [[], [(2, 3)], [(2, 1)]]


def test_the_users_own_hooks_are_part_of_the_model(model, llm):
    model.model.layers[1].register_forward_pre_hook(lambda _, args: args[0] * 0.5)
    model.model.layers[1].register_forward_hook(lambda _, __, stream: stream + 1)
    plain = Reference(model)
    assert_close(llm.lens(IDS, track=7).logprobs, plain.lens(plain.run(IDS).stream)[..., 7], 1e-3)
    check_patching(llm, plain, 8, 3, "head")


def test_a_forward_that_was_replaced_is_put_back(model, llm):
    """accelerate does this to move tensors between devices."""
    block = model.model.layers[0]
    block.forward = own = lambda *args, **kwargs: type(block).forward(block, *args, **kwargs)
    llm.lens(IDS)
    assert block.forward is own


@pytest.mark.parametrize("call", ["attention", "lens", "patch", "steer"])
def test_an_error_leaves_nothing_behind(model, llm, call):
    variant, clean, before = steered(llm, Reference(model), 0)[0], llm.generate(IDS, **GREEDY), state_of(model)
    calls = {
        "attention": lambda: variant.attention(IDS),
        "lens": lambda: variant.lens(IDS),
        "patch": lambda: variant.patch(IDS, OTHER, 7, 8),
        "steer": lambda: variant.generate(IDS),
    }

    calls[call]()

    def fail(*_):
        if call in ("attention", "steer") or "forward" in vars(
            model.model.layers[0]
        ):  # the others, once it is bypassed
            raise RuntimeError("out of memory")

    with model.model.norm.register_forward_hook(fail), pytest.raises((NbkitError, RuntimeError), match="out of memory"):
        calls[call]()
    assert state_of(model) == before
    assert logprobs_of(llm.generate(IDS, **GREEDY)) == logprobs_of(clean)


def test_an_interrupt_stops_a_sweep_at_the_next_block(model, llm):
    clean, before = llm.generate(IDS, **GREEDY), state_of(model)
    batches, interrupted = [], threading.Event()

    def note(layer, stream):
        if len(stream) > 1:
            batches.append(layer)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait(30)

    first, second = (block.mlp for block in model.model.layers)
    with (
        first.register_forward_hook(lambda _, __, stream: note(0, stream)),
        second.register_forward_hook(lambda _, __, stream: note(1, stream)),
    ):
        with pytest.raises(KeyboardInterrupt):
            llm.patch(IDS, OTHER, 7, 8, by="head")
        interrupted.set()
        assert logprobs_of(llm.generate(IDS, **GREEDY)) == logprobs_of(clean)
    assert batches == [0]
    assert state_of(model) == before


def test_the_users_own_call_is_not_steered_while_a_variant_runs(model, llm):
    variant, expected = steered(llm, Reference(model), 1)[0], reference.logprobs(model, IDS)
    reached, done = threading.Event(), threading.Event()

    def hold(*_):
        if threading.current_thread() is not threading.main_thread():
            reached.set()
            done.wait(30)

    model.model.layers[0].register_forward_hook(hold)
    stream = variant.stream(IDS, max_tokens=1)
    assert reached.wait(30)
    meanwhile = reference.logprobs(model, IDS)
    done.set()
    stream.result()
    assert meanwhile == pytest.approx(expected, abs=1e-5)


def test_blocks_that_were_replaced_are_noticed(model, llm):
    variant = steered(llm, Reference(model), 1)[0]
    model.model.layers[1] = copy.deepcopy(model.model.layers[1])
    with pytest.raises(NbkitError, match=r"blocks .* have changed"):
        variant.generate(IDS)


def test_a_lora_on_the_output_projection(model, tiny_tokenizer):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    plain = Reference(copy.deepcopy(adapted).merge_and_unload())
    with nbkit.load(adapted, tokenizer=tiny_tokenizer) as llm:
        check_everything(llm, plain)


def test_a_compiled_model(model, tiny_tokenizer):
    plain = Reference(model)
    with nbkit.load(torch.compile(model, backend="eager"), tokenizer=tiny_tokenizer) as llm:
        llm.generate(IDS, max_tokens=1)
        check_everything(llm, plain)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dtype": torch.bfloat16}, 0.1),
        ({"dtype": torch.float16}, 0.02),
        ({"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}, 0.2),
    ],
    ids=["bfloat16", "float16", "bitsandbytes"],
)
def test_a_model_of_lower_precision_is_near_float32(tiny_folder, tiny_tokenizer, options, error):
    plain = Reference(transformers.AutoModelForCausalLM.from_pretrained(tiny_folder))
    rounded = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder, **options)
    with nbkit.load(rounded, tokenizer=tiny_tokenizer) as llm:
        variant, steering = steered(llm, plain, 0)
        variant, expected = variant.without_heads([(1, 1)]), plain.run(IDS, steering, [(1, 1)])
        residual = variant.activations(IDS).residual
        assert residual.dtype == np.float32
        assert 0 < relative_error(residual, expected.stream) < error < relative_error(residual, plain.run(IDS).stream)
        assert_close(variant.attention(IDS).weights, expected.attention, error)
        assert_close(llm.lens(IDS).logprobs[-1, :-1], reference.logprobs(rounded, IDS), error)
        change = plain.run(IDS).logits[-1] - plain.run(OTHER).logits[-1]
        tokens = int(change.argmax()), int(change.argmin())
        assert_close(
            llm.patch(IDS, OTHER, *tokens, by="head").effects, plain.effects(IDS, OTHER, *tokens, "head"), error
        )
