"""`%%generate`, with the default sampler, top-5 logprobs, entropy and live display, beside its peers.

Each side has a real kernel of its own, because OpenMP stops spinning, and slows down, in a process that has more
worker threads than cores.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import nbkit
from benchmarks.harness import STORY, Row, Side, cell_speed, exactly, notebook, ratio, row_of, smol, turns
from tests.support.kernel import ROOT, Kernel
from tests.support.reference import SMOL

_PASSAGE = (
    "The keeper of the north light rose at five, as he had for nineteen years, and climbed the ninety steps with a "
    "can of oil in each hand. He trimmed the wick, wiped the salt from the lenses and wound the clock that turned "
    "them. From the gallery he could see the ferry leaving harbour, two trawlers coming home, and a bank of fog lying"
    " far out like a second shore. He wrote the wind and the glass in his book, then went down to feed the hens. At "
    "noon the supply boat brought flour, candles, a parcel of newspapers and one letter, which he put on the mantel "
    "unopened. All afternoon he painted the railings, since the inspector was due before winter and liked to run a "
    "glove along them. When the fog came in at last he started the horn, and the gulls left the rocks together. He "
    "lit the lamp early. Supper was bread, cheese and half an onion, eaten standing by the window while the beam went"
    " round. Only after midnight, when the air had cleared and the stars were out over the water, did he sit down by "
    "the stove and read what his daughter had to say. She had passed her examination, she wrote, and would be a pilot"
    " on the river by spring. He read it twice, added a line to the book under the weather, and went up once more to "
    "look at the flame. It was burning as it should, tall and steady, and far to the south another light answered it."
)


@contextmanager
def _peer(ours: Kernel, making: str, count: int, overlay: str | None = None) -> Iterator[Side]:
    """It is given the prompt that nbkit's side last had."""
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT / ".venv" / overlay), str(ROOT)])} if overlay else None
    with Kernel(env=env) as kernel:
        kernel.check(f"from benchmarks import peers\ndecode = peers.{making}")

        def run() -> float:
            kernel.check(f"times = decode({ours.value('_gen.prompt_ids')}, {count})")
            return float(kernel.value("peers.speed(times)"))

        yield run


def _race(path: str, peer: str, count: int, starts: int, overlay: str | None = None) -> list[tuple[float, float]]:
    """Two kernels that run the same loop differ by some percent, so a close race starts several pairs of them."""
    pairs = []
    for _ in range(starts):
        with notebook(f'"{path}" --n-ctx 2048') as kernel, _peer(kernel, f"{peer}({path!r})", count, overlay) as theirs:
            pairs += turns(cell_speed(kernel, exactly(count)), theirs, 6)
    return pairs


def _against_llama_peers(source: str, label: str, with_guidance: bool) -> Iterator[Row]:
    path = str(nbkit.convert(source, "llama_cpp", "q8_0"))
    peers = [
        ("bare", "a bare `llama_decode` loop", ">= 0.93", 128, 6, None),
        ("completion", "`create_completion(logprobs=5)`", ">= 6", 48, 2, None),
        *[("guidance", "guidance with its token monitor", ">= 1.15", 128, 1, "guidance")] * with_guidance,
    ]
    for name, words, target, count, starts, overlay in peers:
        yield row_of(f"{label}, against {words}", target, _race(path, name, count, starts, overlay))


def llama_cpp() -> Iterator[Row]:
    return _against_llama_peers(SMOL, "llama.cpp Q8_0", True)


def _against_bare(size: str, count: int, starts: int) -> Iterator[Row]:
    pairs = _race(str(nbkit.convert(smol(size), "llama_cpp", "q8_0")), "bare", count, starts)
    yield row_of(f"{size} Q8_0, against a bare `llama_decode` loop", ">= 0.95", pairs)


def bare_360m() -> Iterator[Row]:
    return _against_bare("360M", 64, 4)


def bare_1_7b() -> Iterator[Row]:
    return _against_bare("1.7B", 24, 2)


def wide_vocabulary() -> Iterator[Row]:
    """The same model, with random rows for the entries that it lacks."""
    import transformers

    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, NBKIT_CACHE_DIR=folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL)
        model.resize_token_embeddings(150_000, mean_resizing=False)
        for part in (model, transformers.AutoTokenizer.from_pretrained(SMOL)):
            part.save_pretrained(f"{folder}/wide")
        yield from _against_llama_peers(f"{folder}/wide", "The same with 150,000 entries", False)


def transformers() -> Iterator[Row]:
    for dtype in ("float32", "bfloat16"):
        with (
            notebook(f"{SMOL} --dtype {dtype}") as kernel,
            _peer(kernel, f"transformers({SMOL!r}, {dtype!r})", 48) as theirs,
        ):
            yield ratio(
                f"transformers {dtype}, against `generate`", ">= 1.1", cell_speed(kernel, exactly(48)), theirs, 7
            )


def onnx() -> Iterator[Row]:
    folder = str(nbkit.convert(SMOL, "onnx", "fp32"))
    yield row_of("ONNX fp32, against its own loop", ">= 0.93", _race(folder, "onnx", 64, 6))


def mlx() -> Iterator[Row]:
    with notebook(f"{SMOL} --backend mlx --dtype float32") as kernel, _peer(kernel, f"mlx({SMOL!r})", 16) as theirs:
        yield ratio("MLX float32, against `generate_step`", ">= 0.93", cell_speed(kernel, exactly(16)), theirs, 5)


def schema() -> Iterator[Row]:
    fields = {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
        "story": {"type": "string"},
    }
    keeper = {"type": "object", "properties": fields, "required": list(fields)}
    with notebook(f"{SMOL} --backend llama_cpp --n-ctx 2048") as kernel:
        kernel.check(f"keepers = {json.dumps({'type': 'array', 'items': keeper, 'minItems': 30})}")
        prompt = "List some lighthouse keepers as JSON, each with a name, an age and a story."
        held, free = (cell_speed(kernel, f"{exactly(128)} {flag}", prompt) for flag in ("--schema keepers", ""))
        yield ratio("llama.cpp under a JSON schema, against none", ">= 0.9", held, free, 9)


def drafting() -> Iterator[Row]:
    """A small model does not rewrite on request, so the prompt opens the answer for it."""
    opening = _PASSAGE[: _PASSAGE.index(" wick")].replace("keeper", "warden")
    rewriting = f"Draft:\n{_PASSAGE}\n\nFinal version, with keeper changed to warden:\n{opening}"
    cases = [
        ("Rewriting 300 tokens on transformers, `--draft` against none", ">= 2", f"--raw {exactly(300)}", rewriting, 3),
        ("The same for a new story, where guesses fail", ">= 0.97", exactly(128), STORY, 5),
    ]
    with notebook(f"{SMOL} --dtype float32") as kernel:
        kernel.check("%%generate -n 8\nWarm up.")
        for name, target, options, prompt, rounds in cases:
            on, off = (cell_speed(kernel, f"{options} {flag}", prompt) for flag in ("--draft -o drafted", ""))
            row = ratio(name, target, on, off, rounds, warm=True)
            yield replace(row, detail=f"{row.detail}, {kernel.value('drafted.profile.guessed_tokens')} guessed")
