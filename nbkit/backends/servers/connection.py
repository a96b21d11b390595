"""HTTP to a server: keys, certificates, time-outs, bounded retries, and cancelling by disconnect."""

from __future__ import annotations

import json
import os
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from nbkit.backends.base import Request
from nbkit.backends.servers.shapes import Shape, checked
from nbkit.core.config import ModelConfig
from nbkit.core.errors import EngineError, InputError
from nbkit.core.files import user_path

DEFAULT_TIMEOUT_S = 300.0
_CONNECT_TIMEOUT_S = 10.0
_RETRY_WAITS_S = (0.5, 2.0)
_LONGEST_WAIT_S = 10.0
_BUSY = (429, 502, 503, 504)
DONE: dict[str, Any] = {}
"""The event that ends a stream."""
_NAME_THE_KEY = "Put its key in an environment variable, and pass that name as api_key_env (--api-key-env)"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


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
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InputError(f"{url} is not a valid URL ({error}). Check the spelling.") from None
        base = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions").removesuffix("/models")
        self.api = base if parsed.path.strip("/") else f"{base}/v1"
        self.root = self.api.removesuffix("/v1")
        local = parsed.host in _LOOPBACK
        self._key = key or _key_from_environment(config.api_key_env, parsed)
        self._timeout_s = config.timeout or DEFAULT_TIMEOUT_S
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(self._timeout_s, connect=min(self._timeout_s, _CONNECT_TIMEOUT_S)),
            verify=_tls(config),
            trust_env=not local,  # no proxy for this machine
            # A connection for each request, so that cancelling one can cut it.
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def call(
        self, url: str, body: Mapping[str, Any] | None = None, request: Request | None = None, *, shape: Shape = dict
    ) -> Any:
        with self._response(url, body, request) as response:
            return checked(self._parsed(response.read(), url), shape, url)

    def text(self, url: str) -> str:
        with self._response(url, None, None) as response:
            return response.read().decode(errors="replace")

    def events(self, url: str, body: Mapping[str, Any], request: Request, shape: Shape) -> Iterator[dict[str, Any]]:
        """The objects of a reply, be it server-sent events, JSON lines or one JSON document."""
        with self._response(url, body, request) as response:
            pending = b""
            # Split by hand: httpx would also split at U+2028, which may stand raw in a JSON string.
            for data in response.iter_bytes():
                *lines, pending = (pending + data).split(b"\n")
                for index, line in enumerate(lines):
                    if line.strip() == b"{":  # an indented document
                        pending = b"\n".join([*lines[index:], pending])
                        break
                    if line.split() == [b"data:", b"[DONE]"] or line.strip() == b"data:[DONE]":
                        yield DONE
                        return
                    yield from self._event(line, shape, url)
            yield from self._event(pending, shape, url)

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _event(self, line: bytes, shape: Shape, url: str) -> Iterator[dict[str, Any]]:
        field, _, value = line.strip().partition(b":")
        if field == b"error":
            raise EngineError(f"The server failed ({self._complaint(value)}). Look at its log.")
        payload = value.strip() if field == b"data" else line if field.startswith(b"{") else b""
        if payload and payload != b"[DONE]":
            event = checked(self._parsed(payload, url), dict, url)
            if event.get("error") or event.get("object") == "error":
                raise EngineError(f"The server failed ({self._complaint(payload)}). Look at its log.")
            yield checked(event, shape, url)

    @contextmanager
    def _response(self, url: str, body: Mapping[str, Any] | None, request: Request | None) -> Iterator[httpx.Response]:
        """Retries happen here, so only before any of a reply has been used."""
        done = threading.Event()
        if request:
            request.when_done(done.set)
        extensions = {"trace": _disconnecting(request)} if request else {}
        try:
            for wait_s in (*_RETRY_WAITS_S, None):
                with self._client.stream(
                    "GET" if body is None else "POST", url, json=body, extensions=extensions
                ) as response:
                    if response.is_success:
                        yield response
                        return
                    refusal = self._refusal(response)
                asked = response.headers.get("retry-after", "")
                if wait_s is None or response.status_code not in _BUSY:
                    raise refusal
                if done.wait(min(float(asked), _LONGEST_WAIT_S) if asked.isdecimal() else wait_s):
                    raise refusal
        except httpx.HTTPError as error:
            raise EngineError(self._explained(error)) from None

    def _explained(self, error: httpx.HTTPError) -> str:
        reason = self._redacted(str(error)).rstrip(".")
        if "SSL" in reason or "certificate" in reason.lower():
            return f"TLS with {self.root} failed ({reason}). Check ca_cert, cert and cert_key, and http against https."
        if isinstance(error, (httpx.ConnectError, httpx.ConnectTimeout)):
            return f"Nothing answers at {self.root} ({reason}). Start the server, or check the address."
        if isinstance(error, httpx.TimeoutException):
            return f"{self.root} sent nothing for {self._timeout_s:g} s, so it timed out. Check it, or raise timeout."
        cure = "Check that it is running" + (", and whether it wants a cert" if self.root.startswith("https") else "")
        return f"The connection to {self.root} broke ({reason}). {cure}."

    def _refusal(self, response: httpx.Response) -> RefusedError:
        status = response.status_code
        if status in (401, 403):
            cure = "Check the key" if self._key else _NAME_THE_KEY
        elif status in _BUSY:
            cure = "It is busy, so try again later"
        else:
            cure = "Look at its log" if status >= 500 else "Check the address, the model and the options"
        kind = MissingRouteError if status in (404, 405, 501) else RefusedError
        return kind(f"{response.url} answered {status} ({self._complaint(response.read())}). {cure}.", status)

    def _parsed(self, data: bytes, url: str) -> Any:
        try:
            return json.loads(data.decode(errors="replace"))
        except ValueError:
            raise EngineError(
                f"{url} sent something that is not JSON ({self._complaint(data)}). Check the address."
            ) from None

    def _complaint(self, data: bytes) -> str:
        message: Any = data.decode(errors="replace")
        with suppress(ValueError):
            message = json.loads(message)
        for key in ("error", "message", "detail"):
            message = message.get(key, message) if isinstance(message, dict) else message
        return " ".join(self._redacted(str(message)).split())[:300].rstrip(".") or "no reason given"

    def _redacted(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _disconnecting(request: Request) -> Callable[[str, dict[str, Any]], None]:
    """Shutting a socket down wakes a thread that is reading it, and tells the server to stop."""

    def trace(event: str, info: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            connected = info["return_value"].get_extra_info("socket")

            def disconnect() -> None:
                with suppress(OSError):
                    socket.socket.shutdown(connected, socket.SHUT_RDWR)

            request.when_done(disconnect)

    return trace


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
