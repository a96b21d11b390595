"""Checking that a server's JSON has the shape that nbkit reads.

A shape is a type, a tuple of shapes to choose from, `[shape]` for a list, `{str: shape}` for an object with any keys,
or `{"key": shape}`. A key that ends in `?` may be absent or empty. `float` stands for any number.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from nbkit.core.errors import EngineError

Shape: TypeAlias = Any
_NAMES = {
    dict: "an object",
    list: "a list",
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    type(None): "null",
}


def unexpected(url: str, what: str) -> EngineError:
    return EngineError(f"{url} sent an unexpected reply: {what}. Check the server's version, and any proxy before it.")


def checked(value: Any, shape: Shape, url: str) -> Any:
    if fault := _fault(value, shape, ""):
        raise unexpected(url, fault)
    return value


def _fault(value: Any, shape: Shape, path: str) -> str | None:
    if type(value) is shape or (shape is float and type(value) is int):
        return None
    choices = shape if isinstance(shape, tuple) else (shape,)
    kinds = {each if isinstance(each, type) else type(each): each for each in choices}
    kind = float if type(value) is int and int not in kinds else type(value)
    if kind not in kinds:
        return f"{path.lstrip('.') or 'it'} is {_NAMES[type(value)]}, not {' or '.join(map(_NAMES.__getitem__, kinds))}"
    shape = kinds[kind]
    if isinstance(shape, list):
        if isinstance(shape[0], type) and set(map(type, value)) <= {shape[0]}:
            return None
        return next(filter(None, (_fault(each, shape[0], f"{path}[{at}]") for at, each in enumerate(value))), None)
    if not isinstance(shape, dict):
        return None
    if str in shape:
        return next(filter(None, (_fault(each, shape[str], f"{path}.*") for each in value.values())), None)
    for key, inner in shape.items():
        name = key.removesuffix("?")
        if name != key and not value.get(name):
            continue
        if name not in value:
            return f"{path}.{name} is missing".lstrip(".")
        if fault := _fault(value[name], inner, f"{path}.{name}"):
            return fault
    return None
