"""The code for GPUs. It runs here on the CPU's tensors, and on real GPUs in `make test-cuda`."""

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, modeling_utils

import nbkit
from nbkit import NbkitError
from nbkit.decoding.scheduler import Scheduler
from nbkit.engines.transformers.engine import TransformersEngine
from nbkit.engines.transformers.ops import TorchOps
from tests.support.halves import engine_of

GPUS = [pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda", "cuda:0,1")]
reads = []
"""The operations for which the host would wait for a GPU."""


class Copies(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads.extend({function.__name__} & {"tolist", "numpy", "cpu"})
        return function(*args, **kwargs or {})


class Scalars(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        reads.extend({function.__name__.split(".")[0]} & {"_local_scalar_dense", "item", "is_nonzero", "nonzero"})
        return function(*args, **kwargs or {})


@pytest.fixture(scope="module", params=["cpu", *GPUS])
def on_device(request, tiny_folder):
    """Its logits stay in torch, as on a GPU."""
    build, step = TransformersEngine.__init__, Scheduler.step

    def in_torch(self, *arguments):
        build(self, *arguments)
        self._on_cpu, self.ops = False, TorchOps(self._device)

    def watched(self):
        with Copies(), Scalars():
            return step(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransformersEngine, "__init__", in_torch)
        patch.setattr(Scheduler, "step", watched)
        llm = nbkit.load(tiny_folder, device=request.param, dtype="float32")
    with llm:
        yield llm


@pytest.fixture(scope="module")
def on_host(tiny_folder):
    with nbkit.load(tiny_folder, device="cpu", dtype="float32") as llm:
        yield llm


SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
    {"temperature": 1.0, "top_k": 0, "repetition_penalty": 1.2, "presence_penalty": 0.5, "top_logprobs": 0},
    {"temperature": 1.0, "regex": "[a-z ]{200}"},
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_token_takes_one_read_and_has_the_hosts_numbers(on_device, on_host, settings):
    options = {"max_tokens": 12, "min_tokens": 12, "seed": 3, **settings}
    expected = on_host.generate("one two", **options).tokens
    on_device.generate("warm", **options)
    reads.clear()
    tokens = on_device.generate("one two", **options).tokens
    assert reads == ["tolist"] * 12
    for token, other in zip(tokens, expected, strict=True):
        assert (token.id, token.rank, [top.id for top in token.top]) == (
            other.id,
            other.rank,
            [t.id for t in other.top],
        )
        for name in ("logprob", "entropy", "constrained_logprob"):
            assert getattr(token, name) == pytest.approx(getattr(other, name), abs=1e-3)


def test_batches_scores_and_the_lens_have_the_hosts_numbers(on_device, on_host):
    def numbers(llm):
        answers = llm.generate_batch(["one", "two three four"], temperature=0, max_tokens=4)
        scored = llm.score("one two three four")
        logprobs = [token.logprob for each in (*answers, scored) for token in each.tokens]
        return [*logprobs, *llm.lens("one two").to_frame()["logprob"]]

    assert numbers(on_device) == pytest.approx(numbers(on_host), abs=1e-3)


def test_trees_are_read_though_the_first_and_the_last_gpu_differ(tiny_folder, on_device):
    def to_the_first(_, arguments, options):  # as accelerate does
        rows = options["logits_to_keep"]
        return arguments, options | {"logits_to_keep": rows.to("meta") if torch.is_tensor(rows) else rows}

    model = AutoModelForCausalLM.from_pretrained(tiny_folder)
    model.hf_device_map = {"": "cpu"}
    model.register_forward_pre_hook(to_the_first, with_kwargs=True)
    with nbkit.load(model, tokenizer=AutoTokenizer.from_pretrained(tiny_folder)) as llm:
        assert engine_of(llm).tree_cells() == engine_of(on_device).tree_cells() > 0


@pytest.fixture(scope="module")
def deep(tiny_folder, tmp_path_factory):
    """A model of twelve blocks, and its bytes."""
    folder, tokenizer = tmp_path_factory.mktemp("deep"), AutoTokenizer.from_pretrained(tiny_folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16384, "num_attention_heads": 2, "num_hidden_layers": 12}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, sum(parameter.nbytes for parameter in model.parameters())


@pytest.fixture
def planned(deep, monkeypatch):
    """Loads on GPUs that have these shares of the model's size free. Returns those that transformers would use."""
    (folder, size), plan, maps = deep, modeling_utils._get_device_map, []

    def on_the_cpu(*arguments):
        maps.append(plan(*arguments))
        return {"": "cpu"}

    def load(shares, **options):
        for name, stand_in in {
            "is_available": lambda: True,
            "device_count": lambda: len(shares),
            "mem_get_info": lambda gpu: (int(size * shares[gpu.index or 0]), 0),
            "memory_reserved": lambda gpu: 0,
            "memory_allocated": lambda gpu: 0,
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(modeling_utils, "_get_device_map", on_the_cpu)
        nbkit.load(folder, n_ctx=64, **options).close()
        return {getattr(place, "index", place) or 0 for place in maps[-1].values()}

    return load


@pytest.mark.parametrize(
    ("shares", "device", "used"),
    [
        ([2, 3], None, {0}),
        ([0.5, 2], None, {1}),
        ([0.7, 0.1, 0.7], None, {0, 2}),
        ([0.5, 0.5, 0.5], "cuda", {0, 1, 2}),
        ([2, 2, 2], "cuda:2, cuda:1", {1, 2}),
    ],
)
def test_a_model_goes_to_the_gpus_that_it_needs(planned, shares, device, used):
    assert planned(shares, device=device) == used


@pytest.mark.parametrize(
    ("shares", "options", "message"),
    [
        ([0.4, 0.4], {}, "is free. Unload another model"),
        ([0.5, 2], {"device": "cuda:0"}, "is free. Unload another model"),
        ([2, 2], {"device": "cuda:1,2"}, "no device cuda:1,2 here. .* Its GPUs are cuda:0,1"),
    ],
)
def test_gpus_that_cannot_hold_a_model_are_refused(planned, shares, options, message):
    with pytest.raises(NbkitError, match=message):
        planned(shares, **options)


def test_a_model_is_never_left_partly_on_the_disk(deep, planned, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "hf_device_map", {"lm_head": "disk"}, raising=False)
    with pytest.raises(NbkitError, match="cannot be divided so that they fit on cuda:0,1"):
        planned([0.51, 0.51])
