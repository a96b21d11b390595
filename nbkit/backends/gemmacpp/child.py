"""Run as a script: holds gemma.cpp's model, and answers one JSON line with others.

gemma.cpp aborts on any error, keeps each call's settings for the next, and prints to standard output. After a batch it
can only run batches, and after an image nothing else.
"""

from __future__ import annotations

import base64
import json
import os
import sys
from typing import Any

_END_ID = 1
_END_OF_TURN = "<end_of_turn>"
_FIRST_BLOCK = 64  # every Gemma vocabulary is a multiple of this

_channel = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def send(**message: object) -> None:
    print(json.dumps(message), file=_channel, flush=True)


def receive() -> Any:
    line = sys.stdin.readline()
    if not line:
        os._exit(0)  # the kernel has gone
    return json.loads(line)


class Filter:
    """gemma.cpp asks about every token at every step, so the kernel is asked about them in blocks."""

    def __init__(self) -> None:
        self._size = 0
        self._verdicts = ""

    def next_step(self) -> None:
        self._size, self._verdicts = max(self._size, len(self._verdicts)), ""

    def __call__(self, token: int, _: float) -> bool:
        while token >= len(self._verdicts):
            send(ask=[len(self._verdicts), max(self._size, len(self._verdicts) + _FIRST_BLOCK)])
            self._verdicts += receive()
        return self._verdicts[token] == "1"


def stream(model: Any, allowed: Filter, prompt: str, max_tokens: int, filtered: bool) -> None:
    unfinished: list[int] = []

    def on_token(token: int, probability: float) -> bool:
        allowed.next_step()
        text = model.detokenize([*unfinished, token])
        waits = text.endswith("\ufffd") and len(unfinished) < 3
        unfinished[:] = [*unfinished, token] if waits else []
        ends = token == _END_ID or text == _END_OF_TURN
        send(id=token, text="" if waits else text, probability=probability, ends=ends)
        return bool(receive())

    # Greedy, since top-k is 1. A temperature of 0 would be divided by.
    options = {"accept": allowed} if filtered else {}
    model.generate_ex(prompt, on_token, max_generated_tokens=max_tokens, temperature=1.0, skip_prompt=True, **options)
    if filtered:  # or a batch would call the filter from its threads, which wait for the GIL for ever
        model.generate_ex("a", lambda *_: True, max_generated_tokens=0)
    allowed.next_step()
    send(done=True)


def sample(model: Any, prompts: list[str], max_tokens: int, temperature: float, top_k: int) -> None:
    texts = model.generate_batch(prompts, max_generated_tokens=max_tokens, temperature=temperature, top_k=top_k)
    send(texts=[text.partition(_END_OF_TURN)[0] for text in texts], ended=[_END_OF_TURN in text for text in texts])


def look(model: Any, prompt: str, max_tokens: int, size: list[int], pixels: str) -> None:
    import numpy as np

    try:
        model.set_image(np.frombuffer(base64.b64decode(pixels), np.uint8).reshape(*size[::-1], 3).astype(np.float32))
    except ValueError as error:
        send(refused=str(error))
        return
    text, ids = model.generate_with_image(prompt, max_generated_tokens=max_tokens, temperature=1.0)
    send(text=text.partition(_END_OF_TURN)[0], ended=_END_OF_TURN in text or len(ids) < max_tokens)


def main() -> None:
    try:
        from gemma import GemmaModel
    except ImportError:
        send(missing=True)
        return
    model, allowed = GemmaModel(**receive()), Filter()
    send(ready=True)
    while True:
        order = receive()
        if "prompts" in order:
            sample(model, **order)
        elif "pixels" in order:
            look(model, **order)
        else:
            stream(model, allowed, **order)


if __name__ == "__main__":
    main()
