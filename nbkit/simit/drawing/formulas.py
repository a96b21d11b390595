"""Typeset formulas. matplotlib's mathtext reads a subset of LaTeX by itself: it has no macros, files or programs."""

from __future__ import annotations

import re
from typing import Any

from PIL.Image import Image

from nbkit.simit.drawing.canvas import SIDE, blank, picture
from nbkit.simit.drawing.isolated import Isolated
from nbkit.simit.skill import Skill
from nbkit.simit.specs import record, several, words

_DEEPEST = 10
_SMALLEST_PX, _LARGEST_PX = 16, 96
_SIZE, _LINE_GAP = 100, 60
_NO_GLYPH = 0xA4  # what mathtext draws in place of a symbol that its fonts lack
_UNESCAPED = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
# What models write, and the same in mathtext.
_SPELLINGS = {
    r"\\\\(?=[A-Za-z]{2})": r"\\",
    r"(?<!\\)[$&]|\\[()\[\]]|\\(?:displaystyle|textstyle|limits|[bB]igg?[lr]?)(?![A-Za-z])": "",
    r"\\([lg])e(?![A-Za-z])": r"\\\1eq",
    r"\\implies(?![A-Za-z])": r"\\Rightarrow",
    r"\\iff(?![A-Za-z])": r"\\Leftrightarrow",
    r"\\[dt]frac": r"\\frac",
    r"\\frac ?(\d)(\d)": r"\\frac{\1}{\2}",
    r"\\text(bf|it|rm)": r"\\math\1",
    r"\\sqrt ?(\d+(?:\.\d+)?)": r"\\sqrt{\1}",
    r"\*\*": "^",
    r"(?<!\\)([_^]) ?(-?\d+(?:\.\d+)?|-\\?[A-Za-z]+)": r"\1{\2}",
    r"(?<!\\)%": r"\\%",
    r"(?<![A-Za-z\\])(sin|cos|tan|log|ln|exp|pi|alpha|beta|theta)(?![A-Za-z])": r"\\\1",
    r"(?<![{^])[*×]": r"\\times ",
    r"÷": r"\\div ",
    r"->|→": r"\\rightarrow ",
    r"<=|≤": r"\\leq ",
    r">=|≥": r"\\geq ",
    r"≠|(?<= )!=": r"\\neq ",
    r"(?<![A-Za-z\\])([A-Za-z]{2,}) (?=[A-Za-z\d])": r"\1\\ ",  # or words would run together
    r"(?<=\d) (?=\d)": r"\\ ",
}


def mathtext(line: str) -> str:
    """A model's line in mathtext's dialect, without the dollar signs around it."""
    # In JSON, \frac with one backslash is a form feed and "rac".
    lost = r"[\b\f\r\t](?=[a-z])|\n(?=(?:u|eq?(?! ?=)|abla|otin)(?![A-Za-z]))"
    line = re.sub(lost, lambda found: "\\" + _UNESCAPED[found[0]], line)
    if "\n" in line.strip():
        raise ValueError("a line has a line break; give each equation a line of its own")
    if not re.search(r"\$(?!\d)", line):  # prices, and not the ends of the math
        line = re.sub(r"(?<!\\)\$", r"\\$", line)
    pieces = re.split(r"((?<!\\)\\text\{[^{}$]*\})", " ".join(line.split()))
    pieces[::2] = map(_with_braces, pieces[::2])
    for written, meant in _SPELLINGS.items():
        pieces[::2] = [re.sub(written, meant, piece) for piece in pieces[::2]]
    if not (line := "".join(pieces).strip()):
        raise ValueError("a line is blank")
    depth, tokens = 0, [""]
    for token in re.findall(r"\\[A-Za-z]+|\\.|.", line):
        full_size = token == r"\frac" and not depth and tokens[-1] not in ("^", "_")
        tokens.append(r"\dfrac" if full_size else token)
        depth += (token in ("{", r"\left")) - (token in ("}", r"\right"))
        if depth < 0:
            break
        if depth > _DEEPEST:  # the parser recurses
            raise ValueError(f"a line has brackets more than {_DEEPEST} deep; write a simpler one")
    if depth:
        raise ValueError(r"each { needs its }, and each \left its \right")
    return "".join(tokens)


def _with_braces(text: str) -> str:
    """Plain text groups a power or a root in round brackets, where LaTeX has braces."""
    closers: list[str] = []

    def bracket(found: re.Match[str]) -> str:
        if found[0] == ")":
            return closers.pop() if closers else ")"
        closers.append("}" if found[1] else ")")
        return "(" if not found[1] else r"\sqrt{" if "sqrt" in found[1] else f"{found[1]}{{"

    return re.sub(r"((?<!\\)[_^]|\*\*|\\sqrt|(?<![A-Za-z])sqrt)?\(|\)", bracket, text)


def _outline(line: str) -> Any:
    """As curves and not pixels, so that no width that a line asks for costs memory."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.mathtext import MathTextParser
    from matplotlib.textpath import TextPath

    text, font = f"${mathtext(line)}$", FontProperties(size=_SIZE, math_fontfamily="stix")  # "cm" draws ² as ffl
    try:
        glyphs = MathTextParser("path").parse(text, prop=font).glyphs
    except ValueError as error:
        raise ValueError(_fault(str(error))) from None
    if any(code == _NO_GLYPH for _, _, code, *_ in glyphs):
        raise ValueError("the font lacks one of its symbols; use Latin or Greek letters, and common signs")
    if not glyphs:
        raise ValueError("a line is blank")
    return TextPath((0, 0), text, prop=font, usetex=False)


def _fault(message: str) -> str:
    """Mathtext's own message has several lines, and is about its grammar."""
    if unknown := re.search(r"Unknown symbol: (\\[A-Za-z]{1,20})", message):
        if unknown[1] == r"\begin":
            return r"there is no \begin, and no matrix; give each equation a line of its own"
        return f"there is no command {unknown[1]}; use common ones, with a space after each"
    if usage := re.search(r"Expected (\\[a-z]+(?:\{\w+\})+)", message):
        return f"write {usage[1].replace('dfrac', 'frac')}, with something in each pair of braces"
    if "Double s" in message:
        return "there are two superscripts or subscripts in a row; group them, as in x^{a^b}"
    return r"a line is not LaTeX math; write it like x^2 + \frac{a}{b} = \sqrt{y_1}"


def _formula(spec: dict[str, Any]) -> Image:
    from matplotlib.patches import PathPatch
    from matplotlib.transforms import Affine2D

    outlines = [_outline(line) for line in spec["lines"]]
    boxes = [outline.get_extents() for outline in outlines]
    height = sum(box.height + _LINE_GAP for box in boxes) - _LINE_GAP
    side = max(max(height, *(box.width for box in boxes)) / 0.9, SIDE * _SIZE / _LARGEST_PX)
    if not SIDE * _SIZE / side >= _SMALLEST_PX:
        raise ValueError("it is too large to read in the picture; write shorter lines")
    axes, top = blank(low=-side / 2, high=side / 2), height / 2
    for outline, box in zip(outlines, boxes, strict=True):
        placed = outline.transformed(Affine2D().translate(-(box.x0 + box.x1) / 2, top - box.y1))
        axes.add_patch(PathPatch(placed, facecolor="black", edgecolor="black", linewidth=0.3, snap=False))
        top -= box.height + _LINE_GAP
    return picture(axes)


def formula_skill() -> Skill:
    return Skill(
        name="formula",
        description="a mathematical formula or equation",
        schema=record(lines={**several(words(120), 1, 4), "description": "each in LaTeX, such as x^2 + 1 = y"}),
        draw=Isolated(_formula),
        examples={
            "The image shows the equation 3x + 4 = 19.": {"lines": ["3x + 4 = 19"]},
            "The picture shows a over b plus the square root of 7.": {"lines": [r"\frac{a}{b} + \sqrt{7}"]},
            "The image shows the formula y equals x squared minus 5.": {"lines": ["y = x^2 - 5"]},
        },
    )
