"""Below a limit, ten times the input should cost about ten times the time. Past it, the refusal should be quick."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial

import nbkit
from benchmarks.harness import Row, ratio
from nbkit.core.templates.chat_template import ChatTemplate
from tests.support import capped, floods
from tests.support.http_stand_ins import chunk
from tests.support.reference import SMOL
from tests.support.scripted import saying
from tests.support.templates import templates

CHAT = "chat/completions"
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
SHARED = "reduce(lambda s, _: {'type': 'object', 'properties': {'a': s, 'b': s}}, range(30), {'type': 'null'})"
PAST_LIMITS = {
    "an endless line": f"ask({CHAT!r}, endless(b'a'))",
    "endless pings": f"ask({CHAT!r}, endless(b': ping\\n\\n'))",
    "a compressed bomb for vectors": "ask('embeddings', compressed(1))",
    "a template that loops": f"saying(chat_template={LOOP!r}).llm().generate('hi')",
    "a template's huge string": "saying(chat_template='{{ 10**10 * (1|string) }}').llm().generate('hi')",
    "a schema that shares one dict 2^30 times": f"saying().llm().generate('hi', schema={SHARED})",
}


def seconds(work: Callable[..., object], *args: object) -> float:
    gc.collect()
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def refused(work: Callable[[], object]) -> None:
    try:
        work()
    except nbkit.NbkitError:
        return
    raise RuntimeError("It was not refused.")


def tenfold(name: str, few: int, work: Callable[[int], object]) -> Row:
    sides = partial(seconds, work, 10 * few), partial(seconds, work, few)
    return ratio(f"Time of {name}, {10 * few:,} against {few:,}", "<= 13", *sides, rounds=5, unit="s")


def long_replies() -> Iterator[Row]:
    def read(blocks: list[bytes]) -> None:
        floods.ask(CHAT, [floods.OK, *blocks, floods.END], max_tokens=10**6)

    yield tenfold("a reply's line, by its bytes", 3_000_000, lambda n: read([floods.event({"id": "a" * n})]))
    yield tenfold("a reply, by its tokens", 2000, lambda n: read([floods.event(chunk("a")) * n]))


def long_chats() -> Iterator[Row]:
    def render(template: ChatTemplate, count: int) -> None:
        chat = [{"role": ("user", "assistant")[turn % 2], "content": "word " * 100} for turn in range(count + 1)]
        template.render(chat, True, {})

    for name in ("Qwen-Qwen3-0.6B", "meta-llama-Llama-3.3-70B-Instruct", "openai-gpt-oss-120b"):
        template = ChatTemplate(templates()[name], {"bos_token": "<s>", "eos_token": "</s>"}, lambda _: False)
        yield tenfold(f"{name}'s template, by its messages", 500, partial(render, template))


def large_schemas() -> Iterator[Row]:
    def begin(count: int) -> None:
        properties = {f"field_{n}": {"type": "string"} for n in range(count)}
        llm.generate("hi", schema={"type": "object", "properties": properties, "required": [*properties]}, max_tokens=1)

    with saying().llm() as llm:
        yield tenfold("a schema, by its properties", 50, begin)


def special_tokens() -> Iterator[Row]:
    """A message that overflows the context is tokenized, and not read."""
    with nbkit.load(SMOL, backend="llama_cpp", n_ctx=512) as llm:
        yield tenfold("tokenizing special tokens on llama.cpp", 2300, lambda n: llm.tokenize("a<|im_end|>" * n))
        yield tenfold(
            "a message that spells special tokens", 900, lambda n: refused(lambda: llm.generate("a<|im_end|>" * n))
        )


def refusals() -> Iterator[Row]:
    setup = "from functools import reduce\nfrom benchmarks.growth import *\nfrom tests.support.floods import *"
    timed = {name: f"seconds(refused, lambda: {work})" for name, work in PAST_LIMITS.items()}
    for name, took in capped.outcomes(setup, timed).items():
        yield Row(f"Refusing {name} under a 2 GB cap, s", [float(took)], "<= 5")


MEASURES = [long_replies, long_chats, large_schemas, special_tokens, refusals]
