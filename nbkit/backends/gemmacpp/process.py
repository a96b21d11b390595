"""The child process that holds gemma.cpp's model. After an abort, the next request starts another."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbkit.backends.children import Child
from nbkit.core.errors import EngineError, InputError, LoadError

N_CTX = 8192  # the Python module has no way to change it
HOW_TO_INSTALL = "Build its Python module from github.com/google/gemma.cpp (python/), and put that on sys.path"


class GemmaProcess:
    def __init__(self, arguments: Mapping[str, object]) -> None:
        self._arguments = arguments
        self._child: Child | None = None
        self._closed = False
        self._batched = False
        try:
            self._started()
        except BaseException:
            self.close()
            raise

    def send(self, message: object) -> None:
        stdin = self._started().process.stdin
        with suppress(OSError, ValueError):  # if it has died, `receive` says why
            print(json.dumps(message, default=str), file=stdin, flush=True)

    def order(self, **order: object) -> None:
        """Begin a request.

        A batch leaves its top-k behind, and a callback into freed memory that gets every later token. No call takes
        that back, so anything but another batch needs a new process.
        """
        if self._batched and "prompts" not in order:
            self.reset()
        self.send(order)
        self._batched = "prompts" in order

    def receive(self) -> Any:
        child = self._child
        if child and child.process.stdout and (line := child.process.stdout.readline()):
            return json.loads(line)
        self.reset()
        complaint = child.outcome().complaint() if child else "it was closed"
        if too_long := re.search(r"max_prompt_size = (\d+)", complaint):
            raise InputError(f"The prompt has {too_long[1]} tokens, and gemma.cpp's context holds {N_CTX}. Shorten it.")
        raise EngineError(f"gemma.cpp stopped ({complaint}). Check the weights and the tokenizer, and try again.")

    def reset(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()

    def close(self) -> None:
        self._closed = True
        self.reset()

    def _started(self) -> Child:
        if self._closed:
            raise EngineError("This model has been closed. Load it again.")
        if (child := self._child) is None:
            self._batched = False
            path = {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
            self._child = child = Child([sys.executable, Path(__file__).with_name("child.py")], path, talks=True)
            self.send(self._arguments)
            if self.receive().get("missing"):
                raise LoadError(
                    f"gemma.cpp is not installed; the package called gemma is another project. {HOW_TO_INSTALL}."
                )
        return child
