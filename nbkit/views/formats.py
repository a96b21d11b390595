"""An answer as plain text, Markdown, JSON or code."""

from __future__ import annotations

import json
import re

from nbkit.views.heatmap import TEXT
from nbkit.views.markup import SANS, WASH, block, escape, styled, unstyled, visible

FORMATS = ("heatmap", "text", "markdown", "json", "code")
_JSON_PART = re.compile(r'"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[^\s"{}\[\],:]+|\S')
# For each of Markdown's tags that the HTML export would print, ones that it keeps.
_EXPORTED_TAGS = {
    **{f"h{level}": "<div><b>" for level in range(1, 7)},
    **{f"/h{level}": "</b></div>" for level in range(1, 7)},
    **dict.fromkeys(("thead", "/thead", "tbody", "/tbody"), ""),
    "p": "<div>",
    "/p": "</div><div>&nbsp;</div>",
    "th": "<td><b>",
    "/th": "</b></td>",
    "br": "<div></div>",
    "hr": "<div>―――</div>",
    "s": "~~",
    "/s": "~~",
}


def as_text(text: str) -> str:
    return block(escape(text), TEXT)


def as_code(text: str) -> str:
    return block(escape(text), f"{TEXT};line-height:1.5;padding:8px 12px;border-radius:4px;background-color:{WASH}")


def as_markdown(text: str) -> str:
    """Rendered with no raw HTML and no images, so a model cannot make the page send a request."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")
    rendered = parser.render(visible(text.replace("\r\n", "\n")))
    exported = re.sub(r"<(/?\w+)[^>]*>", lambda tag: _EXPORTED_TAGS.get(tag[1], tag[0]), rendered)
    shown = block(rendered, f"{SANS};font-size:14px;line-height:1.55;white-space:normal")
    return styled(shown) + unstyled(block(exported, "") if re.search(r"[$\\]", exported) else exported)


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
