"""HTTP to a server: keys, certificates, time-outs, bounded retries, and cancelling by disconnect."""

from __future__ import annotations

import ipaddress
import json
import os
import re
import ssl
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from nbkit.core.config import ModelConfig
from nbkit.core.errors import EngineError, InputError
from nbkit.core.files import user_path
from nbkit.engines.backend import Request
from nbkit.engines.servers.deadline import Deadline
from nbkit.engines.servers.reading import Reader, past_limit
from nbkit.engines.servers.shapes import Shape, checked

DEFAULT_TIMEOUT_S = 300.0
_STREAM_TIMEOUT_S = 1800.0  # a server may send only pings during a long prefill, or in a long queue
_CONNECT_TIMEOUT_S = 10.0
_RETRY_WAITS_S = (0.5, 2.0)
_LONGEST_WAIT_S = 10.0
_REDACTED_CHARS = 100_000
_BUSY = (429, 502, 503, 504)
DONE: dict[str, Any] = {}
"""The event that ends a stream."""
_NAME_THE_KEY = "Put its key in an environment variable, and pass that name as api_key_env (--api-key-env)"


class RefusedError(EngineError):
    """The server answered with an error status, which is the second argument."""

    @property
    def status(self) -> int:
        return int(self.args[1])

    def __str__(self) -> str:
        return str(self.args[0])


class MissingRouteError(RefusedError):
    """The server has no such route."""


class Connection:
    """`root` is the server's address without `/v1`. `api` is where its OpenAI routes are."""

    def __init__(self, url: str, config: ModelConfig, key: str | None = None) -> None:
        parsed = _address(url)
        base = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions").removesuffix("/models")
        self.api = base if parsed.path.strip("/") else f"{base}/v1"
        self.root = self.api.removesuffix("/v1")
        self._origin = parsed.scheme, parsed.host
        self._key = key or _key_from_environment(config.api_key_env, parsed)
        self._timeout_s = config.timeout or DEFAULT_TIMEOUT_S
        self._stream_timeout_s = config.timeout or _STREAM_TIMEOUT_S
        local = _is_local(parsed.host)
        self._no_proxy = bool(self._key) and parsed.scheme == "http" and not local  # it would read the key
        self._client = httpx.Client(
            headers={"Accept-Encoding": "gzip"},
            timeout=httpx.Timeout(self._timeout_s, connect=min(self._timeout_s, _CONNECT_TIMEOUT_S)),
            verify=_tls(config),
            trust_env=not (local or self._no_proxy),
            # A connection for each request, so that cancelling one can cut it.
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def call(
        self, url: str, body: Mapping[str, Any] | None = None, request: Request | None = None, *, shape: Shape = dict
    ) -> Any:
        return checked(self._parsed(self.read(url, body, request), url), shape, url)

    def read(self, url: str, body: Mapping[str, Any] | None = None, request: Request | None = None) -> bytes:
        with self._reply(url, body, request, self._timeout_s) as reader:
            return reader.whole()

    def events(self, url: str, body: Mapping[str, Any], request: Request, shape: Shape) -> Iterator[dict[str, Any]]:
        """The objects of a reply, be it server-sent events, JSON lines or one JSON document."""
        with self._reply(url, body, request, self._stream_timeout_s) as reader:
            for line in reader.lines():
                field, _, value = (part.strip() for part in line.partition(b":"))
                if field == b"error":
                    raise EngineError(f"The server failed ({self._error_text(value)}). Look at its log.")
                payload = value if field == b"data" else line if field.startswith(b"{") else b""
                if payload == b"[DONE]":
                    yield DONE
                    return
                if payload:
                    yield from reader.counted(self._event(payload, shape, url))

    def close(self) -> None:
        self._client.close()

    def _event(self, payload: bytes, shape: Shape, url: str) -> Any:
        event = checked(self._parsed(payload, url), dict, url)
        if isinstance(error := event.get("error"), dict) and type(error.get("status_code")) is int:
            raise self._refusal(url, error["status_code"], payload)  # Lemonade has answered 200 by then
        if event.get("error") or event.get("object") == "error":
            raise EngineError(f"The server failed ({self._error_text(payload)}). Look at its log.")
        return checked(event, shape, url)

    @contextmanager
    def _reply(
        self, url: str, body: Mapping[str, Any] | None, request: Request | None, timeout_s: float
    ) -> Iterator[Reader]:
        """Retries happen here, so only before any of a reply has been used. Redirects are not followed."""
        done = threading.Event()
        if request:
            request.when_done(done.set)
        address = _address(url)
        keyed = self._key and (address.scheme, address.host) == self._origin
        headers = {"Authorization": f"Bearer {self._key}"} if keyed else {}
        method = "GET" if body is None else "POST"
        for wait_s in (*_RETRY_WAITS_S, None):
            deadline = Deadline(timeout_s, request)
            tracing = {"trace": deadline.trace}
            try:
                with deadline, self._client.stream(method, url, json=body, headers=headers, extensions=tracing) as sent:
                    reader = Reader(sent, url, body or {}, deadline)
                    if sent.is_success:
                        yield reader
                        return
                    refusal = self._refusal(url, sent.status_code, reader.head())
            except httpx.HTTPError as error:
                raise EngineError(self._transport_error(error, deadline)) from None
            asked = sent.headers.get("retry-after", "")
            final = wait_s is None or sent.status_code not in _BUSY
            if final or done.wait(min(float(asked), _LONGEST_WAIT_S) if asked.isdecimal() else wait_s):
                raise refusal

    def _transport_error(self, error: httpx.HTTPError, deadline: Deadline) -> str:
        reason = self._redacted(str(error))[:300].rstrip(".")
        unreached = isinstance(error, (httpx.ConnectError, httpx.ConnectTimeout))
        if not unreached and (deadline.expired or isinstance(error, httpx.TimeoutException)):
            seconds = deadline.seconds if deadline.expired else self._timeout_s
            return (
                f"{self.root} sent nothing for {seconds:g} s, or only pings or a trickle, so it timed out. "
                "Check it, or raise timeout."
            )
        if "SSL" in reason or "certificate" in reason.lower():
            return f"TLS with {self.root} failed ({reason}). Check ca_cert, cert and cert_key, and http against https."
        if unreached:
            proxy = " If only a proxy reaches it, use https, so that the proxy cannot read the key." * self._no_proxy
            return f"Nothing answers at {self.root} ({reason}). Start the server, or check the address.{proxy}"
        cure = "Check that it is running" + (", and whether it wants a cert" if self.root.startswith("https") else "")
        return f"The connection to {self.root} broke ({reason}). {cure}."

    def _refusal(self, url: str, status: int, reason: bytes) -> RefusedError:
        if status in (401, 403):
            cure = "Check the key" if self._key else _NAME_THE_KEY
        elif status in _BUSY:
            cure = "It is busy, so try again later"
        else:
            cure = "Look at its log" if status >= 500 else "Check the address, the model and the options"
        kind = MissingRouteError if status in (404, 405, 501) else RefusedError
        return kind(f"{url} answered {status} ({self._error_text(reason)}). {cure}.", status)

    def _parsed(self, data: bytes, url: str) -> Any:
        try:
            return json.loads(data.decode(errors="replace"))
        except RecursionError:
            raise past_limit(url, "JSON that is nested deeper than Python reads") from None
        except ValueError:
            raise EngineError(
                f"{url} sent something that is not JSON ({self._error_text(data)}). Check the address."
            ) from None

    def _error_text(self, data: bytes) -> str:
        text = data.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            message = json.loads(text)
            for key in ("error", "message", "detail"):
                message = message.get(key, message) if isinstance(message, dict) else message
            text = str(message)
        return " ".join(self._redacted(text).split(maxsplit=300)[:300])[:300].rstrip(".") or "no reason given"

    def _redacted(self, text: str) -> str:
        """Hides the key, even where JSON, Python or a URL has escaped it."""
        if not self._key:
            return text
        spellings = (rf"(?:\\{{0,3}}{re.escape(each)}|%{ord(each):02X}|\\u{ord(each):04X})" for each in self._key)
        return re.sub("".join(spellings), "[key]", text[:_REDACTED_CHARS], flags=re.IGNORECASE)


def _address(url: str) -> httpx.URL:
    if "@" in url:  # the message must not show it
        raise InputError("The URL has a password in it. Pass a key by api_key_env instead.")
    try:
        return httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InputError(f"{url} is not a valid URL ({error}). Check the spelling.") from None


def _is_local(host: str) -> bool:
    """Servers print 0.0.0.0 as their address, which means this machine too."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _key_from_environment(variable: str | None, url: httpx.URL) -> str | None:
    """A key goes only where the caller sends it, or else to OpenAI if it is OpenAI's."""
    name = variable or ("OPENAI_API_KEY" if (url.scheme, url.host) == ("https", "api.openai.com") else None)
    key = (name and os.environ.get(name, "").strip()) or None
    if variable and not key:  # not shown, in case it is the key itself
        raise InputError("api_key_env names no environment variable that is set. Pass the name, not the key.")
    if key and not (key.isascii() and key.isprintable()):
        raise InputError("The key in the environment has characters that HTTP cannot carry. Set it again.")
    return key


def _tls(config: ModelConfig) -> ssl.SSLContext | bool:
    if not (config.cert or config.cert_key or config.ca_cert):
        return True
    if config.cert_key and not config.cert:
        raise InputError("cert_key is the key of a certificate. Pass cert as well.")
    try:
        context = ssl.create_default_context(cafile=config.ca_cert and user_path(config.ca_cert))
        if config.cert:
            key = user_path(config.cert_key) if config.cert_key else None
            context.load_cert_chain(user_path(config.cert), key, os.environ.get("NBKIT_CERT_PASSWORD", ""))
    except OSError as error:
        raise InputError(
            f"Cannot read cert, cert_key or ca_cert ({error}). They must be PEM files; "
            "put an encrypted key's password in NBKIT_CERT_PASSWORD."
        ) from None
    return context
