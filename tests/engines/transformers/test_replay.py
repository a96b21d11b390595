"""Recorded blocks must give the very bits that their own code gives."""

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

import nbkit
from nbkit.engines.transformers import packed
from tests.support import families, reference
from tests.support.adapters import TEXT, save_adapter
from tests.support.halves import engine_of, narrowed

# Past the sliding windows, LongRoPE's short context and the cache's spare room.
GREEDY = {"temperature": 0, "min_tokens": 70, "max_tokens": 70, "raw": True, "draft": False}
RECORDED = ["llama3", "mistral", "qwen2", "qwen3", "gemma3", "phi3_longrope", "granite", "olmo3", "smollm3"]


def logprobs(llm):
    return reference.logprobs_of(llm.generate(TEXT, **GREEDY))


def replayed(llm):
    return [block.checked for replays in engine_of(llm)._replays.values() for block in replays.blocks]


def with_and_without(folder, run=logprobs):
    with nbkit.load(folder) as llm:
        found, blocks = run(llm), replayed(llm)
    with nbkit.load(folder) as llm:
        engine_of(llm)._can_replay = False
        assert found == run(llm)
    return blocks


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return families.save("llama3", tmp_path_factory.mktemp("replay"))


@pytest.mark.parametrize("family", [*RECORDED, "ministral3", "gemma2", "gemma4", "deepseek_v3", "qwen3_moe"])
def test_a_family_gives_the_same_bits(family, tmp_path):
    blocks = with_and_without(families.save(family, tmp_path, sliding_window=48))
    assert set(blocks) == {True} or family not in RECORDED


@pytest.mark.parametrize("family", ["qwen2", "gemma3"])
def test_so_do_weights_in_16_bits(family, tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "COLUMN_BLOCK", 1)
    monkeypatch.setattr(packed, "_SLICE", 64 * 64)
    assert set(with_and_without(narrowed(families.save(family, tmp_path)))) == {True}


def test_the_blocks_own_code_stops_running(base, monkeypatch):
    calls, own = [], modeling_llama.rotate_half
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: calls.append(x.shape[2]) or own(x))
    with nbkit.load(base) as llm:
        llm.attention(TEXT)  # which must leave no hook behind
        logprobs(llm)
    assert calls.count(1) <= 3 * 2 * 2  # three passes, two blocks, queries and keys


def test_steering_heads_and_adapters_act_after_the_recording(base, tmp_path):
    adapter, push = save_adapter(base, tmp_path), nbkit.Direction(vector=np.ones(64, np.float32), layer=0)

    def run(llm):
        plain = logprobs(llm)
        variants = [llm.with_steering(push), llm.without_heads([(1, 1)]), llm.with_adapter(adapter)]
        variants.append(llm.with_adapter(adapter, 0.5))
        changed = list(map(logprobs, variants))
        assert plain not in changed
        assert replayed(llm) in ([], [True] * 6)
        return [plain, *changed, logprobs(llm)]

    assert all(with_and_without(base, run))


def test_a_global_hook_sees_every_call(base):
    calls = []
    with nbkit.load(base) as llm:
        logprobs(llm)
        with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(type(module))):
            logprobs(llm)
    assert calls.count(modeling_llama.LlamaMLP) >= 2 * 69


@pytest.mark.parametrize(
    "change",
    [
        lambda x, calls: x * 2 if x.sum() > 0 else x,
        lambda x, calls: x * 2 if x.tolist()[0][0][0] > 0 else x,
        lambda x, calls: x * len(calls),
        lambda x, calls: x + torch.full((), len(calls) // 20),
    ],
    ids=["a branch", "a list", "a count", "a new tensor"],
)
def test_code_that_a_recording_would_get_wrong_runs_as_it_is(base, change, monkeypatch):
    calls = []
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda _, x: calls.append(0) or change(x, calls))
    assert not any(with_and_without(base, lambda llm: calls.clear() or logprobs(llm)))


def a_long_cache(module, cache, keys):
    return 2.0 if cache.get_seq_length() > 60 else 1.0


def long_keys(module, cache, keys):
    return 2.0 if keys.shape[-2] > 60 else 1.0


def a_state(module, cache, keys):
    module.calls = getattr(module, "calls", 0) + 1
    return 2.0 if module.calls > 30 else 1.0


@pytest.mark.parametrize("factor", [a_long_cache, long_keys, a_state])
def test_so_does_code_that_changes_only_later(base, factor, monkeypatch):
    def forward(self, hidden_states, attention_mask, **others):
        (cache,) = (each for each in others.values() if isinstance(each, transformers.Cache))
        parts = self.q_proj, self.k_proj, self.v_proj
        queries, *new = (part(hidden_states).view(1, -1, part.out_features // 16, 16).transpose(1, 2) for part in parts)
        keys, values = cache.update(*new, self.layer_idx)
        scaling = factor(self, cache, keys)
        mixed, _ = sdpa_attention_forward(self, queries, keys, values, attention_mask, scaling=scaling)
        return self.o_proj(mixed.flatten(2)), None

    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", forward)
    assert not any(with_and_without(base))


def test_a_model_in_memory_is_not_recorded(base):
    model = families.auto_class("llama3").from_pretrained(base)
    with nbkit.load(model, tokenizer=transformers.AutoTokenizer.from_pretrained(base)) as llm:
        before = logprobs(llm)
        for block in model.model.layers:
            block.self_attn.scaling *= 2
        assert logprobs(llm)[-1] != before[-1]
        assert not replayed(llm)
