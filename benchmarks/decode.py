"""`%%generate` on llama.cpp, with top-5 logprobs and live display, beside a bare greedy `llama_decode` loop.

They take turns, on the same file, prompt and threads. Each has a real kernel of its own, because OpenMP stops
spinning, and slows down, in a process that has more worker threads than cores.
"""

from __future__ import annotations

import argparse
import platform
import statistics

from tests.support.kernel import Kernel
from tests.support.reference import SMOL

PROMPT = "Tell me a long story about a lighthouse keeper."
TARGET = 0.85


def spread(values: list[float], digits: int) -> str:
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.{digits}f} (quartiles {low:.{digits}f} to {high:.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    cell = f"%%generate --seed 0 --min-tokens {args.tokens} -n {args.tokens}\n{PROMPT}"
    with Kernel() as kernel, Kernel() as other:
        kernel.check(f"%load_ext nbkit\n%model {SMOL} --backend llama_cpp --device cpu --n-ctx 2048")
        other.check("import nbkit, llama_cpp\nfrom benchmarks.bare import BareLoop")
        other.check(f"bare = BareLoop(nbkit.convert({SMOL!r}, 'llama_cpp'), n_ctx=2048)")

        def ours() -> float:
            assert len(kernel.check(cell).frames) > 3, "the answer did not stream"
            return float(kernel.value("_gen.profile.decoding_speed"))

        def bare() -> float:
            return float(other.value(f"bare.speed({kernel.value('_gen.prompt_ids')}, {args.tokens})"))

        ours(), bare()
        rounds = [(ours(), bare()) if turn % 2 else (bare(), ours())[::-1] for turn in range(args.rounds)]
        version, threads = other.value("(llama_cpp.__version__, bare.threads)")
    print(f"{platform.machine()}, {threads} threads, llama-cpp-python {version}, {SMOL} Q8_0")
    print(f"%%generate, tokens/s: {spread([pair[0] for pair in rounds], 0)}")
    print(f"bare loop, tokens/s:  {spread([pair[1] for pair in rounds], 0)}")
    print(f"ratio, target {TARGET}:   {spread([a / b for a, b in rounds], 2)}")


if __name__ == "__main__":
    main()
