"""Holding an answer to a pattern, schema or grammar, with llguidance."""

from __future__ import annotations

import copy
import json
import math
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher

from nbkit.core.calls.tool_call import callable_parameters
from nbkit.core.config import GenerationConfig
from nbkit.core.constraints import is_gbnf
from nbkit.core.errors import EngineError, InputError, NbkitError
from nbkit.core.schemas import reading
from nbkit.core.schemas.narrowing import for_grammar
from nbkit.core.templates.chat_format import UNKNOWN_CALLS
from nbkit.decoding.arrays import Array
from nbkit.decoding.call_grammar import call_grammar
from nbkit.decoding.canonical_tokens import CanonicalTokens, Starts
from nbkit.decoding.gbnf import as_lark
from nbkit.decoding.prompts import PromptEncoder

MAX_PROPERTIES = 500
# JSON on one line with fixed spacing, so that a model cannot pad for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# To force tokens, llguidance would call back into Python, where it swallows an interrupt. `CanonicalTokens` does it.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
_LIMITS = llguidance.LLParserLimits(max_items_in_row=100_000, step_max_items=2_000_000, verbose_errors=False)
_SPECIAL = b"\xff"  # llguidance's mark for a token that is not text
_MAX_NESTING = 200
_SURELY_SAFE_CHARS = 4000
_PROBE = """
import sys, threading, llguidance
threading.stack_size(2**20)
threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=(sys.stdin.buffer.read().decode(),)).start()
"""
_FORCED_SPECIAL = re.compile(rb"\xff\[(\d+)\]")
_OUT_OF_ROOM = re.compile("too large|too big|^panic|too many (states|items|expressions)", re.IGNORECASE)
_TOO_LARGE = (
    "The constraint is too large to follow: it is over the limit of about 50,000 parts, or 200,000 fixed characters, "
    "once its references and repeats are written out. Make it smaller."
)
_CURES = {
    "uniqueItems": "Leave it out, and drop repeats from the value; a pydantic set does that.",
    "oneOf": "Use anyOf in its place.",
    "Unknown format": "Leave the format out, or give a pattern in its place; in a class, use str.",
    "must be an object or boolean": reading.EXAMPLE,
    "Unimplemented keys": "Leave that out, and check it in the value.",
}


def compiled(config: GenerationConfig) -> str:
    """The constraint as an llguidance grammar; `choices` need none. A bad one is refused, with its place."""
    name = config.constraint
    if config.choices:
        return ""
    if name == "tool_choice":  # the rest of its grammar depends on the model
        return "".join(_compiled_schema(f"The tool {tool}", each) for tool, each in _callable(config).items())
    if config.schema is not None:
        return _compiled_schema("schema", for_grammar(config.schema))
    try:
        if config.regex is not None:
            source = json.loads(LLMatcher.grammar_from_regex(_check_depth(config.regex)))["grammars"][0]["lark_grammar"]
        else:
            text = _check_depth(str(config.grammar))
            source = as_lark(text) if is_gbnf(text) else text
    except ValueError as error:
        raise InputError(f"{name} cannot be used: {str(error)[:600]}") from None
    return _checked(str(name), source) + _NO_FORCING


def _callable(config: GenerationConfig) -> dict[str, reading.Node]:
    """The parameters of each tool that the reply may call."""
    schemas = callable_parameters(config.tools or (), config.tool_choice)
    return {name: for_grammar(schema) for name, schema in schemas.items()}


def _compiled_schema(name: str, schema: reading.Node) -> str:
    try:
        source = _schema_grammar(_check_width(schema))
    except ValueError as error:
        raise InputError(f"{name} cannot be used: {str(error)[:600]}") from None
    return _checked(name, source, schema)


def _checked(name: str, source: str, schema: reading.Node | None = None) -> str:
    if len(source) > _SURELY_SAFE_CHARS and not _fits_the_stack(source):
        raise InputError(f"{name} has rules or references that nest too deeply: the limit is about 200. Simplify it.")
    reason = LLMatcher.validate_grammar(source).strip()
    if _OUT_OF_ROOM.search(reason.partition("\n")[0]):
        raise InputError(_TOO_LARGE)
    if reason and schema is not None:
        cure = next((f". {cure}" for cause, cure in _CURES.items() if cause in reason), "")
        raise InputError(f"{name} cannot be used at {_place(schema, reason)}: {reason[:600].rstrip('.')}{cure}")
    if reason:
        raise InputError(f"{name} cannot be used: {reason[:600]}")
    return source


class Constraint:
    """One answer's progress through its grammar."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, canonical: CanonicalTokens, source: str) -> None:
        self._ends = tokenizer.eos_tokens
        self._canonical = canonical
        self._matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        self._allowed: Array | None = None
        self._starts: Starts = {}
        self._declined: list[bytes] = []
        self._forced: list[int] = []
        self._sole: int | None = None
        self._ahead: tuple[int, Constraint] | None = None  # the token that is expected next, and the state after it
        self._size = tokenizer.vocab_size
        self._matcher.compute_bitmask()
        if _OUT_OF_ROOM.search(self._error()):
            raise InputError(_TOO_LARGE)
        if self._matcher.is_error():
            raise InputError(
                f"No answer of this model can meet the constraint ({self._error()}). Check that it can end."
            )

    def bias(self) -> Array:
        """0 for the tokens that may come next, and -inf for the rest."""
        return np.where(self._mask(), np.float32(0), np.float32(-math.inf))

    def sole_token(self) -> int | None:
        """The next token, if no other is allowed."""
        self._mask()
        return self._sole

    def ahead(self, most: int, *, guesses: bool) -> list[int]:
        """Up to `most` tokens that must come next. With `guesses`, also any with which most of the allowed texts begin.

        A guess may be wrong even where the text is fixed, since a longer token can hold that text and more.
        """
        tokens, state = list[int](), self
        with suppress(NbkitError):  # it is raised again if the answer gets that far
            while len(tokens) < most and (found := state.look_ahead(guesses=guesses)):
                token, state = found
                tokens.append(token)
        return tokens

    def look_ahead(self, *, guesses: bool) -> tuple[int, Constraint] | None:
        """The expected token and the state after it, which `advance` takes over so that no mask is computed twice."""
        if (token := self.sole_token()) is None and guesses:
            counts = Counter(token for tokens in self._starts.values() for token in tokens)
            token = next((token for token, count in counts.most_common(1) if 2 * count > len(self._starts)), None)
        if token is None or token in self._ends:
            return None
        if self._ahead is None and (following := self.fork()).advance(token):
            self._ahead = token, following
        return self._ahead

    def _mask(self) -> Array:
        if self._allowed is not None:
            return self._allowed
        if special := _FORCED_SPECIAL.match(self._matcher.compute_ff_bytes()):  # which no mask would have
            allowed, self._starts = np.arange(self._size) == int(special[1]), {}
        else:
            allowed = self._canonical.allowed(self._matcher)
            self._starts = self._canonical.narrow(self._matcher, allowed, self._declined)
        if _OUT_OF_ROOM.search(self._error()):
            raise InputError(_TOO_LARGE)
        if self._matcher.is_error():
            raise EngineError(f"The constraint cannot go on ({self._error()}). Make it simpler.")
        self._allowed = allowed
        count, shared = np.count_nonzero(allowed), set.intersection(*self._starts.values() or [set()])
        no_choice = count == 1 or count == np.count_nonzero(allowed[self._ends])
        self._forced = np.flatnonzero(allowed).tolist() if no_choice else list(shared)
        self._sole = self._forced[0] if count == 1 else None
        return allowed

    def forces(self, token: int) -> bool:
        """Whether, at the last `bias`, the grammar allowed no other text."""
        return token in self._forced

    def allows(self, tokens: list[int]) -> bool:
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def fork(self) -> Constraint:
        """Another that goes on from here, and leaves this one as it is."""
        other = copy.copy(self)
        vars(other).update(_matcher=self._matcher.deep_copy(), _ahead=None)
        return other

    def finished(self) -> bool:
        """Whether nothing more may follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def advance(self, token: int) -> bool:
        if token in self._ends:
            return self._matcher.is_accepting()
        if self._ahead and self._ahead[0] == token:
            vars(self).update(vars(self._ahead[1]))
            return True
        allowed = self._mask()
        self._allowed, self._ahead, self._declined = None, None, self._canonical.declined(self._starts, token)
        taken = self._matcher.try_consume_tokens([token]) == 1
        if not taken and allowed[token]:  # its lexer has run out of states
            raise InputError(_TOO_LARGE)
        return taken

    def _error(self) -> str:
        return self._matcher.get_error().partition("\n")[0][:300]


class Grammars:
    """Makes constraints for one model. Its tokens are indexed when the first is made."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._tokens = cache(partial(_tokens, encoder))

    def constraint(self, config: GenerationConfig, space: str = "") -> Constraint:
        """`space` must come before the answer."""
        source, ends = compiled(config), self._encoder.end_ids(config)
        if config.constraint == "tool_choice":
            source = self._call_source(config, ends)
        return Constraint(*self._tokens(ends), _after(space, source) if space else source)

    def _call_source(self, config: GenerationConfig, ends: frozenset[int]) -> str:
        if (known := self._encoder.call_format(config)) is None:
            raise InputError(f"{UNKNOWN_CALLS} Leave out tool_choice.")
        try:
            source = call_grammar(known, _callable(config), self._encoder.marker_pieces, ends, _JSON_LAYOUT)
        except ValueError as error:
            raise InputError(f"tool_choice cannot be used: {error}. Simplify the tool, or leave it out.") from None
        return _checked("tool_choice", source) + _NO_FORCING


def _tokens(encoder: PromptEncoder, end_ids: frozenset[int]) -> tuple[llguidance.LLTokenizer, CanonicalTokens]:
    vocabulary = encoder.vocabulary
    if not (ends := sorted(end_ids)):
        raise InputError("This model has no end token, so a constrained answer could never end.")
    special = vocabulary.special_ids().union(ends)
    pieces = [vocabulary.piece(token) for token in range(vocabulary.size)]
    pieces = [b"" if piece.startswith(_SPECIAL) else piece for piece in pieces]
    # What a TokenizerWrapper has, without its call of the tokenizer under a bare `except`.
    described: Any = SimpleNamespace(
        is_tokenizer_wrapper=True,
        eos_token_id=ends[0],
        bos_token_id=None,
        tokens=pieces,
        special_token_ids=list(special),
    )
    texts = [b"" if token in special else piece for token, piece in enumerate(pieces)]
    return llguidance.LLTokenizer(described, eos_token=ends), CanonicalTokens(texts, encoder.data_ids)


def _after(text: str, source: str) -> str:
    first, *rest = json.loads(source)["grammars"] if source.startswith("{") else [{"lark_grammar": source}]
    outer = {"lark_grammar": f"start: {json.dumps(text)} @answer{_NO_FORCING}"}
    return json.dumps({"grammars": [outer, {**first, "name": "answer"}, *rest]})


def _schema_grammar(schema: reading.Node) -> str:
    options = schema.get("x-guidance")
    laid_out = {**schema, "x-guidance": {**(options if isinstance(options, dict) else {}), **_JSON_LAYOUT}}
    return json.dumps(
        {"grammars": [{"lark_grammar": f"start: @json{_NO_FORCING}"}, {"name": "json", "json_schema": laid_out}]}
    )


def _check_width(schema: reading.Node) -> reading.Node:
    for path, node in reading.nodes(schema):
        if isinstance(named := node.get("properties"), dict) and len(named) > MAX_PROPERTIES:
            raise ValueError(
                f"the object at {path} has {len(named):,} properties, and the limit is {MAX_PROPERTIES:,}. "
                "Group them in smaller objects, or ask for fewer."
            )
    return schema


@lru_cache(maxsize=32)
def _fits_the_stack(source: str) -> bool:
    """A long chain of references overflows llguidance's stack, so a child with a small stack tries it first."""
    command = [sys.executable, "-c", _PROBE]  # in its own session, so that an interrupt is not taken for a crash
    child = subprocess.run(command, input=source.encode(), capture_output=True, check=False, start_new_session=True)
    return child.returncode == 0


def _check_depth(text: str) -> str:
    """llguidance's parsers recurse, and a stack overflow would take the kernel."""
    depth = 0
    for bracket in re.findall(r"\\.|[()]", text):
        depth = max(0, depth + {"(": 1, ")": -1}.get(bracket, 0))
        if depth > _MAX_NESTING:
            raise ValueError(f"its brackets are nested too deeply; the limit is {_MAX_NESTING}.")
    return text


def _place(schema: Any, message: str, path: str = "#") -> str:
    """The innermost part of a schema that fails in the same way by itself."""
    for step, part in reading.parts(schema):
        reason = LLMatcher.validate_grammar(_schema_grammar(part)).partition("\n")[0]
        if reason and reason == message.partition("\n")[0]:
            return _place(part, message, f"{path}/{step}")
    return path
