"""GBNF means what it does in llama.cpp, which has no lexer."""

import itertools
import random
import re

import pytest

from nbkit import NbkitError
from tests.support.insisting import saying_text

SUMS = r"""
root ::= (sum "\n")+
sum  ::= term ("+" term)*
term ::= [0-9]+ gap | "(" gap sum ")" gap  # a gap may hold the line's end too
gap  ::= [ \n]*
"""


def allows(grammar, text):
    answer = saying_text(text).generate("x", grammar=grammar, temperature=0, max_tokens=len(text.encode()) + 1)
    return answer.text == text and answer.end_token is not None


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (SUMS, "1+(2 +3)\n4\n", "1+2"),
        ('root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        ('root ::= ("a" | "abc") "bd" root?', "abdabcbd", "abc"),
        (r'root ::= "\u00e9a" "\[\x41\]" [\U0001F98A]', "éa[A]🦊", "éa"),
        ('root ::= . . "/#"', "\né/#", "a/#"),
        ('root ::= "x" ("a" "b"?){2}+ "c"?+', "xaabaacc", "xaaba"),
        (r"root ::= [-+&&~~^/[\]]+ [^a-c]", "-&~^/[]d", "-a"),
        ('root ::= aB a-b a_b\naB ::= "1"\na-b ::= "2"\na_b ::= | "3" |', "12", "1"),
        ('root ::= (\n  "ab"{2} # twice\n  | ""\n) "c"{ 1, 2 }', "ababcc", "abc"),
    ],
)
def test_an_answer_ends_where_the_grammar_does(grammar, good, bad):
    assert (allows(grammar, good), allows(grammar, bad)) == (True, False)


@pytest.mark.parametrize("seed", range(6))
def test_a_grammar_allows_what_its_regular_expression_does(seed):
    rng = random.Random(seed)
    atoms = [rng.choice(['"a"', '"ab"', "[ab]", '("b" | "ba")']) + rng.choice(["", "*", "+", "?"]) for _ in range(3)]
    rules = "".join(f"r{n} ::= {atom}\n" for n, atom in enumerate(atoms))
    grammar = rules + "root ::= r0 r1 r2" + (' | "(" root ")"' if seed % 2 else "")
    pattern = re.sub(r'"(\w+)"', r"(?:\1)", "".join(atoms)).replace(" ", "")
    for text in ("".join(letters) for size in range(1, 5) for letters in itertools.product("ab", repeat=size)):
        assert allows(grammar, text) == bool(re.fullmatch(pattern, text)), (grammar, text)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('root ::= "a"\n  other', "other at line 2 is not a rule"),
        ('root ::= ("a"\nb ::= "b"', "line 1 is never closed"),
        ('root ::= "a")', "line 1 is out of place"),
        (r"root ::= [\d]", r"unknown escape \\d"),
        ('first ::= "a"', "no rule called root"),
    ],
)
def test_a_fault_is_given_with_its_line(grammar, message):
    with pytest.raises(NbkitError, match=message):
        allows(grammar, "a")
