"""Beam search, beside transformers' own."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.harness import STORY, Row, Side, notebook, ratio, timed
from tests.support.kernel import Kernel
from tests.support.reference import SMOL

_TOKENS = 32
_LOG = "".join(f"On day {day} the wind was from the west, and {day % 7} ships passed.\n" for day in range(100, 124))
_THEIRS = f"""
import torch, transformers
from tests.support.reference import beam_search
model = transformers.AutoModelForCausalLM.from_pretrained({SMOL!r}, dtype=torch.float32)
"""


def beams() -> Iterator[Row]:
    """Each search of nbkit's follows another prompt, so that it reads its own from the start."""
    options = f"beams=4, min_tokens={_TOKENS}, max_tokens={_TOKENS}"
    with notebook(f"{SMOL} --backend transformers") as ours, Kernel() as theirs:
        theirs.check(_THEIRS)
        for prompt in (STORY, f"{_LOG}Was it windy?"):
            ids = ours.value(f"llm.generate({prompt!r}, max_tokens=1).prompt_ids")
            search = timed(ours, f"gen = llm.generate({ids}, {options})")

            def cold(search: Side = search) -> float:
                ours.check("llm.generate([0], max_tokens=1)")
                return search()

            name = f"transformers' beam search, against nbkit's: 4 beams of {_TOKENS} tokens after {len(ids)}"
            yield ratio(name, ">= 1", timed(theirs, f"found, _ = beam_search(model, {ids}, {options})"), cold, 3, "s")
            if theirs.value("found") != ours.value("[[token.id for token in beam.tokens] for beam in gen.beams]"):
                raise RuntimeError("The two found different answers.")
