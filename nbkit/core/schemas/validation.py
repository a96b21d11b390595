"""Whether a value meets a JSON schema."""

from __future__ import annotations

from typing import Any

from nbkit.core.schemas.reading import Node

_MAX_CHARS = 300


def violation(value: Any, schema: Node, part: Node | None = None) -> str | None:
    """The likeliest reason why `value` does not meet the schema, or the `part` of it; or `None` if it does."""
    import jsonschema  # slow to import
    import referencing

    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    validator = kind(schema, registry=referencing.Registry())  # the default one would fetch a remote $ref
    try:
        error = jsonschema.exceptions.best_match(validator.evolve(schema=part or schema).iter_errors(value))
    except Exception as failure:  # a schema may be wrong in any way
        return f"its schema cannot be checked ({str(failure).partition(chr(10))[0][:_MAX_CHARS]})"
    if error is None:
        return None
    place = error.json_path.removeprefix("$").removeprefix(".")
    message = error.message if len(error.message) <= _MAX_CHARS else f"…{error.message[-_MAX_CHARS:]}"
    return f"in {place[:80]}, {message}" if place else str(message)
