"""A stand-in for gemma.cpp's Python module, with the habits that the real one showed at commit 3ed403e.

It streams the prompt too, samples only after a batch has raised top-k, draws the same numbers in every batch, keeps
each call's settings for the next, prints to standard output, and aborts on errors. Where the real one would hang,
crash or answer wrongly, this one aborts too. The weights' name says which model they are.
"""

import math
import os
import random
import sys
import time
from pathlib import Path

SEQ_LEN, EOS, END_OF_TURN = 8192, 1, 107
# Ids from 128 are single bytes, and from 384 these words.
WORDS = [b"The", b" sky", b" is", b" blue", b" since", b" air", b" bends", b" short", b" waves", b" most", b";", b" so"]
SIZE = 448
BEST_LOGIT = math.log(3 * (SIZE - 1))  # a probability of 0.75, when all the others are 0


def abort(message):
    print(f"Abort at gemma.cc:500: {message}", file=sys.stderr, flush=True)
    os.abort()


class GemmaModel:
    def __init__(self, tokenizer_path, weights_path, max_threads=0):
        print("Loading weights")
        weights = Path(weights_path)
        self.log = weights.with_suffix(".log")
        if not weights.read_bytes().startswith(b"SBS\n"):
            abort("Failed to read BlobStore header or directory.")
        if tokenizer_path and Path(tokenizer_path).read_bytes() == b"another model's":
            abort("this tokenizer overrides the one in the weights")
        self.top_k, self.accept, self.image = 1, None, None
        self.batched = False
        self.image_side = int(weights.stem[-3:]) if "pali" in weights.name else None
        self.template_tokens = 1 if self.image_side or "-pt" in weights.name else 9
        self.key = random.random()

    def generate_ex(
        self, prompt, stream, max_generated_tokens=1024, temperature=0.9, seed=0, accept=None, skip_prompt=False
    ):
        self._single()
        self._no_image()
        self.accept = accept
        for _ in range(0 if skip_prompt else self._length(prompt)):
            stream(384, 0.0)
        for token in self._tokens(prompt, max_generated_tokens, temperature):
            if not stream(token, 1.0 if accept else 0.75):
                break

    def generate_batch(self, inputs, max_generated_tokens=1024, temperature=0.9, seed=0, top_k=5):
        self._no_image()
        if self.accept:
            abort("the last accept was called from a worker thread, without the GIL")
        if top_k > SIZE:
            abort("Assert k <= logits.size()")
        lengths = set(map(self._length, inputs))
        if len(inputs) > max(lengths) > min(lengths):
            abort("the shorter prompts were misread")
        self.top_k, self.batched = top_k, True
        with self.log.open("a") as log:
            print(len(inputs), file=log)
        answers = (self._tokens(p, max_generated_tokens, temperature, place) for place, p in enumerate(inputs))
        return ["".join(self.detokenize([token]) for token in tokens) for tokens in answers]

    def set_image(self, image):
        if not self.image_side:
            raise ValueError("Not a PaliGemma model.")
        width, height, _ = image.shape  # the wrong way round
        stretched = (image.reshape(height, width, 3) - image.min()) / ((image.max() - image.min()) or 1)
        rows, columns = (
            [round(i * (size - 1) / (self.image_side - 1)) for i in range(self.image_side)] for size in (height, width)
        )
        self.image = (255 * stretched[rows][:, columns]).round().astype(int)

    def generate_with_image(self, prompt, max_generated_tokens=1024, temperature=0.9, seed=0, accept=None):
        """Answers with the prompt, and the sums of the left half's colours."""
        self._single()
        text = f"{prompt}{self.image[:, : self.image_side // 2].sum((0, 1)).tolist()}"
        ids = [*(128 + byte for byte in text.encode()), EOS][:max_generated_tokens]
        return self.detokenize(ids), ids

    def detokenize(self, token_ids):
        named = {END_OF_TURN: b"<end_of_turn>", **dict(enumerate(WORDS, 384))}
        return b"".join(bytes([t - 128]) if 128 <= t < 384 else named.get(t, b"") for t in token_ids).decode(
            errors="replace"
        )

    def _single(self):
        if self.batched:
            abort("the last batch's callback is still set")

    def _no_image(self):
        if self.image is not None:
            abort("the last image is still in the prompt")

    def _length(self, prompt):
        return self.template_tokens + len(prompt.split())

    def _tokens(self, prompt, count, temperature, place=0):
        if self._length(prompt) >= SEQ_LEN:
            abort(f"max_prompt_size = {self._length(prompt)}, increase --seq_len to at least that.")
        cycle = list(range(384, 384 + len(WORDS))) if prompt.isascii() else [128 + byte for byte in prompt.encode()]
        draws = random.Random(f"{self.key} {place}")
        end = END_OF_TURN if self.template_tokens > 1 else EOS
        for step in range(count):
            time.sleep(0.005)
            if prompt == "crash" and step == 2:
                abort("Assertion failed")
            best = end if prompt == "short" and step == 2 else cycle[step % len(cycle)]
            allowed = [t for t in range(SIZE) if not self.accept or self.accept(t, BEST_LOGIT * (t == best))]
            if not allowed:
                abort("no token was accepted")
            ranked = sorted(allowed, key=lambda token: (token != best, token < 384))[: min(self.top_k, len(WORDS))]
            token = (
                best
                if prompt == "short" and best in ranked
                else draws.choices(ranked, [1 / temperature] * len(ranked))[0]
            )
            yield token
            if token in (EOS, END_OF_TURN):
                return
