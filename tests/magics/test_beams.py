"""`%%generate --beams`, in a real kernel."""

import re

from tests.support.kernel import Kernel

SETUP = """
%load_ext nbkit
from tests.support.scripted import CHAT, hashing
engine = hashing(n_sequences=4, delay=0.01)
engine.vocabulary.chat_template = CHAT
llm = engine.llm()
%config NbkitMagics.temperature = 0.5
"""


def test_a_cell_shows_the_search_and_an_interrupt_keeps_the_best_so_far():
    def is_searching(cell):
        return cell.frames and "searching with 3 beams" in cell.frames[-1]["content"]["data"]["text/plain"]

    with Kernel() as kernel:
        kernel.check(SETUP)
        cell = kernel.check(
            "%%generate llm --beams 3 --length-penalty -0.5 --early-stopping never -n 4 --chat talk\nHi"
        )
        assert kernel.value("[_gen.config.length_penalty, _gen.config.early_stopping]") == [-0.5, "never"]
        assert kernel.value("_gen.beams[0].text == talk[1]['content']")
        assert "The best 3 answers" in cell.html
        assert len(re.findall(r"^\d +-\d+\.\d{3} +-\d", cell.text, re.MULTILINE)) == 3
        cell, _ = kernel.interrupt_when("%%generate llm --beams 3\nHi", is_searching)
        assert "interrupted" in cell.text
        assert kernel.value("[len(_gen.beams), _gen.beams[0].text == _gen.text != '']") == [3, True]
