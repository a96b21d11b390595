"""Prefix trees, read branch by branch or in packed passes, against each text read alone."""

import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import nbkit
from nbkit import NbkitError
from nbkit.analysis.harness.scoring import score
from nbkit.decoding.likelihoods import Continuation, prefix_tree
from nbkit.decoding.packing import packed
from nbkit.decoding.prompt_tree import in_one_tree
from nbkit.models.base import client_of
from nbkit.models.stream import wait_for
from tests.support import families, tiny

_TEXTS = st.lists(st.integers(0, 2), min_size=2, max_size=12)
_CONTINUATIONS = _TEXTS.flatmap(lambda ids: st.builds(Continuation, st.just(ids), st.integers(1, len(ids) - 1)))
_OLDER = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 64},
    "gpt_neo": {"hidden_size": 64, "num_layers": 2, "num_heads": 2, "window_size": 20}
    | {"attention_types": [[["global", "local"], 1]]},
    "falcon": {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "alibi": True},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 8},
}
_NOT_PACKED = {"falcon", "mamba", "qwen3_5", "granite_hybrid", "lfm2", "nemotron_h"}


@given(st.lists(_CONTINUATIONS, min_size=1, max_size=12), st.integers(1, 3), st.integers(11, 40))
def test_each_prefix_is_read_once_and_each_token_scored_after_its_own(continuations, chunk, cells):
    cache, read, scored = [], 0, []
    for each in packed(prefix_tree(dict(enumerate(continuations))), chunk, cells):
        cache = [cache[cell] for cell in each.kept] + each.tokens
        seen = [np.array(cache)[row].tolist() for row in each.visible]
        assert len(cache) <= cells
        assert each.positions == [len(ids) - 1 for ids in seen]
        read += len(each.tokens)
        scored += [(who.index, [*seen[each.rows[row]], id_]) for who, (row, id_) in zip(each.scored, each.targets)]  # noqa: B905
    assert read == len({tuple(ids[:end]) for ids, _ in continuations for end in range(1, len(ids))})
    wanted = [(n, ids[: at + 1]) for n, (ids, first) in enumerate(continuations) for at in range(first, len(ids))]
    assert sorted(scored) == sorted(wanted)


def saved(family, folder):
    if family not in _OLDER:
        return families.save(family, folder)
    tokenizer = tiny.sentencepiece_tokenizer(folder)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **ids, **_OLDER[family])
    )
    families.shake(model)
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", [*families.FAMILIES, *_OLDER])
def test_families(family, tmp_path):
    """The lengths are on both sides of sliding windows and of LongRoPE's switch."""
    draw, scores = random.Random(0), {}
    trunk = draw.choices(range(3, 300), k=56)
    texts = [trunk[:size] + draw.choices(range(3, 300), k=4) for size in (1, 5, 5, 12, 18, 19, 20, 30, 36, 37, 38, 56)]
    continuations = [Continuation(ids, max(1, len(ids) - 7)) for ids in texts]
    model = families.auto_class(family).from_pretrained(saved(family, tmp_path))
    with nbkit.load(tmp_path, backend="transformers", n_batch=2 if family == "llama3" else 8) as llm:
        client = client_of(llm)
        score(runner := client.runner(), continuations, scores.__setitem__)
        cells, config = runner.tree_limits()[0], client.check_options({"temperature": 0, "max_tokens": 2})
        prompts = in_one_tree(list(map(tuple, texts[:8])), runner.chunk, cells)
        jobs = {index: client.submit(prompt, config) for index, prompt in prompts.items()}
        for job in jobs.values():
            wait_for(job)
    assert (cells == 0) == (family in _NOT_PACKED)

    @torch.no_grad()
    def logprobs(ids, first):
        rows = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
        return [rows[at - 1, ids[at]].item() for at in range(first, len(ids))]

    expected = [sum(logprobs(*each)) for each in continuations]
    assert [scores[index].logprob for index in range(len(texts))] == pytest.approx(expected, abs=1e-3)
    for index, job in jobs.items():
        expected = logprobs(texts[index] + [token.id for token in job.tokens], len(texts[index]))
        assert [token.logprob for token in job.tokens] == pytest.approx(expected, abs=1e-3)


def test_logits_that_are_not_numbers(tiny_folder, tiny_tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    model.model.embed_tokens.weight.data[5] = torch.nan
    with nbkit.load(model, tokenizer=tiny_tokenizer) as llm, pytest.raises(NbkitError, match="NaN or infinite"):
        score(client_of(llm).runner(), [Continuation([4, 5, 6], 1)], print)
