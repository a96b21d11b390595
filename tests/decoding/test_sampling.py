"""The sampler and the numbers that describe a token."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from nbkit import GenerationConfig, NbkitError, SamplerConfig
from nbkit.decoding.arrays import NumpyOps
from nbkit.decoding.logprobs import Measurement
from nbkit.decoding.sampler import Sampler
from nbkit.engines.mlx.ops import MlxOps
from nbkit.engines.transformers.ops import TorchOps
from tests.support.reference import ids_of
from tests.support.scripted import ByteVocabulary, hashing, saying, with_logits


@pytest.fixture(
    params=[NumpyOps(), TorchOps(torch.device("cpu")), MlxOps()], ids=["numpy", "torch", "mlx"], scope="module"
)
def ops(request):
    return request.param


def test_numbers_describe_the_raw_distribution():
    token = with_logits([2, 1, 0]).llm().generate("x", temperature=0.5, top_k=1, max_tokens=1).tokens[0]
    assert token.logprob == pytest.approx(-0.4076, abs=1e-4)
    assert token.entropy == pytest.approx(0.8324, abs=1e-4)
    assert token.rank == 1
    assert [top.logprob for top in token.top] == pytest.approx([-0.4076, -1.4076, -2.4076, -math.inf, -math.inf], 1e-3)


def test_numbers_agree_with_scipy(ops):
    vocabulary = ByteVocabulary([b"x"] * 5000)
    logits = np.random.default_rng(0).normal(0, 4, vocabulary.size).astype(np.float32)
    expected, order = scipy.special.log_softmax(logits.astype(float)), np.argsort(-logits).tolist()
    step = Measurement(ops, ops.array(logits.tolist()), order[17], 7).step(vocabulary)
    assert (step.rank, [top.id for top in step.top]) == (18, order[:7])
    assert step.logprob == pytest.approx(expected[order[17]], abs=1e-5)
    assert step.entropy == pytest.approx(scipy.stats.entropy(np.exp(expected)), abs=1e-5)


@given(st.integers(1, 9000), st.integers(1, 1500), st.integers(0, 999), st.booleans())
def test_top_is_the_head_of_a_full_sort(size, k, seed, ties):
    row = np.random.default_rng(seed).normal(size=size).astype(np.float32)
    row = row.round() if ties else row
    k = min(k, size)
    assert NumpyOps().top(row, k)[1].tolist() == np.argsort(-row, kind="stable")[:k].tolist()


@pytest.mark.parametrize("temperature", [0.3, 1.7])
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(40, 0.95, 0), (0, 0.6, 0), (0, 1, 0.05), (0, 1, 0), (9, 0.9, 0.2)]
)
def test_filters_agree_with_transformers(ops, temperature, top_k, top_p, min_p):
    logits = torch.tensor(np.random.default_rng(1).normal(0, 2, (1, 3000)), dtype=torch.float32)
    config = GenerationConfig(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    ids, weights = Sampler(config, ops, []).candidates(ops.array(logits[0].tolist()))
    ours = np.zeros(3000)
    ours[slice(None) if ids is None else ids.tolist()] = (weights / weights.sum()).tolist()
    warpers = [transformers.TemperatureLogitsWarper(temperature), transformers.TopKLogitsWarper(top_k or 3000)]
    warpers += [transformers.TopPLogitsWarper(top_p)] * (top_p < 1) + [transformers.MinPLogitsWarper(min_p)]
    for warper in warpers:
        logits = warper(None, logits)
    assert ours == pytest.approx(logits[0].softmax(-1).numpy(), abs=1e-5)


@pytest.mark.parametrize("top_k", [0, 3])
def test_draws_follow_the_distribution(ops, top_k):
    sampler = Sampler(GenerationConfig(temperature=1, top_k=top_k, top_p=1, seed=0), ops, [])
    logits = ops.array([-math.inf, math.log(0.2), math.log(0.5), math.log(0.3), -math.inf])
    counts = Counter(sampler.pick(logits).item() for _ in range(3000))
    assert sorted(counts) == [1, 2, 3]
    assert scipy.stats.chisquare([counts[1], counts[2], counts[3]], [600, 1500, 900]).pvalue > 0.01


@given(
    st.integers(0, 999),
    st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([0, 0.3, 1, 5]),
            "top_k": st.integers(1, 59),
            "top_p": st.sampled_from([0, 0.01, 0.6, 0.95, 1]),
            "min_p": st.sampled_from([0, 0.1, 1]),
        }
    ),
    st.sets(st.integers(0, 59), max_size=8),
)
def test_the_short_cut_draws_what_the_whole_row_does(seed, settings, banned):
    row = np.random.default_rng(seed).normal(0, 2, 60).astype(np.float32)
    row[::3] = -math.inf
    quick, whole = (Sampler(GenerationConfig(seed=seed, **settings), NumpyOps(), []) for _ in range(2))
    for _ in range(20):
        assert quick.draw(row, banned, None)[0] == whole.pick(whole.adjusted(row, banned))


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 4}, [1, 2, 0, 0, 0]),  # the prompt, id 0, counts only here
    ],
)
def test_penalties(ops, penalty, expected):
    sampler = Sampler(GenerationConfig(temperature=0, **penalty), ops, [0])
    for token in expected:
        assert sampler.pick(sampler.adjusted(ops.array([3, 2, 1]))).item() == token
        sampler.record(token)


def test_accept_filters_before_top_k_and_leaves_the_numbers_raw():
    llm = with_logits(list(range(200, 0, -1))).llm()
    generation = llm.generate("x", accept=lambda token: token >= 150, top_k=1, max_tokens=2)
    assert [(token.id, token.rank) for token in generation.tokens] == [(150, 151)] * 2
    assert generation.tokens[0].logprob == pytest.approx(-150.4587, abs=1e-3)
    with pytest.raises(NbkitError, match="No token is left"):
        llm.generate("x", accept=lambda token: False)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(llm.stream("x", accept=lambda token: next(iter([]))))
    with pytest.raises(ZeroDivisionError):
        llm.generate("x", accept=lambda token: 1 / 0)
    with pytest.raises(NbkitError, match="accept cannot run the model"):
        llm.generate("x", accept=lambda token: llm.generate("y"))
    assert ids_of(llm.generate("x", accept=lambda token: llm.detokenize([token]) == "A", max_tokens=1)) == [65]


def test_seeds_repeat_differ_and_leave_global_state_alone():
    llm = hashing(chunk=2).llm()
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first, second, other, third = (
        llm.generate(p, seed=0, max_tokens=20).text for p in ["AAAAA", "AAAAA", "AAB", "AAAAA"]
    )
    assert first == second == third != other
    assert len({llm.generate("A", seed=seed, max_tokens=20).text for seed in (123456789, 123456790)}) == 2
    drawn = llm.generate("A", max_tokens=20)
    assert drawn.text == llm.generate("A", seed=drawn.seed, max_tokens=20).text
    assert drawn.text == llm.generate("A", config=drawn.config).text
    assert drawn.seed != llm.generate("A", max_tokens=1).seed
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_alternatives_with_the_same_text_are_both_kept():
    top = saying("\0").llm().generate("x", top_logprobs=2).tokens[0].top
    assert [(each.id, each.text) for each in top] == [(257, "\0"), (0, "\0")]


def test_nan_logits_are_an_error_not_a_token():
    with pytest.raises(NbkitError, match="NaN"):
        with_logits([1, math.nan]).llm().generate("x")


@pytest.mark.parametrize(
    "option",
    [
        {"top_logprobs": True},
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "hot"},
        {"top_p": 2},
        {"top_k": 1.5},
        {"max_tokens": 0},
        {"min_tokens": 2000},
        {"seed": -1},
        {"stop": ""},
        {"stop": [None]},
        {"raw": "yes"},
        {"accept": [1]},
        {"temprature": 1},
        {"config": {"temperature": 1}},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(NbkitError, match=next(iter(option))):
        saying().llm().generate("x", **option)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        (None, "must be text"),
        ([10**6], "no token id"),
        ([-1], "token id"),
        ([{"role": "user"}], "Message 1"),
        ("a\ud800", "surrogate"),
    ],
    ids=ascii,
)
def test_a_bad_prompt_is_explained(prompt, message):
    with pytest.raises(NbkitError, match=message):
        saying().llm().generate(prompt)


def test_keywords_override_a_config_which_is_frozen():
    base = SamplerConfig(temperature=np.float32(0.5), top_k=np.int64(3))
    config = saying().llm().generate("x", config=base, top_k=7).config
    assert (config.temperature, config.top_k, type(base.top_k)) == (0.5, 7, int)
    with pytest.raises(AttributeError):
        config.top_k = 1
