"""The child process that holds gemma.cpp's model. After an abort, the next request starts another."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbkit.core.errors import EngineError, InputError, LoadError
from nbkit.processes.child import Child, ChildError
from nbkit.processes.owner import CLOSED

N_CTX = 8192  # the Python module has no way to change it
HOW_TO_INSTALL = "Build its Python module from github.com/google/gemma.cpp (python/), and put that on sys.path"


class GemmaProcess:
    def __init__(self, arguments: Mapping[str, object]) -> None:
        self._arguments = arguments
        self._child: Child | None = None
        self._closed = False
        self._last_method = ""
        try:
            self._started()
        except BaseException:
            self.close()
            raise

    def prepare(self, method: str) -> None:
        """Have a process that can serve this method. No call undoes what the last one left behind.

        An image stays in later prompts. A batch leaves its top-k, and a callback into freed memory that gets every
        later token. Another batch would draw the same random numbers, which are fixed at the start.
        """
        if self._last_method == "sample" or self._last_method == "describe" != method:
            self.reset()
        self._started()

    def request(self, method: str, **arguments: object) -> None:
        """Call a method of `child.Model`. Its answers come through `receive`."""
        self.prepare(method)
        self.send((method, arguments))
        self._last_method = method

    def send(self, message: object) -> None:
        self._started().send(message)

    def receive(self) -> Any:
        try:
            if child := self._child:
                return child.receive()
            cause = "it was closed"
        except ChildError as error:
            self.reset()
            cause = error.cause()
        if too_long := re.search(r"max_prompt_size = (\d+)", cause):
            raise InputError(f"The prompt has {too_long[1]} tokens, and gemma.cpp's context holds {N_CTX}. Shorten it.")
        raise EngineError(f"gemma.cpp stopped ({cause}). Check the weights and the tokenizer, and try again.")

    def reset(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()

    def close(self) -> None:
        self._closed = True
        self.reset()

    def _started(self) -> Child:
        if self._closed:
            raise EngineError(CLOSED)
        if (child := self._child) is None:
            self._last_method = ""
            self._child = child = Child(Path(__file__).with_name("child.py"), "serve", self._arguments)
            if not self.receive()["installed"]:
                raise LoadError(
                    f"gemma.cpp is not installed; the package called gemma is another project. {HOW_TO_INSTALL}."
                )
        return child
