"""Typed values as JSON and back. A value's annotation decides how, so a file never names a class.

A dataclass or a named tuple is an object with a key for each field, less its leading underscore. Reading checks every
type, since views trust that a number is a number.
"""

from __future__ import annotations

import array
import dataclasses
import math
import operator
import reprlib
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from enum import Enum
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from nbkit.core.audio import Audio
from nbkit.results import stored_arrays as arrays
from nbkit.results.stored_arrays import exactly
from nbkit.results.stored_values import any_array_from_json, any_array_to_json, value_from_json, value_to_json

fills_gaps: ContextVar[bool] = ContextVar("fills gaps", default=False)
"""Whether a missing key takes its field's default, as it must in a file of an earlier version."""


class Codec(NamedTuple):
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


class FieldError(ValueError):
    """What is wrong, and the keys that lead to it."""

    def __init__(self, key: str, error: Exception) -> None:
        self.keys: list[str] = [key, *getattr(error, "keys", ())]
        self.problem: str = getattr(error, "problem", None) or problem_of(error)
        super().__init__(f"in {'.'.join(self.keys)}, {self.problem}")


FAULTS = (ArithmeticError, AssertionError, AttributeError, LookupError, NotImplementedError, TypeError, ValueError)
"""What Python and its libraries raise for data of the wrong form."""
NOT_STORED = {"codec": None}
"""The `metadata` of a field that is left out. With a `Codec` for `None`, the field is stored by that."""


def problem_of(error: Exception) -> str:
    return f"it has no {error}" if type(error) is KeyError else str(error).partition("\n")[0][:300].rstrip(".")


def to_json(value: object, kind: Any) -> Any:
    return _codec(kind).write(value)


def from_json(data: object, kind: Any) -> Any:
    """Call it in a `reading` block."""
    return _codec(kind).read(data)


def stored_by(kind: type, write: Callable[[Any], Any], read: Callable[[Any], Any]) -> None:
    """Give a class a form of its own, in place of its fields."""
    _BY_CLASS[kind] = Codec(write, read)


def require_shape(name: str, value: Any, *sizes: int | None) -> None:
    """For a record's `_check`. `value` is an array or a list, and a size of `None` is any but 0."""
    shape = value.shape if isinstance(value, np.ndarray) else (len(value),)
    fits = len(shape) == len(sizes) and all(
        found if size is None else found == size for found, size in zip(shape, sizes, strict=True)
    )
    if not fits:
        raise ValueError(f"{name} has the shape {shape}, which does not fit the rest")


def spelt(number: float) -> float | str:
    """Strict JSON has no infinity or NaN."""
    if type(number) is int:
        return number
    return float(number) if math.isfinite(number) else str(float(number))


def _number(data: Any) -> float:
    if type(data) not in (int, float) and data not in ("inf", "-inf", "nan"):
        raise TypeError(f"{reprlib.repr(data)} is not a number")
    return data if type(data) is int and abs(data) < 2**64 else float(data)


def _whole(value: Any) -> int:
    return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)


def _bounded(data: object) -> int:
    if abs(number := exactly(int, data)) >= 2**64:
        raise ValueError("a number is out of range")
    return number


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{reprlib.repr(value)} is not text")
    return value


class _StandIn:
    """Takes the place, in annotations, of a class that is slow to import or takes no subscript."""

    __class_getitem__ = classmethod(types.GenericAlias)  # type: ignore[var-annotated]


_Image, _Array, _Packed, _Frame, _Index = (type("StandIn", (_StandIn,), {}) for _ in range(5))
_PANDAS = types.SimpleNamespace(DataFrame=_Frame, Index=_Index)
_STAND_INS = {"Image": _Image, "NDArray": _Array, "array": _Packed, "pd": _PANDAS}
_BY_CLASS: dict[Any, Codec] = {
    Any: Codec(value_to_json, value_from_json),
    object: Codec(value_to_json, value_from_json),
    str: Codec(_text, _text),
    int: Codec(_whole, _bounded),
    float: Codec(spelt, _number),
    bool: Codec(bool, lambda data: exactly(bool, data)),
    Audio: Codec(arrays.audio_to_json, arrays.audio_from_json),
    _Image: Codec(arrays.image_to_json, arrays.image_from_json),
}


@cache
def _codec(kind: Any) -> Codec:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in _BY_CLASS:
        return _BY_CLASS[origin]
    if origin in (_Frame, _Index):
        return _of_pandas(origin)
    if origin in (_Array, _Packed):
        return _of_array(*arguments, packed=origin is _Packed)
    if origin in (types.UnionType, typing.Union):
        return _of_union(arguments)
    if origin is Literal:
        return _of_choices({each: each for each in arguments})
    if origin is tuple and ... not in arguments:
        return _of_fixed(list(map(_codec, arguments)))
    if origin in (list, tuple, Sequence):
        write, read = _codec(arguments[0])
        make = tuple if origin is tuple else list
        return Codec(lambda items: list(map(write, items)), lambda data: make(map(read, exactly(list, data))))
    if origin in (dict, Mapping):
        return _of_mapping(*arguments)
    if isinstance(origin, type) and issubclass(origin, Enum):
        return _of_choices({each.value: each for each in origin})
    if dataclasses.is_dataclass(origin) or hasattr(origin, "_fields"):
        return record_codec(origin)
    raise TypeError(f"{kind} has no stored form")


def record_codec(kind: Any) -> Codec:
    """By its fields. If the class has a `_check` method, that is called on what is read."""
    hints, fields = typing.get_type_hints(kind, localns=_STAND_INS), {}
    for name, metadata in _declared(kind):
        key = name.lstrip("_")
        if codec := metadata["codec"] if "codec" in metadata else _codec(hints[name]):
            fields[key] = name, codec
    check = getattr(kind, "_check", None)

    def write(value: object) -> dict[str, Any]:
        data = {}
        for key, (name, codec) in fields.items():
            try:
                data[key] = codec.write(getattr(value, name))
            except FAULTS as error:
                raise FieldError(key, error) from None
        return data

    def read(data: Any) -> Any:
        if exactly(dict, data).keys() != fields.keys():
            if (missing := fields.keys() - data.keys()) and not fills_gaps.get():
                raise KeyError(min(missing))
            if unknown := data.keys() - fields.keys():
                raise ValueError(f"it has the unknown key {reprlib.repr(min(unknown))}")
        values = {}
        for key, stored in data.items():
            name, codec = fields[key]
            try:
                values[name] = codec.read(stored)
            except FAULTS as error:
                raise FieldError(key, error) from None
        record = kind(**values)
        if check:
            check(record)
        return record

    return Codec(write, read)


def _declared(kind: Any) -> list[tuple[str, Mapping[str, Any]]]:
    if dataclasses.is_dataclass(kind):
        return [(each.name, each.metadata) for each in dataclasses.fields(kind) if each.init]
    return [(name, {}) for name in kind._fields]


def _of_pandas(origin: type) -> Codec:
    def codec() -> Codec:
        from nbkit.results import stored_frames as frames

        return {
            _Frame: Codec(frames.frame_to_json, frames.frame_from_json),
            _Index: Codec(frames.index_to_json, frames.index_from_json),
        }[origin]

    return Codec(lambda value: codec().write(value), lambda data: codec().read(data))


def _of_array(scalar: Any, *, packed: bool) -> Codec:
    """An array keeps the dtype that it has, which may not be the declared one. `packed` is Python's own array."""
    kinds = "O" if scalar is np.object_ else "iu" if scalar in (int, np.int64) else "biufO" if scalar is Any else "biuf"

    def read(data: object) -> Any:
        if (found := any_array_from_json(data)).dtype.kind not in kinds:
            raise TypeError(f"an array of {found.dtype} does not belong here")
        return array.array(found.dtype.char, found.tobytes()) if packed else found

    return Codec(lambda value: any_array_to_json(np.asarray(value)), read)


def _of_union(members: tuple[Any, ...]) -> Codec:
    """Besides `None`, members must differ in their JSON. A picture among them is wrapped, since it would be text."""
    others = sorted((each for each in members if each is not type(None)), key=lambda each: each is _Image)
    codecs = [_WRAPPED_IMAGE if each is _Image and len(others) > 1 else _codec(each) for each in others]

    def first(steps: list[Callable[[Any], Any]]) -> Callable[[Any], Any]:
        def convert(given: object) -> Any:
            if given is None and len(others) < len(members):
                return None
            for step in steps[:-1]:
                try:
                    return step(given)
                except TypeError:
                    continue
            return steps[-1](given)

        return convert

    writes = [_only(each, codec.write) for each, codec in zip(others, codecs, strict=True)]
    return Codec(first([*writes[:-1], codecs[-1].write]), first([each.read for each in codecs]))


def _only(kind: Any, write: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`write`, for just this member of a union: a text would pass for a list too, and anything for a flag."""
    origin = typing.get_origin(kind) or kind
    classes = {Sequence: (list, tuple), float: (int, float)}.get(origin, origin if isinstance(origin, type) else object)

    def checked(value: object) -> Any:
        if not isinstance(value, classes):
            raise TypeError
        return write(value)

    return checked


_WRAPPED_IMAGE = Codec(
    lambda image: {"image": arrays.image_to_json(image)},
    lambda data: arrays.image_from_json(exactly(dict, data)["image"]),
)


def _of_choices(choices: dict[Any, Any]) -> Codec:
    def read(data: object) -> Any:
        if isinstance(data, (list, dict)) or data not in choices:
            raise ValueError(f"{reprlib.repr(data)} is not one of {', '.join(map(str, choices))}")
        return choices[data]

    return Codec(lambda value: getattr(read(getattr(value, "value", value)), "value", value), read)


def _of_fixed(codecs: list[Codec]) -> Codec:
    return Codec(
        lambda items: [codec.write(each) for codec, each in zip(codecs, items, strict=True)],
        lambda data: tuple(codec.read(each) for codec, each in zip(codecs, exactly(list, data), strict=True)),
    )


def _of_mapping(keys: Any, values: Any) -> Codec:
    """An object if its keys are texts or whole numbers, and otherwise a list of pairs."""
    if keys not in (str, int):
        pairs = _codec(list[tuple[keys, values]])
        return Codec(lambda items: pairs.write(items.items()), lambda data: dict(pairs.read(data)))
    (write_key, _), (write, read) = _codec(keys), _codec(values)
    return Codec(
        lambda items: {str(write_key(key)): write(each) for key, each in items.items()},
        lambda data: {keys(key): read(each) for key, each in exactly(dict, data).items()},
    )
