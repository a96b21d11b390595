"""The default on a CPU, beside llama.cpp on the same 16-bit weights, and beside the release, which widens them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import count

from benchmarks.harness import Row, Side, cell_speed, copies, exactly, notebook, ratio, timed
from tests.support.kernel import Kernel

_PEAK = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024e-6"
_TEXT = "".join(f"On day {day} the wind was from the west. " for day in range(100, 108))
_OPENINGS = [f"{letter} is for" for letter in "ABCDEFGHIJKLMNOP"]


def _prefill(kernel: Kernel) -> Side:
    """Each prompt begins differently, so none is cached."""
    turns = count()

    def run() -> float:
        kernel.check(f"%%generate --raw -n 1\n{next(turns)}. {_TEXT}")
        return float(kernel.value("_gen.profile.prompt_tokens / _gen.profile.ttft_s"))

    return run


def _batch(kernel: Kernel, tokens: int) -> float:
    options = f"raw=True, seed=0, min_tokens={tokens}, max_tokens={tokens}"
    return 16 * tokens / timed(kernel, f"llm.generate_batch({_OPENINGS}, {options})")()


def _rows(size: str, speed: str, memory: str, tokens: int) -> Iterator[Row]:
    model = f"HuggingFaceTB/SmolLM2-{size}-Instruct --n-ctx 2048"
    with notebook(f"{model} --backend transformers") as ours:
        with notebook(f"{model} --backend llama_cpp --quant f16") as theirs:
            sides = cell_speed(ours, exactly(tokens)), cell_speed(theirs, exactly(tokens))
            yield ratio(f"{size}: decoding, against llama.cpp F16", speed, *sides, 7)
        with copies() as (_, release), notebook(f"{model} --backend transformers --dtype float32", release) as wide:
            yield ratio(f"{size}: prefill, against 0.1.0", ">= 0.9", _prefill(ours), _prefill(wide), 3)
            batches = partial(_batch, ours, tokens // 4), partial(_batch, wide, tokens // 4)
            yield ratio(f"{size}: a batch of 16, against it", ">= 0.9", *batches, 3)
            peak, other = ours.value(_PEAK), wide.value(_PEAK)
            yield Row(f"{size}: peak memory, against it", [peak / other], memory, f"{peak:.0f} against {other:.0f} MB")
            scores = f"[token.logprob for token in llm.score({_TEXT!r}).tokens[1:]]"
            gap = max(abs(a - b) for a, b in zip(ours.value(scores), wide.value(scores), strict=True))
            yield Row(f"{size}: largest logprob gap from it", [gap], "<= 0.001")


def plain_360m() -> Iterator[Row]:
    return _rows("360M", ">= 0.75", "<= 0.65", 48)


def plain_1_7b() -> Iterator[Row]:
    return _rows("1.7B", ">= 0.85", "<= 0.65", 16)
