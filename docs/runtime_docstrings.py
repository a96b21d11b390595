"""A Griffe extension. Keywords and their help derive from the options at import, so the source does not show them."""

from __future__ import annotations

import inspect
import re
from typing import Any

import griffe

import nbkit
import nbkit.plugin

_PARSING: Any = {"warn_missing_types": False}


class RuntimeDocstrings(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for module in (nbkit, nbkit.metrics, nbkit.simit, nbkit.plugin):
            for name in module.__all__:
                if not inspect.ismodule(value := getattr(module, name)):
                    _update(pkg.modules_collection[f"{module.__name__}.{name}"], value)


def _update(member: Any, value: Any) -> None:
    target = member.final_target if member.is_alias else member
    if (target.is_class or target.is_function) and value.__doc__:
        # A function's parameters are listed with their defaults anyway.
        text = re.sub(r"\s+Default:\s+`[^`]*`\.", "", value.__doc__) if target.is_function else value.__doc__
        target.docstring = griffe.Docstring(text, parent=target, parser="google", parser_options=_PARSING)
    if target.is_function and hasattr(value, "__signature__"):
        target.parameters = griffe.Parameters(*map(_parameter, inspect.signature(value).parameters.values()))
    if target.is_class:
        for name, each in target.all_members.items():
            if not name.startswith("_") and inspect.isfunction(method := getattr(value, name, None)):
                _update(each, method)


def _parameter(given: inspect.Parameter) -> griffe.Parameter:
    return griffe.Parameter(
        given.name,
        kind=griffe.ParameterKind[given.kind.name.lower()],
        annotation=None if given.annotation is given.empty else str(given.annotation),
        default=None if given.default is given.empty else repr(given.default),
    )
