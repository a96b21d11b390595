"""The threads that `bench` reports are those that the engines run on."""

import llama_cpp
import pytest
import torch

import nbkit
from nbkit import NbkitError
from nbkit.analysis.bench.measuring import threads_of
from tests.analysis.test_bench import QUICK
from tests.support.scripted import hashing

SETTINGS = [{}, {"n_threads": 3}, {"n_threads": 1, "n_threads_batch": 2}]


@pytest.mark.parametrize("options", SETTINGS)
def test_they_are_torch_s(tiny_folder, options):
    seen = []
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.append(torch.get_num_threads())),
        nbkit.load(tiny_folder, backend="transformers", **options) as llm,
    ):
        seen.clear()
        llm.generate(list(range(10, 30)), min_tokens=2, max_tokens=2, temperature=0)
        assert threads_of(llm) == (seen[-1], seen[0])


@pytest.mark.parametrize("options", SETTINGS)
def test_they_are_llama_cpp_s(tiny_gguf, options, monkeypatch):
    seen, decode = set(), llama_cpp.llama_decode

    def watched(context, batch):
        seen.add((llama_cpp.llama_n_threads(context), llama_cpp.llama_n_threads_batch(context)))
        return decode(context, batch)

    with nbkit.load(tiny_gguf, **options) as llm:
        monkeypatch.setattr(llama_cpp, "llama_decode", watched)
        llm.generate([10, 11], max_tokens=1, temperature=0)
        assert seen == {threads_of(llm)}


def test_they_are_shown_and_can_be_set(tiny_gguf):
    with nbkit.load(tiny_gguf, n_threads=1, n_threads_batch=2) as llm:
        own, chosen = nbkit.bench(llm, **QUICK), nbkit.bench([llm, tiny_gguf], n_threads=3, **QUICK)
    assert own.to_frame()[["n_threads", "n_threads_batch"]].to_numpy().tolist() == [[1, 2]]
    assert chosen.to_frame()[["n_threads", "n_threads_batch"]].to_numpy().tolist() == [[3, 3]] * 2
    for result, words in ((own, "1 thread, 2 for prefill"), (chosen, "3 threads")):
        assert all(words in form for form in result._repr_mimebundle_().values())


def test_threads_that_cannot_be_set_are_refused(tiny_gguf):
    assert nbkit.bench(hashing().llm(), **QUICK).to_frame().n_threads.isna().all()
    with pytest.raises(NbkitError, match="cannot load scripted again on other threads"):
        nbkit.bench(hashing().llm(), n_threads=2)
    with pytest.raises(NbkitError, match="n_threads must be"):
        nbkit.bench(tiny_gguf, n_threads=0)
