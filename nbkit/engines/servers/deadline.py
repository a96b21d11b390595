"""Cutting a request's connection: when it is cancelled, or when the server makes no progress."""

from __future__ import annotations

import socket
import threading
import time
from contextlib import suppress
from typing import Any

from nbkit.engines.backend import Request


class Deadline:
    """A socket's own time-out starts again with every byte, so pings or a trickle would keep it open for ever.

    Shutting a socket down wakes a thread that is reading it, and tells the server to stop.
    """

    def __init__(self, seconds: float, request: Request | None) -> None:
        self.seconds = seconds
        self.expired = False
        self._request = request
        self._socket: socket.socket | None = None
        self._since: float | None = time.monotonic()
        self._over = threading.Event()

    def restart(self) -> None:
        self._since = time.monotonic()

    def pause(self) -> None:
        self._since = None

    def trace(self, event: str, info: dict[str, Any]) -> None:
        """httpx's `trace` callback, which is the only way to reach the socket."""
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = info["return_value"].get_extra_info("socket")
            if self.expired:
                self._disconnect()
            if self._request:
                self._request.when_done(self._disconnect)

    def __enter__(self) -> Deadline:
        threading.Thread(target=self._watch, name="nbkit-deadline", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def _watch(self) -> None:
        left = self.seconds
        while left > 0:
            if self._over.wait(left):
                return
            since = self._since
            left = self.seconds - (0 if since is None else time.monotonic() - since)
        self.expired = True
        self._disconnect()

    def _disconnect(self) -> None:
        if self._socket:
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
