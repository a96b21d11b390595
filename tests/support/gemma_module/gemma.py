"""A stand-in for gemma.cpp's Python module, with the habits that its source has.

It streams the prompt too, samples only after a batch has raised top-k, keeps each call's settings for the next,
gives a true probability only without `accept`, prints to standard output, and aborts on errors. Where the real one
would hang or use freed memory, this one aborts too.
"""

import os
import random
import sys
import time
from pathlib import Path

SEQ_LEN, END_OF_TURN = 8192, 107
# Ids from 128 are single bytes, and from 384 these words.
WORDS = [b"The", b" sky", b" is", b" blue", b" since", b" air", b" bends", b" short", b" waves", b" most", b";", b" so"]
SIZE = 448


def abort(message):
    print(f"Abort at gemma.cc:500: {message}", file=sys.stderr, flush=True)
    os.abort()


class GemmaModel:
    def __init__(self, tokenizer_path, weights_path, max_threads=0):
        print("Loading weights")
        self.log = Path(weights_path).with_suffix(".log")
        if Path(weights_path).read_bytes() != b"SBS\n":
            abort("Invalid BlobStore magic")
        self.top_k, self.accept, self.image = 1, None, None
        self.batched = False
        self.sees = "pali" in Path(weights_path).name

    def generate_ex(
        self, prompt, stream, max_generated_tokens=1024, temperature=0.9, seed=0, accept=None, skip_prompt=False
    ):
        self._single()
        self.accept = accept
        for _ in [] if skip_prompt else prompt.split():
            stream(384, 0.0)
        for token, probability in self._tokens(prompt, max_generated_tokens, temperature):
            if not stream(token, probability):
                break

    def generate_batch(self, inputs, max_generated_tokens=1024, temperature=0.9, seed=0, top_k=5):
        if self.accept:
            abort("the last accept was called from a worker thread, without the GIL")
        self.top_k, self.batched = top_k, True
        with self.log.open("a") as log:
            print(len(inputs), file=log)
        return [
            self.detokenize([token for token, _ in self._tokens(p, max_generated_tokens, temperature)]) for p in inputs
        ]

    def set_image(self, image):
        if not self.sees:
            raise ValueError("Not a PaliGemma model.")
        self.image = image

    def generate_with_image(self, prompt, max_generated_tokens=1024, temperature=0.9, seed=0, accept=None):
        self._single()
        text = f"{prompt} {self.image.shape} {self.image[0, -1].tolist()}"
        return text, [128 + byte for byte in text.encode()]

    def detokenize(self, token_ids):
        named = {END_OF_TURN: b"<end_of_turn>", **dict(enumerate(WORDS, 384))}
        return b"".join(bytes([t - 128]) if 128 <= t < 384 else named.get(t, b"") for t in token_ids).decode(
            errors="replace"
        )

    def _single(self):
        if self.batched:
            abort("the last batch's callback is still set")

    def _tokens(self, prompt, count, temperature):
        if self.image is not None:
            abort("the last image is still in the prompt")
        if len(prompt.split()) >= SEQ_LEN:
            abort(f"max_prompt_size = {len(prompt.split())}, increase --seq_len to at least that.")
        cycle = list(range(384, 384 + len(WORDS))) if prompt.isascii() else [128 + byte for byte in prompt.encode()]
        for step in range(count):
            time.sleep(0.005)
            if prompt == "crash" and step == 2:
                abort("Assertion failed")
            best = END_OF_TURN if prompt == "short" and step == 2 else cycle[step % len(cycle)]
            allowed = [token for token in range(SIZE) if not self.accept or self.accept(token, 0.0)]
            ranked = sorted(allowed, key=lambda token: (token != best, token < 384))[: min(self.top_k, len(WORDS))]
            token = random.choices(ranked, [1 / temperature] * len(ranked))[0]
            yield token, 0.75 if self.top_k == 1 and not self.accept else 1 / len(ranked)
            if token == END_OF_TURN:
                return
