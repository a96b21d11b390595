"""Which option a free-form answer to a multiple-choice question means."""

from __future__ import annotations

import re

_DECORATION = re.compile(r"\\(?:boxed|text\w*|math\w+)|\\(?=[()\[\]])|[*_`${}\"“”]")
_ALONE = re.compile(r"[\s(\[']*([A-Za-z])[\s)\]'.:!。]*")
_LETTER = r"(?<![\w'’/-])(?<!\w\.)[A-Z](?![\w’/+#-]|['.]\w)"
# The pronoun, and an article that opens a sentence.
_WORD = r"(?:I|(?:^|(?<=[.!?:] ))A) (?!(?:is|was|and|or|because|seems)\b)\w"
_STATED = re.compile(
    r"(?i:\banswer(?: is| would be| must be| should be)?|\b(?:correct|best|right) (?:option|choice)(?: is)?)"
    rf"[\s:=-]+(?i:(?:option|choice|letter) )?[(\[']?(?!{_WORD})({_LETTER}|[a-z](?=[)\]]|\.?$|\.\s))"
    r"(?![)\]]?(?: or | and |, )\(?[A-HJ]\b)",
    re.MULTILINE,
)
_LABEL = re.compile(r"^ *[(\[]?([A-Z](?=[.:](?:\s|$)| - )|[A-Za-z](?=[)\]]))", re.MULTILINE)
_MENTIONED = re.compile(rf"(?!{_WORD})(?=[A-J]){_LETTER}", re.MULTILINE)


def letter(text: str) -> str | None:
    """The option's letter as a capital, or `None` if the text names none, or several alike.

    In order: a first line that is only a letter; the last "the answer is B"; the one line labelled as in "B. Paris";
    the only capital from A to J that stands alone.
    """
    text = _DECORATION.sub("", text).strip()
    if alone := _ALONE.fullmatch(text.partition("\n")[0]):
        return alone[1].upper()
    if stated := _STATED.findall(text):
        return str(stated[-1]).upper()
    named = {each.upper() for each in _LABEL.findall(text) or _MENTIONED.findall(text)}
    return named.pop() if len(named) == 1 else None
