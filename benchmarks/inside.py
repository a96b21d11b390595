"""Looking inside a model: the lens beside its own arithmetic, patching beside its peers, and steering beside none."""

from __future__ import annotations

import os
from collections.abc import Iterator

import nbkit
from benchmarks.footprint import RESET_PEAK
from benchmarks.harness import Row, cell_speed, exactly, notebook, ratio, timed
from tests.support.kernel import ROOT, Kernel
from tests.support.reference import SMOL

GPT2 = "openai-community/gpt2"
_CLEAN = "<|endoftext|>When John and Mary went to the shops, John gave the bag to"
_CORRUPTED = _CLEAN.replace(", John", ", Mary")
_IDS = 'ids = llm.tokenize("".join(f"On day {day} the wind was from the west. " for day in range(20)))[:128]'
_JOY = 'joy = llm.direction(["What a lovely day!"], ["What a dreadful day!"], layer={})'


def lens() -> Iterator[Row]:
    """All the logits of the model's 30 layers would take 755 MB."""
    path = str(nbkit.convert(SMOL, "llama_cpp", "q8_0"))
    for label, model, peer in [
        ("transformers", f"{SMOL} --dtype float32", f"torch_lens({SMOL!r})"),
        ("llama.cpp", f'"{path}" --n-ctx 2048', f"llama_lens({path!r})"),
    ]:
        with notebook(model) as kernel, Kernel() as other:
            kernel.check(f"{_IDS}\nllm.lens(ids[:2])\n{RESET_PEAK}\nllm.lens(ids);")
            grown = kernel.value("status('VmHWM') - before")
            other.check(f"from benchmarks import inside_peers\nseconds = inside_peers.{peer}")

            def arithmetic(kernel: Kernel = kernel, other: Kernel = other) -> float:
                return float(other.value(f"seconds({kernel.value('ids')})"))

            name = f"A lens over 128 tokens, against one pass and one unembedding a layer, {label}"
            yield ratio(name, "<= 1.3", timed(kernel, "llm.lens(ids)"), arithmetic, 5, "s")
        yield Row(f"MB that it takes, {label}", [grown / 1e6], "<= 200")


def patching() -> Iterator[Row]:
    """Each side starts from the two texts, and the effects must agree."""
    arguments = f"{_CLEAN!r}, {_CORRUPTED!r}, ' Mary', ' John'"
    overlay = {"PYTHONPATH": os.pathsep.join([str(ROOT / ".venv/transformer-lens"), str(ROOT)])}
    with notebook(f"{GPT2} --dtype float32") as kernel:
        ours = timed(kernel, f"effects = llm.patch({arguments}, by='head').effects")
        for peer, words, target, env in [
            ("transformer_lens", "TransformerLens", "<= 1", overlay),
            ("hook_loop", "a plain loop with hooks", "<= 0.5", None),
        ]:
            with Kernel(env=env) as other:
                other.check(f"from benchmarks import inside_peers\npatch = inside_peers.{peer}({GPT2!r})")
                theirs = timed(other, f"effects = patch({arguments})")
                row = ratio(f"Patching GPT-2's 144 heads, against {words}", target, ours, theirs, 3, "s")
                gap = kernel.value(f"float(abs(effects - {other.value('effects.tolist()')}).max())")
            if not gap < 0.001:
                raise RuntimeError(f"The effects differ from those of {words} by {gap}.")
            yield row


def steering() -> Iterator[Row]:
    """llama.cpp's own control vectors leave out block 0, so that layer takes another path there."""
    for label, flags, count, layers in [
        ("transformers", "--dtype float32", 48, [15]),
        ("llama.cpp", "--backend llama_cpp --n-ctx 2048", 128, [15, 0]),
        ("MLX", "--backend mlx --dtype float32", 16, [15]),
    ]:
        with notebook(f"{SMOL} {flags}") as kernel:
            plain = cell_speed(kernel, f"llm {exactly(count)}")
            for layer in layers:
                kernel.check(f"{_JOY.format(layer)}\nsteered = llm.with_steering(joy, 0.5)")
                steered = cell_speed(kernel, f"steered {exactly(count)}")
                yield ratio(f"Decoding steered at layer {layer}, against plain, {label}", ">= 0.9", steered, plain, 9)
