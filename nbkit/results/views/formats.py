"""An answer as plain text, Markdown, JSON or code."""

from __future__ import annotations

import json
import re

from nbkit.results.views.heatmap import TEXT
from nbkit.results.views.markup import SANS, WASH, block, escape, visible

FORMATS = ("heatmap", "text", "markdown", "json", "code")
_JSON_PART = re.compile(r'"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[^\s"{}\[\],:]+|\S')


def as_text(text: str) -> str:
    return block(escape(text), TEXT)


def as_code(text: str) -> str:
    return block(escape(text), f"{TEXT};line-height:1.5;padding:8px 12px;border-radius:4px;background-color:{WASH}")


def as_markdown(text: str) -> str:
    """Rendered with no raw HTML and no images, so a model cannot make the page send a request."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")
    rendered = parser.render(visible(text.replace("\r\n", "\n")))
    return block(rendered, f"{SANS};font-size:14px;line-height:1.55;white-space:normal")


def code_in(text: str) -> str:
    """The fenced code blocks of an answer, or all of it if it has none."""
    from markdown_it import MarkdownIt

    text = text.replace("\r\n", "\n")
    fenced = [part.content for part in MarkdownIt().parse(text) if part.type == "fence"]
    return ("\n".join(fenced) if fenced else text).strip("\n")


def indented_json(text: str) -> str:
    """Valid JSON, indented. Numbers and repeated keys stay as the model wrote them."""
    json.loads(text)
    lines, depth = [""], 0
    for part in _JSON_PART.findall(text):
        if part in ("}", "]"):
            depth -= 1
            lines.append("  " * depth)
        lines[-1] += ": " if part == ":" else part
        if part in ("{", "[", ","):
            depth += part != ","
            lines.append("  " * depth)
    return "\n".join(lines)
