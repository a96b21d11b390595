"""`tool_choice` on a server that completes token ids: nbkit writes the markers, and it holds the JSON to a schema."""

from __future__ import annotations

from typing import NamedTuple

from nbkit.core.call_format import NAME, CallFormat
from nbkit.core.calls.tool_call import callable_parameters, new_id
from nbkit.core.config import GenerationConfig
from nbkit.core.constraints import Schema
from nbkit.core.errors import InputError
from nbkit.core.schemas.narrowing import for_grammar
from nbkit.core.schemas.reading import Node, nodes


class HeldCall(NamedTuple):
    """One way for the answer to go: `head`, then JSON that fits `schema`, then `tail`."""

    head: str
    schema: Schema
    tail: str


def held_calls(known: CallFormat | None, config: GenerationConfig, salt: object) -> list[HeldCall]:
    """One for each tool; or one for all, where the name is inside the JSON and so the server picks it."""
    parameters = callable_parameters(config.tools or (), config.tool_choice)
    schemas = {name: for_grammar(schema) for name, schema in parameters.items()}
    around = {name: pair for name in schemas if known and (pair := known.around_json(name, new_id(salt)))}
    if known is None or not around:
        raise InputError(
            "This model does not write a call's arguments as JSON, so this server cannot hold it to one. "
            "Leave out tool_choice, or use an in-process backend."
        )
    if known.style != "object":
        return [HeldCall(head, Schema(schemas[name]), tail) for name, (head, tail) in around.items()]
    name, (head, tail) = next(iter(around.items()))
    head = head.removesuffix(known.before_arguments.replace(NAME, name))
    return [HeldCall(head, _any_call(known, schemas), tail.removeprefix("}"))]


def _any_call(known: CallFormat, schemas: dict[str, Node]) -> Schema:
    calls, definitions = [], {}
    for number, (name, schema) in enumerate(schemas.items()):
        for _, node in nodes(schema):
            if str(node.get("$ref")).startswith("#"):
                node["$ref"] = f"#/$defs/tool{number}{node['$ref'][1:]}"
                definitions[f"tool{number}"] = schema
        members = {known.name_key: {"const": name}, known.arguments_key: schema}
        calls.append(
            {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}
        )
    return Schema({"anyOf": calls, **({"$defs": definitions} if definitions else {})})
