"""A script for `Child`: runs another project's program, so that it too ends with the kernel."""

from __future__ import annotations

import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nbkit.processes.parent import Parent

_GRACE_S = 10


def run_module(_: Parent, module: str, *arguments: object) -> None:
    """Like `python -m module`."""
    sys.argv[1:] = map(str, arguments)
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if ending.code:
            raise


def run_server(parent: Parent, *command: str) -> None:
    """Run a command that should never end. It gets time to shut down, and its workers go even if it crashes."""
    server = subprocess.Popen(command, start_new_session=True)

    def shut_down() -> None:
        with suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(server.pid, signal.SIGTERM)
            server.wait(_GRACE_S)
        with suppress(OSError):
            os.killpg(server.pid, signal.SIGKILL)

    parent.cleanup.insert(0, shut_down)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        sys.exit(server.wait())
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        shut_down()
