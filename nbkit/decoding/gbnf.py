"""GBNF, rewritten as the Lark that llguidance reads.

GBNF has no lexer, and llguidance's never gives back a character: after a terminal `[ \\n]*`, no "\\n" can follow. So a
grammar without recursion becomes one terminal, and in any other, each terminal is one character.
"""

from __future__ import annotations

import re
from graphlib import CycleError, TopologicalSorter

_PART = re.compile(
    r"""(?P<blank>\s+|\#.*)
    | (?P<head>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:\\.|[^"\\])*)"
    | \[(?P<set>(?:\\.|[^\]\\])+)\]
    | (?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
    | (?P<mark>[.|()])
    | (?P<other>.)""",
    re.VERBOSE,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[^\\]"
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{each: each for each in '"\\[]-'}}


def as_lark(gbnf: str) -> str:
    """Raises a `ValueError` that gives the line of a fault."""
    rules = _rules(gbnf)
    uses = {name: {part["name"] for part in parts if part["name"]} for name, parts in rules.items()}
    try:
        TopologicalSorter(uses).prepare()
        prefix = "RULE"
    except CycleError:
        prefix = "rule"
    names = {name: f"{prefix}_{number}" for number, name in enumerate(rules)}
    lines = [f"{names[name]}: {' '.join(_body(parts, names))}" for name, parts in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(gbnf: str) -> dict[str, list[re.Match[str]]]:
    rules: dict[str, list[re.Match[str]]] = {}
    parts = None
    for part in _PART.finditer(gbnf):
        if part["head"]:
            parts = rules[part["head"]] = []
        elif part["other"] or (parts is None and not part["blank"]):
            raise _fault(part, "is out of place")
        elif parts is not None and not part["blank"]:
            parts.append(part)
    if "root" not in rules:
        raise ValueError("it has no rule called root. Begin it with `root ::=`.")
    return rules


def _body(parts: list[re.Match[str]], names: dict[str, str]) -> list[str]:
    opened: list[tuple[re.Match[str], int]] = []
    previous, body, item = "|", list[str](), 0
    for part in parts:
        empty, repeated, previous = previous in "(|", previous[0] in "*+?{", part[0]
        if (part[0] == ")" and not opened) or (part["repeat"] and empty):
            raise _fault(part, "is out of place")
        if empty and part[0] in "|)":
            body.append('""')
        if part[0] == "(":
            opened.append((part, len(body)))
        elif not part["repeat"]:
            item = opened.pop()[1] if part[0] == ")" else len(body)
        elif repeated:  # Lark takes one repeat an item
            body[item:] = ["(", *body[item:], ")"]
        body.append(_lark(part, names))
    if opened:
        raise _fault(opened[-1][0], "is never closed")
    return [*body, '""'] if previous == "|" else body


def _lark(part: re.Match[str], names: dict[str, str]) -> str:
    if part["name"]:
        if part["name"] not in names:
            raise _fault(part, "is not a rule")
        return names[part["name"]]
    if part["set"]:
        listed = part["set"].removeprefix("^")
        ranges = ["-".join(_code(end, part) for end in ends if end) for ends in _RANGE.findall(listed)]
        return f"/[{'' if listed == part['set'] else '^'}{''.join(ranges)}]/"
    if part["literal"]:
        return f"({' '.join(f'/{_code(each, part)}/' for each in re.findall(_CHARACTER, part['literal']))})"
    return "/(?s:.)/" if part[0] == "." else "".join(part[0].split())


def _code(character: str, part: re.Match[str]) -> str:
    """A character as a regular expression spells it, whatever it is."""
    if len(character) == 2 and character[1] not in _ESCAPES:
        raise _fault(part, f"has the unknown escape {character}")
    digits = character[2:] or f"{ord(_ESCAPES[character[1]] if character[1:] else character):x}"
    return f"\\x{{{digits}}}"


def _fault(part: re.Match[str], problem: str) -> ValueError:
    line = part.string.count("\n", 0, part.start()) + 1
    return ValueError(f"{part[0][:40]} at line {line} {problem}.")
