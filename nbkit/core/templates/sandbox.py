"""Jinja's sandbox, with a budget for a template's time and memory."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import GeneratorType
from typing import Any, NoReturn

import jinja2
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from nbkit.core.templates.budget import Budget, require_bits

# Unset during compilation, so that Jinja cannot fold constant expressions, which may be huge.
_budget: ContextVar[Budget] = ContextVar("budget")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_REPEATABLE = (str, bytes, list, tuple)
_ITEM_BY_ITEM = ("select", "reject", "selectattr", "rejectattr", "unique", "sum")
_FREE_FILTERS = ("length", "count", "default", "d", "first", "last")


@contextmanager
def within(budget: Budget) -> Iterator[None]:
    """Renders that are inside another such block share its budget."""
    token = _budget.set(_budget.get(budget))
    try:
        yield
    finally:
        _budget.reset(token)


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # it can change, so its size is not known


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, **options: Any) -> None:
        super().__init__(optimized=False, finalize=_printed, **options)
        self._safe: dict[tuple[type, str], bool] = {}
        self.filters["tojson"] = _to_json
        self.filters = {name: f if name in _FREE_FILTERS else _counted(name, f) for name, f in self.filters.items()}
        # A template cannot write these names.
        self.filters |= {"!tick": _tick, "!charge": _charge, "!sliced": _sliced, "!concat": _concatenated}
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def compiled(self, tree: nodes.Template) -> jinja2.Template:
        return self.from_string(_Counting().visit(tree).set_environment(self))

    def concat(self, pieces: Iterable[str]) -> str:
        budget, kept = _budget.get(), list(pieces)
        budget.check_size(size := sum(map(len, kept)))
        budget.spend(size)
        return "".join(kept)

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "+":
            return budget.charge(left + right)
        if operator == "%" and isinstance(left, (str, bytes)):
            budget.check_call("%", left, [right], {})
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            require_bits((abs(left).bit_length() - 1) * right)
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, _REPEATABLE) and isinstance(times, int):
                    budget.check_size(budget.size(repeated) * times)
        return budget.charge(self.binop_table[operator](left, right))

    def call(self, context: jinja2.runtime.Context, function: Any, /, *args: Any, **options: Any) -> Any:
        (budget := _budget.get()).tick()
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `format`
        if isinstance(subject := getattr(method, "__self__", None), (str, bytes, int)):
            given = {name: value for name, value in options.items() if name not in ("_loop_vars", "_block_vars")}
            if method.__name__ == "join" and args:
                args = (list(args[0]), *args[1:])
                budget.check_call("join", args[0], [subject], {})
            else:
                budget.check_call(method.__name__, subject, args, given)
        elif function is jinja2.utils.Cycler:
            budget.charge(args)
        elif function is self.globals.get("strftime_now"):
            budget.check_call("strftime_now", args, (), {})
        return budget.charge(super().call(context, function, *args, **options))

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]  # as Jinja does, without an exception first
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """It depends on the type alone, and is slow to work out."""
        if (safe := self._safe.get(key := (type(obj), attr))) is None:
            safe = self._safe[key] = super().is_safe_attribute(obj, attr, value)
        return safe

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # Jinja's own sandbox renders a forbidden attribute as nothing, which would hide the attempt.
        raise jinja2.exceptions.SecurityError(f"it reaches for {attribute}")


class _Counting(jinja2.visitor.NodeTransformer):
    """Inserts a counting filter where the sandbox has no hook: in loops, literals, slices and concatenations."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_filtered("!tick", nodes.Const(None)), lineno=node.lineno))
        node.test = node.test and _filtered("!tick", node.test)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _filtered("!concat", nodes.Tuple(node.nodes, "load", lineno=node.lineno))

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _filtered("!sliced", node) if isinstance(node.arg, nodes.Slice) else node

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        return _filtered("!charge", node) if node.ctx == "load" and node.name in ("varargs", "kwargs") else node

    def visit_List(self, node: nodes.List | nodes.Tuple | nodes.Dict) -> nodes.Node:
        self.generic_visit(node)
        constant = all(isinstance(item, nodes.Const) for item in node.items)
        return node if constant or getattr(node, "ctx", "load") != "load" else _filtered("!charge", node)

    visit_Tuple = visit_Dict = visit_List


def _filtered(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno or 1)


def _tick(value: Any) -> Any:
    _budget.get().tick()
    return value


def _charge(value: Any) -> Any:
    return _budget.get().charge(value)


def _sliced(value: Any) -> Any:
    """A part is no larger than the whole, so it need not be measured."""
    _budget.get().spend(len(value) * (1 if isinstance(value, str) else 8))
    return value


def _printed(value: Any) -> Any:
    if not isinstance(value, str):
        budget = _budget.get()
        budget.spend(budget.size(value))
    return value


@jinja2.pass_eval_context
def _concatenated(context: nodes.EvalContext, values: tuple[Any, ...]) -> str:
    budget = _budget.get()
    budget.check_size(size := sum(map(budget.size, values)))
    budget.spend(size)
    return (jinja2.runtime.markup_join if context.autoescape else jinja2.runtime.str_join)(values)


def _counted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def counted(*args: Any, **options: Any) -> Any:
        (budget := _budget.get()).tick()
        subject, given = args[at], args[at + 1 :]
        if name == "join":
            subject = budget.charge(list(subject))
        elif name in _ITEM_BY_ITEM:
            subject = subject and _charged_items(subject, budget)
        budget.check_call("%" if name == "format" else name, subject, given, options)
        value = function(*args[:at], subject, *given, **options)
        return _charged_items(value, budget) if isinstance(value, GeneratorType) else budget.charge(value)

    return counted


def _charged_items(items: Iterable[Any], budget: Budget) -> Iterator[Any]:
    for item in items:
        budget.tick()
        budget.spend(64)  # it may be a new list
        yield item


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    if not (options.get("indent") or options.get("separators")):
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)
    budget, pieces, size = _budget.get(), [], 0
    for piece in json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value):
        budget.check_size(size := size + len(piece))
        pieces.append(piece)
    return "".join(pieces)
