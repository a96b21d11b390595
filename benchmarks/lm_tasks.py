"""The harness's tasks through `as_lm_eval`, beside its own transformers model. Only the models' own calls are timed."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import nbkit
from benchmarks.harness import Row, row_of
from tests.support.reference import SMOL

ROWS = 16
ROUNDS = 3
_GOOD_BATCH = 16
_NAMES = {
    "endings": "choices that are phrases",
    "letters": "3-shot choices that are letters",
    "answers": "2-shot generation",
    "passages": "perplexity",
}


def lm_eval() -> Iterator[Row]:
    from lm_eval.models.huggingface import HFLM

    from tests.support import lm_tasks

    own = partial(HFLM, SMOL, dtype="float32", device="cpu")
    with (
        tempfile.TemporaryDirectory() as folder,
        nbkit.load(SMOL, backend="transformers", dtype="float32", device="cpu") as llm,
        nbkit.load(SMOL, backend="llama_cpp", quant="q8_0", device="cpu") as quantized,
    ):
        models = [nbkit.as_lm_eval(llm), nbkit.as_lm_eval(quantized), own(), own(batch_size=_GOOD_BATCH)]
        for name, task in lm_tasks.written(Path(folder), ROWS).load(list(_NAMES))["tasks"].items():
            task.set_fewshot_seed(0)
            task.build_all_requests(limit=ROWS // 2 if name == "passages" else None)
            for model in models:
                _seconds(model, task.instances[:2])
            rounds = [[_seconds(model, task.instances) for model in models] for _ in range(ROUNDS)]
            for label, ours, theirs in [
                ("time over HFLM's at its default batch size", 0, 2),
                (f"time over HFLM's at batch size {_GOOD_BATCH}", 0, 3),
                (f"time on a Q8_0 GGUF over HFLM's at batch size {_GOOD_BATCH}", 1, 3),
            ]:
                pairs = [(times[ours], times[theirs]) for times in rounds]
                yield row_of(f"lm-eval, {_NAMES[name]}: {label}", "<= 1", pairs, "s")


def _seconds(model: Any, requests: list[Any]) -> float:
    started = time.perf_counter()
    with redirect_stderr(StringIO()):
        getattr(model, requests[0].request_type)(requests)
    return time.perf_counter() - started
