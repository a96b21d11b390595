import math

import pytest

from nbkit.results.display import draw
from tests.support.gallery import attribution
from tests.support.hostile import HOSTILE
from tests.views.test_views import EXPORTED, Page


def test_each_sentence_names_its_source_and_an_opposing_part_is_blue():
    why = attribution(
        ["Cats purr.", "Dogs bark.", "Say no."],
        ["They", " purr", ".", " They", " bark", ".", "\n", "Ok"],
        [[0, 5, 0, 0, 0, 0, 0, 0], [0, 0, 0, 1, 2, 0, 0, 0], [-1, 0, 0, 0, 0, 0, 0, 0.1]],
    )
    assert why.sources["sentence"].tolist() == ["They purr.", "They bark.", "Ok"]
    assert why.sources["part"].tolist()[:2] == [0, 1]
    assert why.sources["source"].isna().tolist() == [False, False, True]
    assert why.to_frame()["word"].tolist() == [" purr", " bark", "They"]
    view = draw(why)
    assert "part 1, which makes it 150 times as likely" in view.text
    assert "They purr[1]." in view.text
    assert "They bark[2]." in view.text
    assert "Part 3 opposes it: without that, it is 2.5 times as likely" in view.text
    colours = [span.split("background:#")[1][:6] for span in view.html.split("<span") if "title='part" in span]
    assert [int(colour[:2], 16) > int(colour[4:], 16) for colour in colours] == [True, True, False]


def test_a_word_is_named_whole_and_a_long_answer_keeps_its_end():
    why = attribution(["a"], [*[" Hm", "."] * 50, " B", "isc", "uit"], [[*[0] * 100, 1, 3, 1]])
    text = draw(why).text
    assert "needs it most is “Biscuit”" in text
    assert "Biscuit[1]" in text.partition("11 more sentences")[2]


def test_a_fact_that_is_stated_twice():
    why = attribution(["Cats purr.", "Hi.", "Cats do purr."], [" purr"], [[0.1], [0], [0.2]], [[4], [0.8], [5]])
    assert "needs no single part. Each of parts 1, 3 supports it alone." in draw(why).text


@pytest.mark.parametrize("drop", [math.nan, math.inf, -math.inf, 0, 900])
def test_any_number_is_drawn(drop):
    view = draw(attribution(["a", "b"], ["c"], [[drop], [drop]]))
    assert "nan" not in view.html + view.text


@pytest.mark.parametrize("text", HOSTILE, ids=ascii)
def test_text_stays_text(text):
    view = draw(attribution([text, "b"], [text], [[3], [0]], role=text))
    page = Page(view.html)
    assert page.tags <= EXPORTED | {"style"}
    assert page.attributes <= {"class", "style", "title"}
    assert not {"\x1b", "\u202e"} & set(view.html + view.text)


def test_the_largest_stays_small():
    why = attribution(["<word> " * 300] * 500, [" Yes", "."] * 1000, [[1, 0.5] * 1000] * 500)
    assert len(draw(why).html.encode()) < 500_000
