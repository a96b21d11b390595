"""A skill is one kind of picture: the schema of its spec, and the function that draws one."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbkit.core import checks, constraints
from nbkit.core.errors import InputError
from nbkit.simit.specs import check_schema, first_fault

NATURAL = "natural"
"""The router's name for the `image_generator`."""


@dataclass(frozen=True, kw_only=True)
class Skill:
    """One kind of picture that SIMIT can draw, from a JSON spec that the model writes.

    Attributes:
        name: One lower-case word, other than `natural`.
        description: What it draws. The router reads this to choose a skill.
        schema: The JSON schema of a spec, which is an object. It may use only `type`, `enum`, `properties`,
            `required`, `additionalProperties`, `items`, `title`, `description`, and bounds on numbers and lengths.
        draw: Takes a spec that meets `schema`, and returns anything that `nbkit.open_image` takes. What it raises
            goes back to the model, so that it can repair the spec.
        examples: Descriptions of pictures, each with its spec. The model is shown them, which helps a small one.

    Examples:
        >>> from PIL import Image
        >>> swatch = nbkit.simit.Skill(
        ...     name="swatch",
        ...     description="a patch of one color",
        ...     schema={"type": "object", "properties": {"color": {"enum": ["red", "navy"]}}, "required": ["color"]},
        ...     draw=lambda spec: Image.new("RGB", (64, 64), spec["color"]),
        ... )
        >>> swatch.draw({"color": "navy"}).getpixel((0, 0))
        (0, 0, 128)
    """

    name: str
    description: str
    schema: Mapping[str, Any] = field(hash=False, repr=False)
    draw: Callable[[dict[str, Any]], Any] = field(repr=False)
    examples: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False, repr=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", checks.text("name", self.name)) or self.name == NATURAL:
            checks.refuse("A skill's name", f"one lower-case word other than {NATURAL}", self.name)
        checks.text("description", self.description)
        if not callable(self.draw):
            checks.refuse("draw", "a function from a spec to a picture", self.draw)
        check_schema(schema := dict(constraints.schema("schema", self.schema)))
        object.__setattr__(self, "schema", schema)
        if self.schema.get("type") != "object":
            raise InputError('A spec is a JSON object. Give the schema "type": "object".')
        if not isinstance(self.examples, Mapping):
            checks.refuse("examples", "a dict from descriptions to specs", self.examples)
        for description, spec in self.examples.items():
            if fault := first_fault(spec, self.schema):
                raise InputError(f"The example {description!r} does not meet the schema: {fault}. Mend its spec.")
