"""A script for `Child`: holds gemma.cpp's model, and answers requests with dicts.

gemma.cpp aborts on any error, keeps each call's settings for the next, and prints to standard output. After a batch it
can only run batches, and after an image nothing else.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbkit.processes.parent import Parent

_END_ID = 1
_END_OF_TURN = "<end_of_turn>"
_FIRST_BLOCK = 64  # every Gemma vocabulary is a multiple of this


class Model:
    """Each public method is a kind of request."""

    def __init__(self, parent: Parent, model: Any) -> None:
        self._parent, self._model = parent, model
        self._vocabulary_size = 0
        self._allowed: list[bool] = []

    def stream(self, prompt: str, max_tokens: int, filtered: bool) -> None:
        unfinished: list[int] = []

        def on_token(token: int, probability: float) -> bool:
            self._next_step()
            text = self._model.detokenize([*unfinished, token])
            waits = text.endswith("\ufffd") and len(unfinished) < 3
            unfinished[:] = [*unfinished, token] if waits else []
            ends = token == _END_ID or text == _END_OF_TURN
            self._parent.send({"id": token, "text": "" if waits else text, "probability": probability, "ends": ends})
            return bool(self._parent.receive())

        # Greedy, since top-k is 1. gemma.cpp divides by the temperature, so that cannot be 0.
        options: dict[str, Any] = {"skip_prompt": True, **({"accept": self._accepts} if filtered else {})}
        self._model.generate_ex(prompt, on_token, max_generated_tokens=max_tokens, temperature=1.0, **options)
        if filtered:  # this clears the filter, which a batch would call from threads that never get the GIL
            self._model.generate_ex("a", lambda *_: True, max_generated_tokens=0)
        self._next_step()
        self._parent.send({"done": True})

    def sample(self, prompts: list[str], max_tokens: int, top_k: int) -> None:
        texts = self._model.generate_batch(prompts, max_generated_tokens=max_tokens, temperature=1.0, top_k=top_k)
        self._parent.send({"answers": [(text.partition(_END_OF_TURN)[0], _END_OF_TURN in text) for text in texts]})

    def describe(self, prompt: str, max_tokens: int, size: tuple[int, int], pixels: bytes) -> None:
        import numpy as np

        try:
            self._model.set_image(np.frombuffer(pixels, np.uint8).reshape(*size[::-1], 3).astype(np.float32))
        except ValueError as error:
            self._parent.send({"refused": str(error)})
            return
        text, ids = self._model.generate_with_image(prompt, max_generated_tokens=max_tokens, temperature=1.0)
        self._parent.send({"answer": (text.partition(_END_OF_TURN)[0], _END_OF_TURN in text or len(ids) < max_tokens)})

    def _accepts(self, token: int, _: float) -> bool:
        """gemma.cpp asks about every token at every step, so the kernel is asked about them in blocks."""
        while token >= (known := len(self._allowed)):
            self._parent.send({"ask": (known, max(self._vocabulary_size, known + _FIRST_BLOCK))})
            self._allowed += self._parent.receive()
        return self._allowed[token]

    def _next_step(self) -> None:
        self._vocabulary_size, self._allowed = max(self._vocabulary_size, len(self._allowed)), []


def serve(parent: Parent, arguments: dict[str, Any]) -> None:
    try:
        from gemma import GemmaModel
    except ImportError:
        parent.send({"installed": False})
        return
    model = Model(parent, GemmaModel(**arguments))
    parent.send({"installed": True})
    while True:
        method, request = parent.receive()
        getattr(model, method)(**request)
