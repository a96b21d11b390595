import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbkit.core.segments import SPLITTERS


def pieces(unit, text):
    return [text[start:end] for start, end in SPLITTERS[unit](text)]


@pytest.mark.parametrize(
    "marked",
    [
        "One.| Two!| Three?",
        "my dog is rex.| what is he?",
        "Dr. Who met J. R. R. Tolkien, e.g. in the U.S. Senate.| It cost $3.50.",
        "She lives in the U.S.| The rest do not.",
        'He said "Go."| She went.| "Why?" she asked.',
        "Pens, ink etc. are sold at No. 5 from 9 a.m. on.| We met at 5 p.m.| Rain fell.",
        "Rules:|\n1. Be brief.|\n2. Be kind.|\n- no jokes|\n- no lists",
        "The lighthouse on the northern cape was built of\ngranite in 1890.|\r\nIt is red.",
        "the_first_result = compute_something(with_argument)|\nprint(the_first_result)",
        "See example.com/a.b?c=d now.| Wait... what?!| Yes.",
        "今日は晴れです。|「本当？」|はい！",
        "वह आया।| मैं गया।",
        "He was born in 1990.[1][note 2]| He died.| [3] She did not.",
        "Which?|\nA. The cat|\n**2. Dogs**|\n## 3. Birds",
        "It was 1890.| 20 ships came.",
    ],
)
def test_sentences(marked):
    assert pieces("sentences", marked.replace("|", "")) == [each.strip() for each in marked.split("|")]


def test_words_lines_and_paragraphs():
    text = " A  cat,\r\nsat\r\n \r\n猫が ok\n"
    assert pieces("words", text) == [" A", " cat,", "sat", "猫", "が", " ok"]
    assert pieces("lines", text) == ["A  cat,", "sat", "猫が ok"]
    assert pieces("paragraphs", text) == ["A  cat,\r\nsat", "猫が ok"]


@given(st.text('aA1 .!?"\n\r。猫\xa0', max_size=60), st.sampled_from(sorted(SPLITTERS)))
def test_every_character_but_whitespace_is_in_one_piece(text, unit):
    found = pieces(unit, text)
    assert all(each.strip() for each in found)
    assert "".join("".join(found).split()) == "".join(text.split())
