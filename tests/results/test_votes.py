"""Which answers count as the same."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbkit import GenerationConfig, NbkitError
from nbkit.metrics import exact_match
from nbkit.results.votes import answer_keys, vote

SPELLINGS = ["The Nile.", "nile", "Niles", "twelve", "12.0", "$12", "12%", "-12", "1,200", "1200", "1.2e3", "", "?"]


def groups(texts, **options):
    return vote(answer_keys(texts, GenerationConfig(**options))).groups


@given(st.lists(st.sampled_from(SPELLINGS), min_size=2, max_size=8))
def test_texts_share_a_group_where_exact_match_says_so(texts):
    group_of = {at: number for number, group in enumerate(groups(texts)) for at in group}
    for at, text in enumerate(texts):
        assert [group_of[at] == group_of[other] for other in range(len(texts))] == [
            bool(exact_match(text, other)) for other in texts
        ]


def test_a_bare_number_does_not_join_two_currencies():
    assert groups(["€5", "5", "$5", None]) == [[0, 1], [2]]


def test_json_is_compared_by_value_and_choices_as_they_are():
    texts = ['{"a": 1, "b": [2]}', '{"b":[2.0],"a":1}', '{"a": true, "b": [2]}', "[1,200]", "[1200]", "null", "{"]
    assert groups(texts, schema={"type": "object"}) == [[0, 1], [2], [3], [4], [5], [6]]
    assert groups(["A", "a", "a"], choices=["A", "a"]) == [[1, 2], [0]]


def test_keys_may_be_containers_and_missing_ones_do_not_vote():
    result = vote([None, "x", {"a": [1]}, np.nan, {"a": np.array([1])}, 0, False])
    assert (result.groups, result.winner, result.agreement) == ([[2, 4], [1], [5], [6]], 2, 0.4)
    with pytest.raises(NbkitError, match="What key returns must be"):
        vote([bytearray()])
