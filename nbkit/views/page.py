"""A result as one page that needs nothing else: its prompt, its view, its settings, its models and the versions."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any

from nbkit.core.identity import ModelInfo
from nbkit.results.display import draw, view_of
from nbkit.results.samples import Samples
from nbkit.results.saving import Result
from nbkit.results.scored_text import ScoredText
from nbkit.views.markup import escape
from nbkit.views.setups import Setup, is_transcript

# Views are script-free and embed what they show. This makes the browser hold them to it.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:; form-action 'none'"
_MOST_CHARS, _SHORT_CHARS, _MOST_ROWS = 100_000, 1200, 10
_TITLES = {"CVResults": "Vision", "CVResult": "Vision", "ProfilingData": "Profile", "SIMITResult": "SIMIT"}


@view_of(Result, "page")
def page(result: Result, versions: Mapping[str, str]) -> str:
    setups: list[Setup] = draw(result, "setups")
    title = "Transcript" if is_transcript(result) else _TITLES.get(kind := type(result).__name__, kind)
    about = escape(" · ".join(dict.fromkeys(each.model.label for each in setups if each.model)))
    prompts, view = _prompts(setups), draw(result).html
    # An answer is read against its prompt. A long prompt would push it off the screen, and so follows it.
    answers = isinstance(result, (ScoredText, Samples))
    leads = answers and len(text := _flat(setups[0].prompt)) <= _SHORT_CHARS and text.count("\n") < 12
    models = [_of_model(each.model) for each in setups]
    several = any(each != models[0] for each in models)
    settings = _section("Settings", _facts(setups, [each.settings for each in setups]))
    parts = [
        f"<header><h1>{escape(title)}</h1><p>{about}</p></header>",
        prompts + _section("Result", view) if leads and prompts else f"<main>{view}</main>{prompts}",
        f"<aside>{settings}{_section('Models' if several else 'Model', _facts(setups, models))}</aside>",
        f"<footer>Saved with {escape(', '.join(f'{name} {each}' for name, each in versions.items()))}.</footer>",
    ]
    return (
        "<!doctype html>\n<html lang='en'><head><meta charset='utf-8'>"
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        "<meta name='viewport' content='width=device-width, initial-scale=1'>"
        f"<title>{escape(title)}{about and ': '}{about}</title>"
        f"<style>{files(__package__).joinpath('page.css').read_text()}</style></head>\n"
        f"<body>{''.join(parts)}</body></html>\n"
    )


def _section(heading: str, body: str) -> str:
    return f"<section><h2>{heading}</h2>{body}</section>" if body else ""


def _prompts(setups: Iterable[Setup]) -> str:
    """Each distinct one once, under the names of the runs that had it."""
    groups: dict[str, list[Setup]] = {}
    for each in setups:
        if each.prompt:
            groups.setdefault("".join(_said(*turn) for turn in _turns(each.prompt)), []).append(each)
    body = ""
    for said, group in groups.items():
        names = f"<div class='part'>{escape(', '.join(each.name for each in group))}</div>"
        body += names * (len(groups) > 1) + said
        if len(rendered := {each.rendered for each in group}) == 1 and (exact := rendered.pop()):
            body += f"<details class='exact'><summary>As the model read it</summary>{_said('', exact)}</details>"
    return _section("Prompt" + "s" * (len(groups) > 1), body)


def _turns(prompt: str | list[Any] | None) -> list[tuple[str, str]]:
    """Each message's role and text. A lone question needs no role."""
    if not isinstance(prompt, list):
        return [("", prompt or "")]
    turns = [(str(each.get("role", "")), _content(each)) for each in prompt]
    return [("", turns[0][1])] if len(turns) == 1 and turns[0][0] == "user" else turns


def _content(message: Mapping[str, Any]) -> str:
    def text(part: Any) -> str:
        if not isinstance(part, Mapping):
            return part if isinstance(part, str) else "[image] "
        return str(part.get("text", "")) if part.get("type") == "text" else f"[{part.get('type')}] "

    content, calls = message.get("content") or "", message.get("tool_calls")
    whole = "".join(map(text, content)) if isinstance(content, list) else str(content)
    return "\n".join(filter(None, [whole, calls and _shown(calls)]))


def _flat(prompt: str | list[Any] | None) -> str:
    return "\n".join(text for _, text in _turns(prompt))


def _said(role: str, text: str) -> str:
    return f"<div class='said'>{role and f'<b>{escape(role)}</b>'}<div dir='auto'>{_bounded(text)}</div></div>"


def _bounded(text: str) -> str:
    if (over := len(text) - _MOST_CHARS) <= 0:
        return escape(text)
    half = _MOST_CHARS // 2
    return f"{escape(text[:half])}\n<i>[{over:,} characters are left out]</i>\n{escape(text[-half:])}"


def _of_model(model: ModelInfo | None) -> dict[str, Any]:
    if model is None:
        return {}
    facts = {"source": model.source, "revision": model.revision, "changes": "\n".join(model.changes)}
    facts |= {"backend": model.backend, "precision": model.precision, "device": model.device}
    return {name: value for name, value in facts.items() if value} | (
        {"context": f"{model.n_ctx:,} tokens"} if model.n_ctx else {}
    )


def _facts(setups: Sequence[Setup], facts: Sequence[Mapping[str, Any]]) -> str:
    """What all runs share is said once. What differs has a row for each run."""
    cells = {name: [_shown(each.get(name)) for each in facts] for fact in facts for name in fact}
    shared = [_row(name, values[:1]) for name, values in cells.items() if len(set(values)) == 1]
    differing = {name: values for name, values in cells.items() if len(set(values)) > 1}
    columns = math.ceil(len(shared) / _MOST_ROWS)
    size = math.ceil(len(shared) / columns) if shared else 1
    html = "".join(f"<table>{''.join(shared[at : at + size])}</table>" for at in range(0, len(shared), size))
    if differing:
        rows = [_row(each.name, values) for each, *values in zip(setups, *differing.values(), strict=True)]
        html = f"<div class='wide'><table><thead>{_row('', differing)}</thead>{''.join(rows)}</table></div>{html}"
    return html and f"<div class='facts'>{html}</div>"


def _row(name: str, values: Iterable[str]) -> str:
    return f"<tr><th>{escape(name)}</th>{''.join(f'<td>{_bounded(each)}</td>' for each in values)}</tr>"


def _shown(value: object) -> str:
    if value is None:
        return "–"
    if isinstance(value, (list, tuple, dict)) or (isinstance(value, str) and value != value.strip()):
        return json.dumps(value, ensure_ascii=False, default=str)
    return f"{value:.12g}" if isinstance(value, float) else str(value)
