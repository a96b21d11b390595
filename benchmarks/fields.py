"""What it costs to score the options of an answer's enums and booleans."""

from __future__ import annotations

import json
from collections.abc import Iterator

from benchmarks.harness import Row, notebook, row_of
from tests.support.reference import SMOL

_FIELDS = {
    "name": {"type": "string", "maxLength": 20},
    "kind": {"enum": ["cat", "dog", "guinea pig", "fish", "parrot"]},
    "age": {"type": "integer", "minimum": 1, "maximum": 20},
    "indoor": {"type": "boolean"},
}
_PETS = {"type": "array", "items": {"type": "object", "properties": _FIELDS, "required": [*_FIELDS]}, "minItems": 30}


def options() -> Iterator[Row]:
    """The options are scored after the last token, so the time until then is what the answer took without them."""
    with notebook(f"{SMOL} --backend llama_cpp --n-ctx 2048") as kernel:
        kernel.check(f"pets = {json.dumps(_PETS)}")
        pairs = []
        for seed in range(10):
            kernel.check(f"gen = llm.generate('List some pets as JSON.', schema=pets, max_tokens=128, seed={seed})")
            pairs.append(tuple(kernel.value("[gen.profile.total_time_s, gen.tokens[-1].time_s]")))
        yield row_of("an answer with enums, against its time until the last token", "<= 1.2", pairs[1:], "s")
