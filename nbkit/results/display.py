"""The table from a result's type to its views. Importing `nbkit.views` fills it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])
_VIEWS: dict[tuple[type, str], Callable[..., Any]] = {}


def view_of(kind: type, name: str = "display") -> Callable[[_F], _F]:
    """Register the decorated function as a view of `kind`.

    The "display" view is what a notebook shows. Any other is named after the method that returns it, such as "plot".
    """

    def register(function: _F) -> _F:
        _VIEWS[kind, name] = function
        return function

    return register


def draw(result: object, name: str = "display", **options: Any) -> Any:
    """Call the view registered for the result's class, or for its nearest base class."""
    for kind in type(result).__mro__:
        if view := _VIEWS.get((kind, name)):
            return view(result, **options)
    raise LookupError(f"{type(result).__name__} has no {name} view. Register one with view_of.")


class Displayed:
    """A result that a notebook shows through its "display" view. `print` shows that view's text."""

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return dict(draw(self)._repr_mimebundle_())

    def _display_(self) -> Any:
        """marimo calls this."""
        return draw(self)

    def __str__(self) -> str:
        has_own = super(Displayed, type(self)).__str__ is not object.__str__  # as an array has
        return super().__str__() if has_own else str(draw(self).text)
