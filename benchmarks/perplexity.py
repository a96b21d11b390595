"""The perplexity of a text file, and what nbkit's time is beside transformers' own loss on the same windows.

python -m benchmarks.perplexity FILE
"""

from __future__ import annotations

import argparse
import math
import platform
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import nbkit
from nbkit.core.files import read_text
from nbkit.core.machine import size_text


def own_perplexity(model: Any, ids: list[int], window: int, stride: int) -> float:
    """From one forward pass a window, with the labels of the tokens that are new to it."""
    loss = count = done = 0
    for start in range(0, len(ids), stride):
        inputs = torch.tensor([ids[start : start + window]])
        labels = inputs.clone()
        labels[0, : max(1, done - start)] = -100
        if new := int((labels != -100).sum()):
            with torch.inference_mode():
                loss += new * model(inputs, labels=labels, use_cache=False).loss.item()
        count, done = count + new, start + window
        if done >= len(ids):
            break
    return math.exp(loss / count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--stride", type=int)
    parser.add_argument("--n-batch", type=int, help="tokens in one forward pass of nbkit's")
    parser.add_argument("--compared", type=int, default=8192, help="how many of the first tokens both sides score")
    parser.add_argument("--no-whole", action="store_true", help="stop after the comparison")
    args = parser.parse_args()
    windows = {"window": args.window, "stride": args.stride or args.window}
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer.encode(read_text(args.file, "text"), add_special_tokens=False, verbose=False)
    opening = tokenizer.decode(ids[: args.compared], clean_up_tokenization_spaces=False)
    options = {"backend": "transformers", "dtype": "float32", "device": "cpu", "n_batch": args.n_batch}
    with nbkit.load(args.model, **options) as llm:
        print(f"{platform.machine()}, {torch.get_num_threads()} threads, {llm.info}, {windows}")
        nbkit.perplexity(llm, opening[:500], **windows)
        ours = nbkit.perplexity(llm, opening, **windows)
        time_s, forward_s = ours.profile.total_time_s, ours.profile.prompt_time_s
        print(f"first {ours.total_tokens:,} tokens: nbkit {ours.perplexity:.3f} in {time_s:.1f} s")
        print(f"nbkit's time over that of its forward passes: {time_s / forward_s:.2f}", flush=True)
        if not args.no_whole:
            whole = nbkit.perplexity(llm, args.file, **windows)
            peaks = [size_text(result.profile.peak_memory_bytes) for result in (whole, ours)]
            print(
                f"all {whole.total_tokens:,} tokens: {whole.perplexity:.3f}, {whole.bits_per_byte:.4f} bits per byte, "
                f"in {whole.profile.total_time_s:.0f} s; peak memory {peaks[0]}, and {peaks[1]} for the first tokens"
            )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    own_perplexity(model, ids[:128], **windows)
    started = time.perf_counter()
    expected = own_perplexity(model, tokenizer.encode(opening, verbose=False), **windows)
    own_s = time.perf_counter() - started
    print(f"first {ours.total_tokens:,} tokens: transformers' own loss {expected:.3f} in {own_s:.1f} s")
    print(f"nbkit's time over transformers': {time_s / own_s:.2f}")


if __name__ == "__main__":
    main()
