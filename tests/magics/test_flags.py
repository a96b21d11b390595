"""Flags, `%config` and the manual all follow from the declared options, and a cell checks each option once."""

from __future__ import annotations

from dataclasses import dataclass

import pytest

from nbkit.core.options import Options, option
from nbkit.magics.arguments import Command
from nbkit.magics.flags import flags_of
from tests.support.flag_tables import PAGE, up_to_date
from tests.support.kernel import Kernel


@dataclass(frozen=True, kw_only=True)
class Brewing(Options):
    cups: int = option(1, "How many.", bounds=(1, 12), short="-c")
    steep_s: float | None = option(None, "How long.", bounds=(0, 600), metavar="S")
    milk: bool = option(False, "Add milk.")
    strain: bool = option(True, "Take the leaves out.")
    recipe: str | None = option(None, "A recipe.", metavar="FILE")
    secret: str | None = option(None, "Only for Python.", flag=False)


def test_each_option_becomes_a_flag():
    brew = Command("%brew", "[options]", flags_of(Brewing))
    parsed = {"cups": 2, "steep_s": 1.5, "milk": True, "strain": False, "recipe": "a.txt"}
    assert brew.parse("-c2 --steep-s 1.5 --milk --no-strain --recipe a.txt") == ([], parsed)
    assert brew.help("Make tea.").splitlines()[5:] == [
        "  -c --cups N    How many. From 1 to 12. Default: 1.",
        "  --steep-s S    How long. From 0 to 600.",
        "  --milk         Add milk.",
        "  --no-strain    Do not take the leaves out.",
        "  --recipe FILE  A recipe.",
    ]


def test_the_manual_lists_the_flags_that_there_are():
    page = PAGE.read_text(encoding="utf-8")
    assert page == up_to_date(page), "Run: python -m tests.support.flag_tables"


SETUP = """
%load_ext nbkit
import pandas as pd
from nbkit.core.options import Option
from tests.support.scripted import CHAT, saying
echo, twin = (saying("1", chat_template=CHAT).llm() for _ in range(2))
frame, one = pd.DataFrame({"text": list("abc")}), {"const": 1}
checked, check = [], Option.checked

def counting(option, value):
    checked.append((option.name, value))
    return check(option, value)

Option.checked = counting
%config NbkitMagics.top_logprobs = 3
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.check(SETUP)
        yield running


@pytest.mark.parametrize(
    "line",
    [
        "%%generate echo --schema one",
        "%%generate echo --schema one --chat talk",
        "%%generate echo --schema one --over frame",
        "%%score echo --prompt hi",
        "%%compare echo twin -n 2",
    ],
)
def test_a_cell_checks_each_option_once(kernel, line):
    kernel.check("checked.clear()")
    kernel.check(f"{line} --system Brief\nhi")
    assert kernel.value("checked.count(('system', 'Brief'))") == 1
    assert kernel.value("sum(name == 'schema' and value is not None for name, value in checked)") == ("schema" in line)
    assert kernel.value("checked.count(('top_logprobs', 3))") == ("compare" not in line)
