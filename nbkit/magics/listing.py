"""What `%model` and `%unload` show."""

from __future__ import annotations

from nbkit.core.config import changed_options
from nbkit.engines.capability_table import capability_table
from nbkit.engines.engine_runner import EngineRunner
from nbkit.engines.registry import backends
from nbkit.magics.registry import AnyModel, ModelRegistry
from nbkit.models.base import client_of, open_models
from nbkit.models.llm import LLM
from nbkit.views import markup
from nbkit.views.markup import QUIET, View, block, escape, visible
from nbkit.views.report_parts import footer_line

_COLUMNS = 3
_PART = "display:inline-block;vertical-align:top;max-width:100%;margin-right:12px;margin-bottom:10px"


def line_view(line: str) -> View:
    return View(markup.card(block(escape(line), QUIET)), visible(line))


def ready_view(model: AnyModel, variable: str | None) -> View:
    info = model.info
    context = info.n_ctx is not None and f"context {info.n_ctx:,}"
    line = footer_line(info, [_draft(model), context, f"ready as {variable}" if variable else "ready"])
    if not (flags := _recommended(model)):
        return line_view(line)
    advice = "Its makers recommend: "
    html = block(escape(line), QUIET) + block(f"{advice}<code>{escape(flags)}</code>", QUIET)
    return View(markup.card(html), visible(f"{line}\n{advice}{flags}"))


def _draft(model: AnyModel) -> str | None:
    """Names its draft model, while that is open."""
    draft = runner.draft if isinstance(runner := client_of(model).runner(), EngineRunner) else None
    return f"draft model {draft.name}" if draft and draft.runner() else None


def _recommended(model: AnyModel) -> str:
    """As the options of `%%generate` that give it."""
    if not isinstance(model, LLM) or not (config := model.recommended):
        return ""
    drawing = ("temperature", "top_k", "top_p") if config.temperature else ("temperature",)
    shown = changed_options(config) - {"top_k", "top_p"} | set(drawing)
    shown -= {"temperature"} if "beams" in shown else set()
    return " ".join(_flag(name, value) for name, value in vars(config).items() if name in shown)


def _flag(name: str, value: float | str) -> str:
    flag = f"--{name.replace('_', '-')}"
    return flag if value is True else f"{flag} {value if isinstance(value, str) else format(value, 'g')}"


def _table(head: list[str], rows: list[list[str]]) -> str:
    """A wide table is cut into parts, which stand side by side where there is room."""
    cells = [[f"<b>{cell}</b>" for cell in head], *([escape(cell) for cell in row] for row in rows)]
    parts = (
        markup.table([[row[0], *row[start : start + _COLUMNS]] for row in cells], _PART, cell="vertical-align:top")
        for start in range(1, max(2, len(head)), _COLUMNS)
        if start == 1 or any(any(row[start : start + _COLUMNS]) for row in rows)
    )
    return f"<div>{''.join(parts)}</div>"


def _source(model: AnyModel, registry: ModelRegistry) -> str:
    """A variant is named after the model whose weights it runs on, so that it is not taken for a second copy."""
    if (parent := client_of(model).parent) is None:
        return model.info.source
    names = [name for other in open_models() if client_of(other) is parent for name in registry.names_of(other)]
    return f"variant of {names[0] if names else model.info.name} (shares its weights)"


def listing_view(registry: ModelRegistry) -> View:
    models = [
        [
            _source(model, registry),
            ", ".join(filter(None, [model.info.engine, _draft(model)])),
            f"{model.info.n_ctx:,}" if model.info.n_ctx else "",
            ", ".join([*registry.names_of(model), *(["(current)"] if registry.is_current(model) else [])]),
            _recommended(model),
        ]
        for model in open_models()
    ]
    tables = [
        [["Model", "Engine", "Context", "Known as", "Recommended"], *models] if models else [["No model is loaded."]],
        [["Backend", "Status", ""], *([name, each.status(), each.untried or ""] for name, each in backends().items())],
        capability_table(),
    ]
    html = [_table(head, rows) for head, *rows in tables]
    return View(markup.card(*html), visible("\n\n".join(map(markup.aligned, tables))))
