"""Reading a server's reply within limits on its size, which grow with what was asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import httpx

from nbkit.core.errors import EngineError
from nbkit.core.machine import size_text
from nbkit.engines.servers.deadline import Deadline

MAX_BYTES = 32_000_000
MAX_PINGS = 10_000
_VECTOR_BYTES = 256_000  # 8,192 numbers, indented
_TOKEN_BYTES = 1000
_ALTERNATIVE_BYTES = 300
_BYTES_PER_CHARACTER = 50  # a tokenizer's reply may have an id and a piece for each byte
_BYTES_PER_VALUE = 8  # parsed, even an empty list takes 64
_LINES_PER_EVENT = 4  # its name, its id, its data and a blank
_BLOCK_BYTES = 2**16
_PROGRESS_BYTES = 10**6
_ENCODINGS = ("identity", "gzip", "deflate")  # these grow a thousandfold at most, and others without bound
_TOKEN_FIELDS = ("content", "text", "response", "thinking", "reasoning", "reasoning_content", "tokens", "tool_calls")


def past_limit(url: str, what: str) -> EngineError:
    return EngineError(f"{url} sent {what}, which is the limit for this request. Check the address, and the server.")


class Reader:
    """Reads the reply to a request with this `body`."""

    def __init__(self, response: httpx.Response, url: str, body: Mapping[str, Any], deadline: Deadline) -> None:
        self._response, self._url, self._deadline = response, url, deadline
        self._tokens = _count(body, "max_tokens", "n_predict") or _count(body.get("options") or {}, "num_predict")
        self._max_bytes = MAX_BYTES + _asked_bytes(body, self._tokens)
        self._events_left = self._tokens + MAX_PINGS
        self._lines_left = _LINES_PER_EVENT * MAX_PINGS

    def whole(self) -> bytes:
        return self._parsable(b"".join(self._blocks()), self._max_bytes)

    def head(self) -> bytes:
        """The start of the reply, which is enough for an error's message."""
        data = bytearray()
        for block in self._blocks():
            data += block
            if len(data) > _PROGRESS_BYTES:
                break
        return bytes(data)

    def lines(self) -> Iterator[bytes]:
        """An indented JSON document counts as one line. httpx's `iter_lines` would split JSON at a raw U+2028."""
        pending, indented = bytearray(), False
        most = min(self._max_bytes, 2 * MAX_BYTES)  # max_tokens may stand for "no limit"
        for block in self._blocks():
            *ended, rest = [block] if indented else block.split(b"\n")
            for part in ended:
                pending += part + b"\n"
                if not (indented := indented or pending.strip() == b"{"):
                    self._lines_left -= 1
                    if self._lines_left < 0:
                        raise past_limit(self._url, f"over {MAX_PINGS:,} pings or empty events")
                    yield self._parsable(bytes(pending), most)
                    pending.clear()
            pending += rest
            if len(pending) > most:
                raise past_limit(self._url, f"a line of over {size_text(most)}")
        yield self._parsable(bytes(pending), most)

    def counted(self, event: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields the event. Only a token restarts the deadline, which is paused while the caller handles it."""
        if not _has_token(event):
            yield event
            return
        self._events_left -= 1
        self._lines_left += _LINES_PER_EVENT
        if self._events_left < 0:
            raise past_limit(self._url, f"over {MAX_PINGS:,} more tokens than were asked for")
        self._deadline.pause()
        yield event
        self._deadline.restart()

    def _blocks(self) -> Iterator[bytes]:
        encoding = self._response.headers.get("content-encoding", "").strip().lower() or "identity"
        if encoding not in _ENCODINGS:
            raise EngineError(
                f"{self._url} compressed its reply in a way that was not asked for. Check any proxy before the server."
            )
        size = 0
        for data in self._response.iter_bytes():
            if (size + len(data)) // _PROGRESS_BYTES > size // _PROGRESS_BYTES:
                self._deadline.restart()
            if (size := size + len(data)) > self._max_bytes:
                raise past_limit(self._url, f"over {size_text(self._max_bytes)}")
            yield from (data[at : at + _BLOCK_BYTES] for at in range(0, len(data), _BLOCK_BYTES))
        if self._deadline.expired:  # being cut off looks like the reply's end
            raise httpx.ReadTimeout("timed out")

    def _parsable(self, data: bytes, most_bytes: int) -> bytes:
        most = most_bytes // _BYTES_PER_VALUE
        if len(data) > most and sum(map(data.count, b",[{")) > most:
            raise past_limit(self._url, f"over {most:,} JSON values")
        return data


def _count(fields: Mapping[str, Any], *names: str) -> int:
    return max((value for name in names if isinstance(value := fields.get(name), int) and value > 0), default=0)


def _asked_bytes(body: Mapping[str, Any], tokens: int) -> int:
    """Room for the vectors, tokens and alternatives that a request asks for, and for its text as tokens."""
    sizes = {name: len(value) for name, value in body.items() if isinstance(value, (str, list, tuple))}
    tokens += sizes.get("prompt", 0) if "prompt_logprobs" in body else 0
    alternatives = _count(body, "top_logprobs", "logprobs", "n_probs", "prompt_logprobs")
    vectors = 1 if isinstance(body.get("input"), str) else sizes.get("input", 0)
    per_token = _TOKEN_BYTES + alternatives * _ALTERNATIVE_BYTES
    return tokens * per_token + vectors * _VECTOR_BYTES + sum(sizes.values()) * _BYTES_PER_CHARACTER


def _has_token(event: dict[str, Any]) -> bool:
    choices = event.get("choices")
    outer = choices[0] if choices and isinstance(choices, list) and isinstance(choices[0], dict) else event
    parts = outer, *map(outer.get, ("delta", "message", "logprobs"))
    return any(any(map(part.get, _TOKEN_FIELDS)) for part in parts if isinstance(part, dict))
