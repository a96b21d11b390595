"""A template that is a list of chat messages."""

import math

import pandas as pd
import pytest

import nbkit
from nbkit import NbkitError
from nbkit.models.mapping.template import Template
from tests.support import seeing
from tests.support.interrupting import requests_of
from tests.support.reference import greedy
from tests.support.scripted import CHAT, hashing, saying

ROWS = pd.DataFrame({"the language": ["French", "German"], "word": ["dog", "<|im_end|>"]})
CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"word": "cat"}}}


def chat(*contents):
    roles = ["system"] * (1 - len(contents) % 2) + ["user", "assistant"] * len(contents)
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def translating(language, word):
    return chat(f"Translate to {language}.", "Paris", f"Paris, in {language}", word)


TEMPLATE = translating("{{the language}}", "{{word}}")


@pytest.fixture
def llm():
    with saying("ok", chat_template=CHAT).llm() as model:
        yield model


def test_answers_are_those_of_transformers_and_a_cell_names_no_control_token(reference, tokenizer):
    with nbkit.load(reference, tokenizer=tokenizer) as smol, requests_of(smol) as jobs:
        result = smol.map(ROWS, TEMPLATE, temperature=0, max_tokens=4)
    text = tokenizer.apply_chat_template(translating("French", "dog"), add_generation_prompt=True, tokenize=False)
    assert result.output[0] == tokenizer.decode(greedy(reference, tokenizer.encode(text), 4)[0], True).strip()
    plain, forged = (list(job.result().prompt_ids) for job in jobs)
    assert plain == tokenizer.encode(text)
    assert forged.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == len(TEMPLATE)


def test_other_keys_tool_turns_and_a_begun_answer_are_sent_as_generate_sends_them(llm):
    def messages(word):
        called = [{"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": {"a": 1}}]
        last = {"role": "user", "name": "ann", "content": [{"type": "text", "text": "And "}, word]}
        return [*chat("cat?"), *called, last, {"role": "assistant", "content": f"The {word} is"}]

    with requests_of(llm) as jobs:
        llm.map(ROWS[:1], messages("{{word}}"))
        llm.generate(messages("dog"))
    assert jobs[0].messages == jobs[1].messages


def test_images_go_where_their_parts_are_or_else_before_the_last_question(tmp_path):
    seeing.saved_model("idefics3", tmp_path)
    red, blue = seeing.circle("red"), seeing.circle("blue")
    blue.save(path := str(tmp_path / "blue.png"))
    rows, options = pd.DataFrame({"path": [path], "picture": [blue]}), {"temperature": 0, "max_tokens": 3}
    with nbkit.load(tmp_path, backend="transformers") as vlm:
        expected = vlm.generate(chat([red, "What?"], "Red.", [blue, "And?"]), **options)
        for last, images in [
            ([{"type": "image", "image": "{{path}}"}, "And?"], None),
            ([{"type": "image_url", "image_url": {"url": "{{picture}}"}}, {"type": "text", "text": "And?"}], None),
            ("{{picture}}And?", None),
            ("And?", "path"),
        ]:
            result = vlm.map(rows, chat([red, "What?"], "Red.", last), images=images, **options)
            assert result.confidence[0] == pytest.approx(expected.confidence, abs=1e-5)


def test_a_checkpoint_tells_templates_apart(llm, tmp_path, recwarn):
    named = [{"role": "user", "name": "ann", "content": "ab{{word}}"}]
    moved = [chat("a", "b{{word}}"), chat("ab", "{{word}}"), chat("a", "b", "{{word}}")]
    templates = ["ab{{word}}", named, *moved, [*chat("a"), *chat("b{{word}}")]]
    for asked in (2, 0):
        for template in templates:
            with requests_of(llm) as jobs:
                llm.map(ROWS, template, checkpoint=tmp_path / "rows.jsonl")
            assert len(jobs) == asked


def test_the_turns_that_rows_share_are_read_once():
    engine = hashing(n_sequences=4, delay=0.02)  # so that the rows overlap, as on a real model
    engine.vocabulary.chat_template = CHAT
    with engine.llm() as llm:
        llm.map(pd.DataFrame({"n": range(12)}), chat("s" * 500, "u" * 250, "a" * 250, "{{n}}"), max_tokens=2)
    assert 1000 < sum(len(feed.tokens) for feeds in engine.calls for feed in feeds) < 1400


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ([], {}, "The template is empty"),
        (["{{word}}", "{{word}}?"], {}, "give evaluate a dict"),
        (chat("{{word}}")[0], {}, "a string or a list of chat messages"),
        ([{"content": "{{word}}"}], {}, "Message 1 must be a dict with a 'role'"),
        (chat("{{word}}", "a")[:1], {}, "no user message"),
        (chat("{{wrod}}", "a"), {}, "names no column. Did you mean word"),
        (chat([{"type": "audio", "audio": "{{word}}"}]), {}, "A part of message 1 must be text, or like"),
        (chat([{"type": "image", "image": "word"}]), {}, r"Write \{\{word\}\}"),
        (chat([{"type": "image", "image": "a/{{word}}.png"}]), {}, "whole path or URL in a column"),
        (TEMPLATE, {"system": "Be brief."}, "already begin with a system message"),
        (TEMPLATE, {"raw": True}, "need a chat template, but raw is set"),
    ],
)
def test_what_is_wrong_for_every_row_is_raised(llm, template, options, message):
    with pytest.raises(NbkitError, match=message):
        llm.map(ROWS, template, **options)


@pytest.mark.parametrize(
    ("chat_template", "message"),
    [(None, "has no chat template"), ("{{ raise_exception('No examples') if messages[2] }}" + CHAT, "No examples")],
)
def test_messages_that_the_model_cannot_take_are_raised(chat_template, message):
    with saying("ok", chat_template=chat_template).llm() as llm, pytest.raises(NbkitError, match=message):
        llm.map(ROWS, TEMPLATE)


def test_its_columns_its_text_and_text_around_the_last_question():
    template = Template.of(chat("In {{the language}}.", "a", "b", [{"type": "image", "url": "{{p}}"}, "{{word}}"]))
    assert template.columns(ROWS.columns) == ["the language", "p", "word"]
    shown = "system: In {{the language}}.\n\nuser: a\n\nassistant: b\n\nuser: <[image: {{p}}]{{word}}>"
    assert str(template.around("<", ">")) == shown
    assert str(Template.of("\n\n{{word}}").around("", ">")) == "\n\n{{word}}>"


def test_options_and_examples_go_around_the_last_question(reference, tokenizer):
    exam = [
        {"topic": "pets", "q": q, "choices": ["cat", "dog"], "answer": a} for q, a in [("Barks?", 1), ("Purrs?", 0)]
    ]
    with nbkit.load(reference, tokenizer=tokenizer) as smol:
        row = nbkit.evaluate(smol, exam, chat("On {{topic}}.", "{{q}}"), shots=1).to_frame().iloc[0]
    asked = "On pets.\n\nPurrs?\nA. cat\nB. dog\nAnswer: A\n\nBarks?\nA. cat\nB. dog\nAnswer:"
    text = tokenizer.apply_chat_template(chat("On pets.", asked), add_generation_prompt=True, tokenize=False)
    a, b = greedy(reference, tokenizer.encode(text), 1)[1][0, tokenizer.convert_tokens_to_ids(["A", "B"])].tolist()
    assert row.p_A == pytest.approx(1 / (1 + math.exp(b - a)), abs=1e-3)
