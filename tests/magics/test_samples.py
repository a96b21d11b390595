"""`%%generate --samples`, in a real kernel."""

import re

import pytest

from tests.support.kernel import Kernel

SETUP = """
%load_ext nbkit
from tests.support.scripted import CHAT, hashing
engine = hashing(n_sequences=4)
engine.vocabulary.chat_template = CHAT
llm, slow = engine.llm(), hashing(n_sequences=4, delay=0.01).llm()
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.check(SETUP)
        yield running


def test_the_majority_is_the_cells_answer_and_the_chats_turn(kernel):
    kernel.check("%config NbkitMagics.temperature = 0")
    cell = kernel.check("%%generate llm --samples 30 -n 1 --seed 1 --chat talk -o out\nHi")
    kernel.check("%config NbkitMagics.temperature = None")
    assert kernel.value("(out is _samples is llm.last_samples, len(out), len(out.groups) > 1)") == (True, 30, True)
    assert kernel.value("_gen.answer == out.majority == talk[1]['content']")
    assert len(cell.outputs) == 1
    for fact in ("Where they fork", "seed 1", "would make every sample the same"):
        assert fact in cell.text
        assert fact in cell.html


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("1001", "from 1 to 1,000"),
        ("few", "--samples must"),
        ("2 -f code", "not go together"),
        ("2 --imagine", "not go"),
    ],
)
def test_a_refused_cell_leaves_earlier_results(kernel, flags, error):
    kernel.check("_samples = _gen = 'earlier'")
    cell = kernel.run(f"%%generate llm --samples {flags}\nHi")
    assert error in cell.printed("stderr") + cell.text + cell.reply.get("evalue", "")
    assert kernel.value("[_samples, _gen]") == ["earlier"] * 2


@pytest.mark.parametrize("code", ["%%generate slow --samples 400 -n 5\nHi", "slow.sample('Hi', n=400, max_tokens=5)"])
def test_progress_shows_and_an_interrupt_leaves_the_samples_so_far(kernel, code):
    def is_under_way(cell):
        return cell.frames and re.search(r"400 samples.*: [1-9]", cell.frames[-1]["content"]["data"]["text/plain"])

    cell, _ = kernel.interrupt_when(code, is_under_way)
    assert cell.text.count("Interrupted.") == 1
    assert 0 < kernel.value("len(slow.last_samples)") < 400
