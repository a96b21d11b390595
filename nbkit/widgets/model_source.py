"""The Python that names a model, or a variant of one, in the user's notebook."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from IPython import get_ipython

from nbkit.core.config import ModelConfig
from nbkit.decoding.context import Context, HeadsOff, Steering
from nbkit.models.base import Client, client_of
from nbkit.models.inside.variants import with_context
from nbkit.models.llm import LLM
from nbkit.results.direction import Direction


def model_source(llm: LLM, context: Context) -> str:
    """`llm`, with this context in place of its own.

    That is its variable; or else the plain model's variable, or the call that loads it as it was loaded, and then a
    call for each change; or else a variable that it is given now.
    """
    client = client_of(llm)
    as_it_is = context == client.context
    if as_it_is and (variable := variable_of(llm)):
        return variable
    changes = [change for change in context if isinstance(change, (Steering, HeadsOff))]
    if len(changes) == len(context) and (plain := _plain_model(client.root)):
        return plain + "".join(map(_call, changes))
    return _new_variable("llm", llm if as_it_is else with_context(llm, context))


def variable_of(llm: LLM) -> str | None:
    return _variable(lambda value: value is llm)


def _plain_model(client: Client[Any]) -> str | None:
    variable = _variable(lambda value: isinstance(value, LLM) and client_of(value) is client and not value.closed)
    if variable or not client.loaded_as:
        return variable
    (source, config), usual = client.loaded_as, vars(ModelConfig())
    given = {name: value for name, value in vars(config).items() if value != usual[name] and name != "draft_model"}
    keywords = "".join(f", {name}={_plain(value)!r}" for name, value in given.items())
    return f"import nbkit\n\nnbkit.load({_plain(source)!r}{keywords})"


def _call(change: Steering | HeadsOff) -> str:
    if isinstance(change, HeadsOff):
        return f".without_heads({sorted(change.heads)})"
    layer, vector = change.layer, np.frombuffer(change.vector, np.float32)
    name = _variable(lambda it: isinstance(it, Direction) and it.layer == layer and np.array_equal(it.vector, vector))
    name = name or _new_variable("direction", Direction(vector=vector, layer=layer))
    return f".with_steering({name}, strength={change.strength!r})"


def _variables() -> dict[str, Any]:
    return getattr(get_ipython(), "user_ns", {})


def _variable(holds: Callable[[Any], bool]) -> str | None:
    return next((name for name, value in dict(_variables()).items() if holds(value) and not name.startswith("_")), None)


def _new_variable(stem: str, value: object) -> str:
    variable = next(name for number in itertools.count(1) if (name := f"{stem}_{number}") not in _variables())
    _variables()[variable] = value
    return variable


def _plain(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
