"""The view that tints each value of a JSON answer."""

import json
import re

import numpy as np
import pytest

from nbkit.views.generation import generation_view
from tests.decoding.test_fields import AB, saying, unigram
from tests.support import scripted
from tests.support.fields import record
from tests.support.hostile import HOSTILE
from tests.views.test_views import EXPORTED, Page


def test_an_answer_under_a_schema_lists_each_values_alternatives():
    answer = unigram().llm().generate("x", schema=record(e=AB, c={"const": 1}), temperature=0)
    bundle = answer._repr_mimebundle_()
    page = Page(bundle["text/html"])
    assert page.titles[:2] == ['40%\te\n40%\t"ba"\n20%\t"bb"', ">99.9%\tc\nthe only option"]
    assert '{\n  "e": "ab",  40% or "ba" 40%, "bb" 20%\n  "c": 1\n}' in page.text
    assert f'{answer.text}\n\ne  40%  or "ba" 40%, "bb" 20%\n' in bundle["text/plain"]
    assert "40%\te" not in answer.heatmap().html + generation_view(answer, form="heatmap").html


def test_an_answer_that_was_cut_off_shows_all_that_was_written():
    schema = record(e=AB, list={"type": "array", "items": {"const": "long"}, "minItems": 1})
    answer = unigram().llm().generate("x", schema=schema, temperature=0, max_tokens=25)
    assert '  "list": [\n    "lon' in Page(generation_view(answer).html).text


def test_a_free_values_alternatives_are_other_values():
    vocabulary = scripted.ByteVocabulary([b'["Os', b'"]', b'",', b'lo"', b'lo"]'])
    rows = np.full((3, vocabulary.size), -50.0)
    rows[0, 257], rows[1, 258:], rows[2, 256] = 0, np.log([0.4, 0.3, 0.2, 0.1]), 0
    answer = scripted.ScriptedEngine(vocabulary, lambda _, n: rows[n]).llm().generate("x", temperature=0)
    assert '"Os"  40% or "Oslo"\n' in Page(generation_view(answer, form="json").html).text


def test_json_without_a_schema_is_tinted_by_raw_probabilities():
    answer = scripted.saying("Here:\n```json\n", '{"a": [1.50', ", 2]}", "\n```").llm().generate("x")
    page = Page(generation_view(answer, form="json").html)
    assert page.titles[0].startswith(">99.9%\ta[0]\n")
    assert all(part in page.text for part in ("    1.50,", "raw probabilities"))


@pytest.mark.parametrize("text", HOSTILE, ids=ascii)
def test_keys_values_and_options_stay_text(text):
    answer = unigram().llm().generate("x", schema=record(**{text: {"enum": [text, text + "a"]}}), max_tokens=999)
    view = generation_view(answer)
    page = Page(view.html)
    assert len(answer.fields) == 1
    assert page.tags <= EXPORTED | {"style", "details", "summary"}
    assert page.attributes <= {"class", "style", "title"}
    assert not {"\x1b", "\u202e"} & set(view.html + view.text)


def test_a_long_answer_is_all_there_and_only_its_start_is_tinted():
    text = json.dumps(list(range(1000)))
    view = generation_view(saying(text).llm().generate("x", schema={"type": "array"}, max_tokens=len(text) + 1))
    assert len(Page(view.html).titles) < 400
    assert set(re.findall(r"  (\d+)", Page(view.html).text)) >= set(map(str, range(1000)))
