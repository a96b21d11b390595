"""`%%generate --why`, in a real kernel with a real model."""

import pytest

from tests.magics.test_inside import refusal
from tests.support.kernel import Kernel
from tests.support.reference import SMOL

PARTS = ["My cat is Biscuit.", "It rains.", "What is my cat called?"]
PROMPT = " ".join(PARTS)


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.check(f"%load_ext nbkit\n%model {SMOL} --as llm\nimport numpy as np")
        running.check("nothing, Suspects = None, ['It rains', 'Biscuit']")
        yield running


def test_the_attribution_follows_the_answer(kernel):
    cell = kernel.check(f"%%generate --why llm -t 0 -n 8\n{PROMPT}")
    assert len(cell.outputs) == 2
    assert kernel.value("_attribution.parts") == PARTS
    assert kernel.value("bool(np.allclose(_attribution.drops, llm.attribute(_gen).drops, atol=1e-3))")
    assert "rests most on part 1" in cell.text


def test_the_parts_may_be_named_or_listed(kernel):
    kernel.check(f"%%generate -n 2 --why LINES --chat talk --system Hi\n{PROMPT}")
    assert kernel.value("_attribution.parts") == ["Hi", PROMPT]
    kernel.check(f"%%generate -n 2 --why {{{{Suspects}}}}\n{PROMPT}")
    assert kernel.value("_attribution.parts") == ["It rains", "Biscuit"]


@pytest.mark.parametrize(
    ("line", "body", "cause"),
    [
        ("--why words", "a " * 501, "limit is 500"),
        ("--why {{Suspects}}", "It rains", "'Biscuit' is not in the prompt"),
        ("--why {{nothing}}", "Hi", "not None"),
        ("--why=phrases", "Hi", "sentences, words, lines, paragraphs"),
        ("--why --over Suspects", "Hi", "do not go together"),
    ],
    ids=["limit", "piece", "none", "unit", "over"],
)
def test_it_is_refused_before_the_answer(kernel, line, body, cause):
    before = kernel.value("llm.stats.finished")
    assert cause in refusal(kernel, f"%%generate {line}\n{body}")
    assert kernel.value("llm.stats.finished") == before


@pytest.mark.parametrize(
    ("code", "kept"),
    [
        ("%%generate -n 2 --why words\n{{long}}", "_attribution"),
        ("llm.attribute(llm.generate(long, max_tokens=2), 'words')", "llm.last_attribution"),
    ],
    ids=["cell", "python"],
)
def test_an_interrupt_keeps_what_is_done(kernel, code, kept):
    kernel.check("long = 'one two three ' * 40")

    def begun(cell):
        return any(f"again: {count} of 240" in str(cell.frames[-1:]) for count in range(2, 100))

    cell, _ = kernel.interrupt_when(code, begun)
    assert "Interrupted: " in cell.text
    assert kernel.value(f"({kept}.complete, np.isnan({kept}.drops[[0, -1]]).tolist())") == (False, [True, False])
    assert kernel.value("llm.stats.running") == 0
