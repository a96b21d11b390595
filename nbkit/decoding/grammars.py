"""Holding an answer to a pattern, schema or grammar, with llguidance."""

from __future__ import annotations

import json
import math
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from nbkit.core.config import GenerationConfig
from nbkit.core.constraints import is_gbnf
from nbkit.core.errors import EngineError, InputError
from nbkit.decoding.arrays import Array
from nbkit.decoding.engine import Vocabulary

# JSON on one line with fixed spacing, so that a model cannot pad for ever.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPECIAL = b"\xff"  # llguidance's mark for a token that is not text
_BIASES = np.array([[0 if byte >> bit & 1 else -math.inf for bit in range(8)] for byte in range(256)], np.float32)
_MAX_NESTING = 200
_SURELY_SAFE_CHARS = 4000
_PROBE = """
import sys, threading, llguidance
threading.stack_size(2**20)
threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=(sys.stdin.buffer.read().decode(),)).start()
"""
_COMBINING = {"anyOf", "oneOf", "$ref", "minProperties"}
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")


def compiled(config: GenerationConfig) -> str:
    """The constraint as an llguidance grammar. One that is bad or unsupported is refused, with its place."""
    name = config.constraint
    try:
        if config.schema is not None:
            source = _schema_grammar(_closed(config.schema))
        elif config.choices is not None:
            source = llguidance.grammar_from("choice", json.dumps(config.choices))
        elif config.regex is not None:
            source = LLMatcher.grammar_from_regex(_shallow(config.regex))
        else:
            text = _shallow(str(config.grammar))
            source = LLMatcher.grammar_from_lark(gbnf_to_lark(_renamed_start(text)) if is_gbnf(text) else text)
    except Exception as error:  # the GBNF reader has no error type of its own
        raise InputError(f"{name} cannot be used: {str(error)[:600]}") from None
    if len(source) > _SURELY_SAFE_CHARS and not _survives(source):
        raise InputError(f"{name} has rules or references that nest too deeply: the limit is about 200. Simplify it.")
    failed, messages = LLMatcher.validate_grammar_with_warnings(source)
    if failed:
        place = f" at {_place(config.schema, messages[0])}" if config.schema is not None else ""
        place += " (shown as the Lark that it becomes)" if config.grammar and is_gbnf(str(config.grammar)) else ""
        raise InputError(f"{name} cannot be used{place}: {messages[0].strip()[:600]}")
    return source


class Constraint:
    """One answer's progress through its grammar."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, source: str) -> None:
        self._tokenizer = tokenizer
        self._matcher = LLMatcher(tokenizer, source, log_level=0)
        self._only: int | None = None
        self._fixed = b""
        self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:300]
            raise InputError(f"No answer of this model can meet the constraint ({reason}). Check that it can end.")

    def bias(self) -> Array:
        """0 for the tokens that may come next, and -inf for the rest."""
        self._fixed = self._matcher.compute_ff_bytes()
        mask = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:300]
            raise EngineError(f"The constraint cannot go on ({reason}). Make it simpler.")
        bias = _BIASES.take(mask, axis=0).reshape(-1)[: self._tokenizer.vocab_size]
        self._only = int(bias.argmax()) if np.count_nonzero(mask) == 1 and int(mask.max()).bit_count() == 1 else None
        return bias

    def forces(self, token: int, piece: bytes) -> bool:
        """Whether, at the last `bias`, the grammar left the model no say in this text."""
        return token == self._only or bool(piece and self._fixed.startswith(piece))

    def finished(self) -> bool:
        """Whether nothing more may follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def advance(self, token: int) -> bool:
        if token in self._tokenizer.eos_tokens:
            return self._matcher.is_accepting()
        return self._matcher.try_consume_tokens([token]) == 1


class Grammars:
    """Makes constraints for one vocabulary. `encode` tokenizes text as the middle of a longer one."""

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]], end_ids: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._end_ids = end_ids
        self._encode = encode

    def constraint(self, config: GenerationConfig) -> Constraint:
        source = compiled(config)
        return Constraint(self._tokenizer, source)

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        vocabulary, encode = self._vocabulary, self._encode
        if not (ends := sorted(self._end_ids)):
            raise InputError("This model has no end token, so a constrained answer could never end.")
        special = vocabulary.special_ids() | self._end_ids
        pieces = [vocabulary.piece(token) for token in range(vocabulary.size)]

        class Described:
            eos_token_id, bos_token_id = ends[0], None
            tokens = [  # noqa: RUF012
                b"" if piece.startswith(_SPECIAL) else _SPECIAL + piece if token in special else piece
                for token, piece in enumerate(pieces)
            ]

            def __call__(self, text: str) -> list[int]:
                """In two halves, if the text spells a special token."""
                if not isinstance(text, str):
                    raise TypeError  # llguidance tries bytes first, to find out which it should pass
                ids, middle = encode(text), len(text) // 2
                return ids if special.isdisjoint(ids) or not middle else self(text[:middle]) + self(text[middle:])

        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(Described()), eos_token=ends)


def _schema_grammar(schema: Any) -> str:
    return LLMatcher.grammar_from_json_schema(dict(schema), overrides=_JSON_LAYOUT)


@lru_cache(maxsize=32)
def _survives(source: str) -> bool:
    """A long chain of references overflows llguidance's stack, so a child with a small stack tries it first."""
    child = subprocess.run([sys.executable, "-c", _PROBE], input=source.encode(), capture_output=True, check=False)
    return child.returncode == 0


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others, unless it asks: a small model invents them for ever."""
    copy = json.loads(json.dumps(schema))
    nodes = [copy]
    for node in nodes:
        nodes += [part for _, part in _parts(node)]
    # Where several schemas describe one object, closing each could leave nothing that is valid.
    if not any("allOf" in node or ("properties" in node and node.keys() & _COMBINING) for node in nodes):
        for node in nodes:
            named, required = node.get("properties"), node.get("required", [])
            if isinstance(named, dict) and isinstance(required, list) and all(str(name) in named for name in required):
                node.setdefault("additionalProperties", False)
    return copy


def _renamed_start(gbnf: str) -> str:
    """In Lark, `root` becomes `start`, so a GBNF rule of that name must give way."""
    parts = r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#.*|[\w-]+'
    return re.sub(parts, lambda part: "start-rule" if part[0] == "start" else part[0], gbnf)


def _shallow(text: str) -> str:
    """llguidance's parsers recurse, and a stack overflow would take the kernel."""
    depth = 0
    for bracket in re.findall(r"\\.|[()]", text):
        depth = max(0, depth + {"(": 1, ")": -1}.get(bracket, 0))
        if depth > _MAX_NESTING:
            raise ValueError(f"its brackets are nested too deeply; the limit is {_MAX_NESTING}.")
    return text


def _place(schema: Any, message: str, path: str = "#") -> str:
    """The innermost part of a schema that fails in the same way by itself."""
    for step, part in _parts(schema):
        reason = LLMatcher.validate_grammar(_schema_grammar(part)).partition("\n")[0]
        if reason and reason == message.partition("\n")[0]:
            return _place(part, message, f"{path}/{step}")
    return path


def _parts(schema: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, Mapping):
            found = [(f"{key}/{name}", part) for name, part in value.items()]
        elif key in _SUBSCHEMAS and isinstance(value, list):
            found = [(f"{key}/{index}", part) for index, part in enumerate(value)]
        else:
            found = [(key, value)] if key in _SUBSCHEMAS else []
        yield from ((step, part) for step, part in found if isinstance(part, Mapping))
