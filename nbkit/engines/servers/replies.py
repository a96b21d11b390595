"""From a server's streamed chunks to steps, whichever of the usual shapes its logprobs have."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from nbkit.core.call_format import CallFormat
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import EngineError
from nbkit.core.machine import size_text
from nbkit.core.thinking import THINK_TAGS, ReplyFormat
from nbkit.core.tokens import Alternative, StopReason
from nbkit.decoding.detokenizer import Step
from nbkit.engines.backend import Report
from nbkit.engines.servers.raw_logprobs import NOT_LOGPROBS, are_logprobs
from nbkit.engines.servers.reading import MAX_BYTES, past_limit

_MINUS_INFINITY = -9999.0  # what servers send for -inf
_NO_LOGPROBS = "This server sent no logprobs, so the text is not tinted."
_SOME_LOGPROBS = (
    "This server sent no logprobs for some tokens, as happens under speculative decoding (a draft model), "
    "so those are not tinted."
)

_UNSCORED_CALLS = "This server parses tool calls, so their text is nbkit's, with probabilities only where it sent some."

_TOKEN = {"token?": str, "bytes?": [int], "logprob?": float}
_LOGPROB = (float, type(None))
LISTED = [{**_TOKEN, "top_logprobs?": [_TOKEN]}]
LOGPROBS = {
    "content?": LISTED,
    "tokens?": [str],
    "token_logprobs?": [_LOGPROB],
    "top_logprobs?": [({str: _LOGPROB}, type(None))],
}
TIMINGS = {"cache_n?": int, "prompt_ms?": float, "predicted_n?": int, "predicted_ms?": float}


def listed_step(entry: Mapping[str, Any], n_top: int, id_key: str = "") -> Step:
    """From the chat shape: `{token, bytes, logprob, top_logprobs: [...]}`. Only known servers' ids are used."""
    top = [
        Alternative(other.get(id_key), _piece(other).decode(errors="backslashreplace"), logprob)
        for other in entry.get("top_logprobs") or []
        if (logprob := logprob_of(other.get("logprob"))) is not None
    ]
    return ranked(Step(id=entry.get(id_key), piece=_piece(entry), logprob=logprob_of(entry.get("logprob"))), top, n_top)


def steps_in(logprobs: Mapping[str, Any] | None, n_top: int) -> list[Step]:
    if not logprobs:
        return []
    if "tokens" not in logprobs:
        return [listed_step(entry, n_top) for entry in logprobs.get("content") or []]
    # The completions shape: parallel lists, with the alternatives keyed by their text.
    tokens = logprobs["tokens"] or []
    columns = [logprobs.get(name) or [None] * len(tokens) for name in ("token_logprobs", "top_logprobs")]
    steps = []
    for token, logprob, sent in zip(tokens, *columns, strict=False):
        values = {text: logprob_of(value) for text, value in (sent or {}).items()}
        top = [Alternative(None, text, value) for text, value in values.items() if value is not None]
        steps.append(ranked(Step(piece=_bytes(token), logprob=logprob_of(logprob)), top, n_top))
    return steps


def ranked(step: Step, top: list[Alternative], n_top: int) -> Step:
    """A rank is known only if the token is among the alternatives. Some servers add it after them."""
    top = sorted(top, key=lambda other: -other.logprob)[: max(n_top, 1)]
    likelier = sum(step.logprob is not None and other.logprob > step.logprob for other in top)
    known = step.logprob is not None and likelier < len(top)
    return replace(step, top=top[:n_top], rank=step.rank or (likelier + 1 if known else None))


def text_in(steps: list[Step]) -> str:
    return b"".join(step.piece for step in steps).decode(errors="replace")


def logprob_of(value: float | None) -> float | None:
    return None if value is None else -math.inf if value <= _MINUS_INFINITY else float(value)


class Reply:
    """Aligns a reply's text with its logprobs. Where they differ, the text wins."""

    def __init__(self, config: GenerationConfig, n_ctx: int | None, known: ReplyFormat | None = None) -> None:
        self.format = known
        """`None` where the server applies a template that cannot be seen."""
        self.max_tokens = config.max_tokens
        self.begun = False
        self.has_text = False
        self.has_logprobs = False
        self.without_logprobs: str | None = None
        """Why none are shown, if so."""
        self.why_missing: str | None = None
        """Why the server leaves some out, if that is known."""
        self._calls: CallFormat | None = None
        self._noted = False
        self._has_steps = False
        self._chunked = False
        self._has_ranks = False
        self._config = config
        self._texts: list[str] = []
        self._n_ctx = n_ctx
        self._count = 0
        self._size = 0
        self._thinking = False
        self._pending: Step | None = None  # it has no text, so it may be the end token

    def add(self, text: str, steps: list[Step], thinking: str = "", *, ended: bool = False) -> Iterator[Step | Report]:
        """`ended` is whether this chunk also says that the model chose to stop."""
        self._size += len(text) + len(thinking)
        if self._size > MAX_BYTES:
            raise past_limit("The server", f"an answer of over {size_text(MAX_BYTES)}")
        steps = [self._without_false_logprobs(step) for step in steps]
        self._has_steps |= bool(steps)
        self.has_logprobs |= any(step.logprob is not None for step in steps)
        # Thinking that a server splits off may have no logprobs, though its answer does.
        lacking = text and (not steps or steps[-1].logprob is None)
        if (lacking or (thinking and self.without_logprobs)) and not self._noted:
            self._noted = True
            usual = _SOME_LOGPROBS if self.has_logprobs else _NO_LOGPROBS
            yield Report(note=self.without_logprobs or self.why_missing or usual, chunked=not self._has_steps)
        self.begun |= bool(text or thinking or steps)
        self.has_text |= bool(text)
        self._texts.append(text)
        if thinking:  # a server that splits the thinking off has dropped its tags
            if self.format is not THINK_TAGS:
                self.format = THINK_TAGS
                yield Report(reply_format=replace(THINK_TAGS, calls=self._calls))
            opening, closing = "" if self._thinking else "<think>", "</think>" if text else ""
            text, self._thinking = opening + thinking + closing + text, not text
        elif text and self._thinking:
            text, self._thinking = f"</think>{text}", False
        data = _bytes(text)
        if not steps:
            steps = [Step(piece=data)] if data else []
        elif ended and b"".join(step.piece for step in steps[:-1]) == data:
            steps = [*steps[:-1], replace(steps[-1], piece=b"")]
        elif b"".join(step.piece for step in steps) != data:
            steps = [*(replace(step, piece=b"") for step in steps[:-1]), replace(steps[-1], piece=data)]
        for step in steps:
            yield from self._flush()
            self._pending = step
            if step.piece:
                yield from self._flush()

    def with_calls(self, known: CallFormat) -> Report:
        """Say how the text has its calls, where the server's template does not."""
        self._calls = known
        return Report(reply_format=replace(self.format or ReplyFormat(), calls=known))

    def add_calls(self, texts: list[str], steps: list[Step]) -> Iterator[Step | Report]:
        """Text that stands for calls which the server parsed. Only tokens that spell a part of it are its own."""
        for text in texts:
            own = steps if text_in(steps) == text else []
            if not (own or self._chunked):
                self._noted = self._chunked = True
                yield Report(note=self.without_logprobs or _UNSCORED_CALLS, chunked=True)
            yield from self.add(text, own)

    def end(self, finish: str | None, generated: int | None, facts: Report) -> Iterator[Step | Report]:
        """`generated` is the server's count of tokens, with the end token."""
        if finish in (None, "abort", "error"):
            raise EngineError("The server stopped before the answer ended. Check that it is running, and its log.")
        thought, closed, _ = "".join(self._texts).partition("\n</think>\n")
        if self.format is None and closed and "<think>" not in thought:  # so the prompt had opened it
            yield Report(reply_format=replace(THINK_TAGS, begins="thought", calls=self._calls))
        if finish not in ("stop", "length") and not (finish == "tool_calls" and self._config.tools):
            yield Report(note=f"The server ended the answer for a reason of its own: {finish[:100]}.")
        if finish != "length":
            self._check_constraint()
            count = (
                max(0 if self._chunked else self._count, generated - 1)
                if generated and (self._chunked or not self._has_steps)
                else None
            )
            yield replace(facts, stop_reason=StopReason.EOS, end_token=self._pending, generated_tokens=count)
            return
        yield from self._flush()
        if self._calls and not any(self._texts) and not self._thinking:
            yield Report(note="There is no text, as a server may hold back the start of a tool call. Raise max_tokens.")
        facts = replace(facts, stop_reason=StopReason.LENGTH, generated_tokens=generated)
        if generated and generated < self._config.max_tokens:
            if self._n_ctx and (facts.prompt_tokens or 0) + generated >= self._n_ctx - 1:
                facts = replace(facts, stop_reason=StopReason.CONTEXT)
            else:
                yield Report(note=f"The server stopped at {generated} tokens, which is a limit of its own.")
        yield facts

    def _without_false_logprobs(self, step: Step) -> Step:
        if not are_logprobs(step):
            self.without_logprobs = NOT_LOGPROBS
        # In a reply that is not streamed, llama-server fills in 0, and no alternatives, for a drafted token.
        made_up = self._has_ranks and step.logprob == 0 and step.rank is None
        self._has_ranks |= step.rank is not None
        return Step(piece=step.piece, id=step.id) if made_up or self.without_logprobs else step

    def _check_constraint(self) -> None:
        """A server that ignores a constraint still answers 200."""
        config, text = self._config, "".join(self._texts)
        if self._thinking:  # the answer never began, which the result says
            return
        kept = not config.choices or text in config.choices
        try:
            json.loads(text if config.schema is not None else "0")
        except (ValueError, RecursionError):
            kept = False
        if not kept:
            raise EngineError(f"The server did not keep to the {config.constraint}. Use an in-process backend.")

    def _flush(self) -> Iterator[Step]:
        if self._pending is not None:
            step, self._pending = self._pending, None
            self._count += 1
            yield step


def speed(tokens: int | None, seconds: float | None) -> float | None:
    """Servers start their decode clock at the first token."""
    return (tokens - 1) / seconds if tokens and tokens > 1 and seconds else None


def timings_report(timings: Mapping[str, Any], prompt_tokens: int | None) -> Report:
    """From llama.cpp's `timings`, which other servers pass on."""
    prompt_ms, decode_ms = timings.get("prompt_ms"), timings.get("predicted_ms")
    return Report(
        prompt_tokens=prompt_tokens,
        cached_tokens=timings.get("cache_n"),
        prompt_time_s=prompt_ms and prompt_ms / 1000,
        decoding_speed=speed(timings.get("predicted_n"), decode_ms and decode_ms / 1000),
    )


def _piece(entry: Mapping[str, Any]) -> bytes:
    listed = entry.get("bytes")
    return bytes(byte % 256 for byte in listed) if listed else _bytes(entry.get("token") or "")


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")
