"""Structured answers, against the same engine taking a pass for each forced token and each choice."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.harness import Row, ratio, timed
from tests.support.kernel import Kernel
from tests.support.reference import SMOL

_ENGINES = {"transformers": "transformers", "llama_cpp": "llama.cpp"}
# Without these two methods an engine is fed as MLX and ONNX are.
_ONE_BY_ONE = """
from nbkit.engines.llamacpp.engine import LlamaEngine
from nbkit.engines.transformers.engine import TransformersEngine
for engine in (LlamaEngine, TransformersEngine):
    del engine.can_rewind, engine.feed_tree
"""
SETUP = """
text, truth = {"type": "string", "maxLength": 12}, {"type": "boolean"}
number = {"type": "integer", "minimum": 0, "maximum": 99}
fields = dict(first_name=text, last_name=text, age=number, city=text, country=text, job_title=text)
fields |= dict(is_married=truth, number_of_children=number, favorite_color=text, has_pets=truth)
person = {"type": "object", "properties": fields, "required": [*fields]}
about = "Anna Berg, 34, is a nurse in Oslo, Norway. She is married, with 2 children and a cat, and likes green. JSON:"
topics = '''World politics, Business, Personal finance, Science, Space travel, Health, Food and drink, Football, Tennis,
Film, Music, Video games, Books, Travel, Education, Climate change, Crime, Fashion, Cars, Real estate'''
topics = [topic.strip() for topic in topics.split(",")]
headline = "What is the topic of this headline? Rover finds ice on Mars."
listed = f"The topics are: {', '.join(topics)}. {headline}"
"""


@contextmanager
def _kernels(backend: str) -> Iterator[tuple[Kernel, Kernel]]:
    with Kernel() as slow, Kernel() as fast:
        slow.check(_ONE_BY_ONE)
        for kernel in (slow, fast):
            kernel.check(f"%load_ext nbkit\n%model {SMOL} --backend {backend} --device cpu --as llm\n{SETUP}")
        yield slow, fast


def structured() -> Iterator[Row]:
    """Each time is of the whole call. All but the last chunk of its prompt is cached, from the round before."""
    cases = [
        ("a schema of ten short fields, token by token", "llm.generate(about, schema=person, temperature=0)", ">= 1.5"),
        ("twenty choices, one by one", "llm.generate(headline, choices=topics)", ">= 3"),
        ("twenty choices that the prompt lists, one by one", "llm.generate(listed, choices=topics)", ">= 3"),
    ]
    for backend, engine in _ENGINES.items():
        with _kernels(backend) as (slow, fast):
            for name, line, target in cases:
                sides = timed(slow, line), timed(fast, line)
                yield ratio(f"Time of {name}, against packed, {engine}", target, *sides, 5, "s")
