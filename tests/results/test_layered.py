"""The frames and conveniences of the results of looking inside."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import entropy

import nbkit
from nbkit.core.errors import InputError
from tests.support import layered

SEEN = {"tokens": ["a", "[media]", "[media]", "b"], "layers": (7, 2)}


def test_a_frame_of_the_lens_names_the_models_layers_and_leaves_an_image_missing():
    lens = layered.lens(**SEEN)
    frame = lens.to_frame().set_index(["layer", "position"])
    assert len(frame) == 8
    assert frame.loc[2, 3].to_dict() == pytest.approx(
        {
            "token": "b",
            "target": "a",
            "logprob": lens.logprobs[1, 3],
            "probability": math.exp(lens.logprobs[1, 3]),
            "rank": lens.ranks[1, 3],
            "entropy": lens.entropy[1, 3],
            "top": lens.top_tokens[1, 3, 0],
            "top_probability": math.exp(lens.top_logprobs[1, 3, 0]),
        }
    )
    assert frame.loc[7, 1][["logprob", "rank", "top_probability"]].isna().all()


def test_a_frame_of_activations_has_their_lengths():
    residual = np.array([[[3, 4], [0, 0]], [[5, 12], [8, 6]]], np.float32)
    frame = nbkit.Activations(**layered.common("ab", (4, 1)), residual=residual).to_frame()
    assert frame.values.tolist() == [[4, 0, "a", 5], [4, 1, "b", 0], [1, 0, "a", 13], [1, 1, "b", 10]]


def test_heads_of_known_kinds_get_their_scores():
    looks = {"first": [0] * 6, "own": range(6), "previous": [0, 0, 1, 2, 3, 4], "induction": [0, 0, 0, 0, 2, 3]}
    even = np.tri(6) / np.arange(1, 7)[:, None]
    heads = np.array([*(np.eye(6)[list(targets)] for targets in looks.values()), even], np.float32)
    attention = nbkit.Attention(**layered.common("^abcab", (3, 5)), weights=np.stack([heads * np.nan, heads]))
    frame = attention.to_frame()
    assert frame[["layer", "head"]].values.tolist() == [[5, head] for head in range(5)]
    for head, kind in enumerate(looks):
        assert (frame[kind].idxmax(), frame[kind].max()) == (head, 1)
    assert frame["entropy"].tolist() == pytest.approx([0, 0, 0, 0, entropy(even[1:], axis=1).mean()])
    assert frame["induction"][4] == pytest.approx((1 / 5 + 1 / 6) / 2)


def test_scores_pass_over_an_image_and_are_missing_where_no_token_has_them():
    attention = layered.attention(**SEEN)
    frame = attention.to_frame()
    assert frame["previous"].tolist() == pytest.approx(attention.weights[:, :, 3, 2].ravel())
    assert frame["induction"].isna().all()
    assert layered.attention(tokens="a").to_frame()["entropy"].isna().all()


def test_the_top_heads_are_in_the_models_numbers_and_have_the_right_sign():
    effects = np.array([[0.1, np.nan, -0.5], [0.0, 0.7, -0.1]])
    patching = replace(layered.patching(heads=3, layers=(9, 4)), effects=effects)
    assert repr(patching.top_heads()) == "[(4, 1), (9, 0)]"
    assert patching.top_heads(1, negative=True) == [(9, 2)]
    assert patching.to_frame().nlargest(1, "effect").values.tolist() == [[4, 1, 0.7]]
    with pytest.raises(InputError, match="n must be"):
        patching.top_heads(0)
    with pytest.raises(InputError, match="by='head'"):
        layered.patching().top_heads()


def test_a_frame_of_patching_by_layer_has_both_texts():
    patching = layered.patching()
    assert patching.to_frame().iloc[14].tolist() == [1, 2, " John", " Paul", patching.effects[1, 2]]


@pytest.mark.parametrize("make", [layered.lens, layered.attention, layered.patching, layered.activations])
def test_it_pickles_and_its_help_lists_the_inherited_fields(make):
    result = make()
    copy = pickle.loads(pickle.dumps(result))
    assert copy._repr_mimebundle_() == result._repr_mimebundle_()
    assert copy.to_frame().equals(result.to_frame())
    assert "Attributes:\n    tokens: The text of the token" in type(result).__doc__
