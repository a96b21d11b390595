"""What runs on nodes that may have no nbkit. Its code is sent to them, so it imports only the standard library."""

from __future__ import annotations

import asyncio
import hashlib
import importlib.util
import re
from pathlib import Path


def installed() -> tuple[str, str] | None:
    """The version of the nbkit that this process would import, and a digest of its code."""
    importlib.invalidate_caches()
    if (spec := importlib.util.find_spec("nbkit")) is None or not spec.origin or not Path(spec.origin).is_file():
        return None
    folder, digest = Path(spec.origin).parent, hashlib.sha256()
    for name in sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.py")):
        if not name.startswith(".") and "/." not in name:  # such as Jupyter's checkpoints
            digest.update((folder / name).read_bytes().replace(b"\r\n", b"\n"))
    version = re.search(r'^__version__ = "(.*)"', Path(spec.origin).read_text("utf-8"), re.MULTILINE)
    return version[1] if version else "of an unknown version", digest.hexdigest()


class Requests:
    """An actor through which workers ask the driver for the model, since a driver cannot be called."""

    def __init__(self) -> None:
        self._nodes: asyncio.Queue[str] = asyncio.Queue()
        self._answers: dict[str, asyncio.Future[bytes]] = {}

    async def ask(self, node: str) -> bytes:
        """All the workers of a node get one answer."""
        if node not in self._answers:
            self._answers[node] = asyncio.get_running_loop().create_future()
            self._nodes.put_nowait(node)
        return await asyncio.shield(self._answers[node])

    async def next_node(self) -> str:
        return await self._nodes.get()

    async def answer(self, node: str, pickled: bytes) -> None:
        self._answers[node].set_result(pickled)

    async def wait_for_ever(self) -> None:
        """It fails once the driver has gone, however that came about."""
        await asyncio.Event().wait()
