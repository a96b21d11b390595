"""Showing a config's options as a function's keywords, for `?`, Shift-Tab and Tab completion."""

from __future__ import annotations

from collections.abc import Callable, Collection
from inspect import Parameter, signature
from typing import Any, TypeVar

from nbkit.core.options import Options, documented, options_of

Function = TypeVar("Function", bound=Callable[..., Any])


def takes_fields_of(config: type[Options], only: Collection[str] | None = None) -> Callable[[Function], Function]:
    """Spell out a function's `**options` in its signature and under its `Args:`: all of `config`'s, or `only` some."""

    def decorate(function: Function) -> Function:
        own = signature(function)
        named = [each for each in own.parameters.values() if each.kind is not each.VAR_KEYWORD]
        offered = [option for name, option in options_of(config).items() if only is None or name in only]
        taken = [option for option in offered if option.name not in own.parameters]
        keywords = [
            Parameter(option.name, Parameter.KEYWORD_ONLY, default=option.default, annotation=option.annotation)
            for option in taken
        ]
        function.__signature__ = own.replace(parameters=named + keywords)  # type: ignore[attr-defined]
        function.__doc__ = documented(function.__doc__, "Args", taken)
        return function

    return decorate
