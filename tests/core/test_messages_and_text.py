"""Bytes to characters, stop strings, templates and thinking."""

from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbkit import NbkitError, StopReason
from nbkit.decoding.detokenizer import Detokenizer, Step
from tests.support.scripted import CHAT, END, saying

FOX = [b"\xf0\x9f", b"\xa6", b"\x8a \xe7", b"\x8b\x90"]


def texts(tokens):
    return [token.text for token in tokens]


def assert_lined_up(tokens, text):
    assert "".join(texts(tokens)) == text
    assert [token.offset for token in tokens] == [0, *accumulate(map(len, texts(tokens)))][:-1]


def split_at(data, cuts):
    bounds = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(bounds)]


def test_a_character_belongs_to_the_token_that_completes_it():
    llm = saying(*FOX).llm()
    generation = llm.generate("x")
    assert texts(generation.tokens) == texts(llm.stream("x")) == ["", "", "🦊 ", "狐"]
    assert_lined_up(generation.tokens, "🦊 狐")
    assert (generation.stop_reason, generation.end_token.id) == ("eos", END)
    assert generation.tokens[0].top[0].text == r"\xf0\x9f"


def test_a_character_cut_short_is_one_replacement_mark():
    llm = saying(*FOX).llm()
    generation = llm.generate("x", max_tokens=2)
    assert (generation.text, generation.stop_reason) == ("\ufffd", StopReason.LENGTH)
    assert texts(llm.stream("x", max_tokens=2)) == ["", "\ufffd"]
    assert texts(saying(*FOX[:2]).llm().stream("x")) == ["", "\ufffd"]


@pytest.mark.parametrize("text", ["สวัสดีครับ", '{"a":[1,2]}'])
def test_each_character_appears_as_soon_as_it_is_whole(text):
    transcript, data = Detokenizer(), text.encode()
    for end in range(1, len(data) + 1):
        transcript.add(Step(piece=data[end - 1 : end]))
        assert "".join(texts(transcript.tokens)) == data[:end].decode(errors="ignore")


@given(st.one_of(st.binary(max_size=24), st.text(max_size=12).map(str.encode)), st.lists(st.integers(0, 99)))
def test_any_split_of_any_bytes_reads_as_the_whole_does(data, cuts):
    transcript, pieces = Detokenizer(), split_at(data, cuts)
    for piece in pieces:
        transcript.add(Step(piece=piece))
    transcript.close()
    assert len(transcript.tokens) == len(pieces)
    assert_lined_up(transcript.tokens, data.decode(errors="replace"))


@pytest.mark.parametrize(
    ("stop", "pieces", "expected", "reason"),
    [
        ("END", ["ok E", "N", "D more"], ["ok "], "stop_sequence"),
        ("END", ["ok E", "N"], ["ok E", "N"], "eos"),
        ("aab", ["a", "a", "a", "b"], ["a"], "stop_sequence"),
        (["zz", "b"], ["a", "bzz"], ["a"], "stop_sequence"),
        ("狐", FOX, ["", "", "🦊 "], "stop_sequence"),
        ("🦊", FOX, [], "stop_sequence"),
        (END + 2, ["a", "b", "c"], ["a"], "stop_sequence"),
    ],
)
def test_stops(stop, pieces, expected, reason):
    llm = saying(*pieces).llm()
    generation = llm.generate("x", stop=stop)
    assert texts(generation.tokens) == texts(llm.stream("x", stop=stop)) == expected
    assert [token.id for token in generation.tokens] == [END + 1 + index for index in range(len(expected))]
    assert generation.stop_reason == reason


@given(
    st.text("ab狐", max_size=14),
    st.lists(st.text("ab狐", min_size=1, max_size=4), min_size=1, max_size=3),
    st.lists(st.integers(0, 99)),
)
def test_nothing_of_a_stop_string_is_ever_shown(text, stops, cuts):
    pieces = split_at(text.encode(), cuts)
    expected = text
    for so_far in (data.decode(errors="ignore") for data in accumulate(pieces)):
        if starts := [so_far.index(stop) for stop in stops if stop in so_far]:
            expected = so_far[: min(starts)]
            break
    transcript = Detokenizer(stops)
    for piece in pieces:
        stopped = transcript.add(Step(piece=piece))
        assert expected.startswith("".join(texts(transcript.tokens)))
        if stopped:
            break
    transcript.close()
    assert_lined_up(transcript.tokens, expected)


def test_min_tokens_holds_off_every_kind_of_stop():
    assert len(saying("a").llm().generate("x", min_tokens=4).tokens) == 4
    llm = saying("a", ".", "b", ".", "c").llm()
    assert llm.generate("x", stop=".", min_tokens=2).text == "a.b"
    assert END + 2 not in [token.id for token in llm.generate("x", stop=END + 2, min_tokens=2).tokens]


def test_the_template_frames_text_and_messages():
    llm = saying(chat_template=CHAT).llm()
    assert llm.generate("hi", system="be brief").prompt == "[system]be brief[user]hi[assistant]"
    assert llm.generate("hi", raw=True).prompt == llm.generate([104, 105]).prompt == "hi"
    parts = [{"type": "text", "text": "a"}, "b"]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "c"}]
    assert llm.generate(messages).prompt == "[user]ab[assistant]c"


def test_a_template_may_insist_on_a_system_message():
    template = (
        "{% if messages[0].role != 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    assert saying(chat_template=template).llm().generate("b", system="a", max_tokens=1).prompt == "ab"


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}{{ messages[0].content }}",
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}",
    ],
)
def test_a_template_with_no_system_role_says_so(template):
    llm = saying(chat_template=template).llm()
    with pytest.raises(NbkitError, match="no system role"):
        llm.generate("hi", system="be brief")
    assert llm.generate("hi").prompt == "hi"


def test_a_model_with_no_template_completes_the_text_and_says_so():
    llm = saying(" there").llm()
    generation = llm.generate("hi")
    assert (generation.prompt, generation.text) == ("hi", " there")
    assert "no chat template" in generation.heatmap().text
    for prompt, options in [("hi", {"system": "be brief"}), ([{"role": "user", "content": "hi"}], {})]:
        with pytest.raises(NbkitError, match="no chat template"):
            llm.generate(prompt, **options)


@pytest.mark.parametrize(
    "template",
    ["{{ ''.__class__ }}", "{{ messages|attr('__class__') }}", "{{ raise_exception['__globals__'] }}"],
)
def test_a_template_cannot_leave_its_sandbox(template):
    with pytest.raises(NbkitError, match="sandbox"):
        saying(chat_template=template).llm().generate("hi")


def test_thinking_is_split_from_the_answer_and_folded():
    generation = saying("<th", "ink>", "\nhm", "m\n</think>", "\n\n", "Yes").llm().generate("x")
    assert (generation.thinking, generation.answer) == ("hmm", "Yes")
    assert_lined_up(generation.tokens, "<think>\nhmm\n</think>\n\nYes")
    folded, _, rest = generation.heatmap().html.partition("</details>")
    assert "Thinking, 5 tokens" in folded
    assert ">Yes<" in rest
    assert ">Yes<" not in folded


def test_thinking_that_the_template_opens_or_that_never_ends():
    llm = saying("hmm", "</think>", "Yes", chat_template=CHAT + "<think>\n").llm()
    assert (llm.generate("x").thinking, llm.last.answer) == ("hmm", "Yes")
    assert (llm.generate("x", max_tokens=1).thinking, llm.last.answer) == ("hmm", "")
    plain = saying("a <think> b").llm().generate("x")
    assert (plain.thinking, plain.answer) == (None, "a <think> b")


def test_think_switches_the_template_or_is_refused():
    llm = saying(chat_template=CHAT + "{% if enable_thinking is false %}<think></think>{% endif %}").llm()
    assert llm.generate("x", think=False).prompt.endswith("<think></think>")
    assert llm.generate("x", think=True).prompt.endswith("[assistant]")
    with pytest.raises(NbkitError, match="no switch for thinking"):
        saying(chat_template=CHAT).llm().generate("x", think=True)
