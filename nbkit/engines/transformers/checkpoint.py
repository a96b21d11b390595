"""Reading a checkpoint with `from_pretrained`, without its progress bars or a second copy of the weights."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers import modeling_utils

from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.engines.transformers import quantization
from nbkit.engines.transformers.weight_layout import Halves, expect_halves
from nbkit.sources import weights
from nbkit.sources.private_copies import private_copy

_HAS_PREAD = tuple(map(int, safetensors.__version__.split(".")[:2])) >= (0, 8)


def read_checkpoint(
    auto_class: Any,
    folder: Path,
    settings: Any,
    dtype: torch.dtype,
    device: torch.device,
    config: ModelConfig,
    placement: dict[str, Any],
    halves: Halves,
) -> tuple[Any, list[str]]:
    """The model on its device, and the names of the weights that its files lack. It keeps none of the files open.

    Matrices of the shapes in `halves` are left in 16 bits, for `arrange`.
    """
    options = {"config": settings, "dtype": dtype, "trust_remote_code": config.trust_remote_code, **placement}
    files = weights.weight_paths(folder)
    # A model larger than the RAM can run only from memory-mapped files, which must already have the right dtype.
    as_stored = device.type == "cpu" and dtype == settings.dtype
    paged = as_stored and not config.check_memory and weights.weight_bytes(folder) > machine.available_memory()
    with _without_bars(), _keeping(halves), private_copy(folder, files) if paged else _unmapped(folder) as readable:
        model, report = auto_class.from_pretrained(readable, output_loading_info=True, **options)
    quantization.require_scales_used(model, report["unexpected_keys"])
    if not paged and not (_HAS_PREAD and all(path.suffix == ".safetensors" for path in files)):
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.device.type == "cpu":
                tensor.data = tensor.data.clone()
    return model.eval(), sorted(name for name in report["missing_keys"] if not name.endswith("num_batches_tracked"))


@contextmanager
def _without_bars() -> Iterator[None]:
    """Its progress bars are widgets, which a saved notebook cannot show."""
    logging = transformers.utils.logging
    hook = logging.set_tqdm_hook(lambda _, args, options: logging.EmptyTqdm(*args, **options))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)


@contextmanager
def _keeping(halves: Halves) -> Iterator[None]:
    """Loading the whole model in 16 bits would also round its float32 weights, and the constants that it computes."""
    module: Any = modeling_utils
    original, thread = getattr(module, "convert_and_load_state_dict_in_model", None), threading.get_ident()
    if not (original and halves):
        yield
        return

    def load(model: Any, *args: Any, **options: Any) -> Any:
        if threading.get_ident() == thread:
            expect_halves(model, halves)
        return original(model, *args, **options)

    module.convert_and_load_state_dict_in_model = load
    try:
        yield
    finally:
        module.convert_and_load_state_dict_in_model = original


@contextmanager
def _unmapped(folder: Path) -> Iterator[Path]:
    """Read tensors one by one, as transformers does on Windows. It has no option for that.

    A mapped file stays resident beside a copy in another type, and kills the process if it is overwritten.
    """
    module: Any = modeling_utils
    original = getattr(module, "safe_open", None)
    if not (original and _HAS_PREAD):
        yield folder
        return
    module.safe_open = lambda *args, **options: original(*args, **{**options, "backend": "pread"})
    try:
        yield folder
    finally:
        module.safe_open = original
