"""A script for `Child`: holds gemma.cpp's model, and answers requests with dicts.

gemma.cpp aborts on any error, keeps each call's settings for the next, and prints to standard output.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbkit.processes.parent import Parent

_END_ID = 1
_END_OF_TURN = "<end_of_turn>"
_REPLACEMENT = "\ufffd"


class Model:
    """Each public method is a kind of request."""

    def __init__(self, parent: Parent, model: Any) -> None:
        self._parent, self._model = parent, model

    def measure(self) -> None:
        """An empty prompt shows the template's length, and `accept` is asked about the whole vocabulary."""
        streamed: list[int] = []
        asked: list[int] = []

        def on_token(token: int, _: float) -> bool:
            streamed.append(token)
            return True

        def accept(token: int, _: float) -> bool:
            asked.append(token)
            return True

        self._generate("", on_token, 1, accept)
        self._parent.send({"template_tokens": len(streamed) - 1, "vocabulary_size": len(asked)})

    def stream(self, prompt: str, max_tokens: int, filtered: bool) -> None:
        prompt_tokens, allowed = 0, b""
        logits: list[float] = []

        def accept(token: int, logit: float) -> bool:
            nonlocal allowed
            if token == 0:
                self._parent.send({"ask": True})
                allowed = self._parent.receive()
                logits.clear()
            logits.append(logit)
            return bool(allowed[token])

        def on_token(token: int, probability: float) -> bool:
            nonlocal prompt_tokens
            if probability == 0:  # which the likeliest token's never is
                prompt_tokens += 1
                return True
            # Under `accept`, the probability is always 1.
            logprob, rank = _logprob_and_rank(logits, token) if filtered else (math.log(probability), 1)
            step = {**self._step(token), "logprob": logprob, "rank": rank}
            self._parent.send({"step": step, "ends": self._ends(token), "prompt_tokens": prompt_tokens})
            return bool(self._parent.receive())

        self._generate(prompt, on_token, max_tokens, accept if filtered else None)
        self._parent.send({"done": True})

    def sample(self, prompts: list[str], max_tokens: int, top_k: int) -> None:
        texts = self._model.generate_batch(prompts, max_generated_tokens=max_tokens, temperature=1.0, top_k=top_k)
        self._parent.send({"answers": [(text.partition(_END_OF_TURN)[0], _END_OF_TURN in text) for text in texts]})

    def describe(self, prompt: str, max_tokens: int, side: int, pixels: bytes) -> None:
        """The module stretches an image's values to the full range, and then takes the nearest pixels.

        So it gets the image at twice the size, with the extremes in a pixel that it skips.
        """
        import numpy as np

        image = np.frombuffer(pixels, np.uint8).reshape(side, side, 3)
        doubled = image.repeat(2, 0).repeat(2, 1)[:-1, :-1].astype(np.float32)
        doubled[1, 1, :2] = 0, 255
        self._model.set_image(doubled)
        _, ids = self._model.generate_with_image(prompt, max_generated_tokens=max_tokens, temperature=1.0)
        self._parent.send({"steps": [self._step(token) for token in ids], "ends": self._ends(ids[-1])})

    def _generate(self, prompt: str, on_token: Any, max_tokens: int, accept: Any) -> None:
        """Greedy, since top-k is 1. gemma.cpp divides by the temperature, so that cannot be 0."""
        options = {"accept": accept} if accept else {}
        self._model.generate_ex(prompt, on_token, max_generated_tokens=max_tokens, temperature=1.0, **options)
        if accept:  # this clears the filter, which a batch would call from threads that never get the GIL
            self._model.generate_ex("", lambda *_: True, max_generated_tokens=0)

    def _step(self, token: int) -> dict[str, Any]:
        """The tokens for the bytes from 0x80 are in order, and each decodes to the replacement character."""
        text, first = self._model.detokenize([token]), token
        if text != _REPLACEMENT:
            return {"id": token, "piece": text.encode()}
        while self._model.detokenize([first - 1]) == _REPLACEMENT:
            first -= 1
        is_byte = token - first < 0x80 and self._model.detokenize([first - 1]) == "\x7f"
        return {"id": token, "piece": bytes([0x80 + token - first]) if is_byte else text.encode()}

    def _ends(self, token: int) -> bool:
        return token == _END_ID or bool(self._model.detokenize([token]) == _END_OF_TURN)


def _logprob_and_rank(logits: list[float], token: int) -> tuple[float, int]:
    own, best = logits[token], max(logits)
    total = sum(math.exp(logit - best) for logit in logits)
    return own - best - math.log(total), 1 + sum(logit > own for logit in logits)


def serve(parent: Parent, arguments: dict[str, Any]) -> None:
    try:
        from gemma import GemmaModel
    except ImportError as error:
        # Any other error is from a module that was found, and could not be loaded.
        if isinstance(error, ModuleNotFoundError) or "GemmaModel" in str(error):
            parent.send({"installed": False})
            return
        raise
    model = Model(parent, GemmaModel(**arguments))
    parent.send({"installed": True})
    while True:
        method, request = parent.receive()
        getattr(model, method)(**request)
