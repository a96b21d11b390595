"""`from_pretrained`, without its widgets, its reports or a second copy of the weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers import modeling_utils

from nbkit.backends import weights
from nbkit.backends.hf import quantized
from nbkit.backends.private import private_copy
from nbkit.core import machine
from nbkit.core.config import ModelConfig
from nbkit.core.errors import LoadError

_HAS_PREAD = tuple(map(int, safetensors.__version__.split(".")[:2])) >= (0, 8)


def pretrained(
    kind: Any, folder: Path, settings: Any, dtype: torch.dtype, device: torch.device, config: ModelConfig
) -> tuple[Any, list[str]]:
    """The model on its device, and the names of the weights that its files lack. It holds on to none of the files."""
    options: dict[str, Any] = {"config": settings, "dtype": dtype, "trust_remote_code": config.trust_remote_code}
    if device.type != "cpu" or quantized.declared(settings):
        options["device_map"] = {"": device}  # tensor by tensor, with no whole copy on the host
    files = weights.weight_paths(folder)
    # Only mapped weights can exceed the memory, and only those that need no converting stay mapped.
    as_stored = device.type == "cpu" and dtype == settings.dtype
    paged = as_stored and not config.check_memory and weights.weight_bytes(folder) > machine.available_memory()
    with _without_bars(), private_copy(folder, files) if paged else _unmapped(folder) as readable:
        model, report = kind.from_pretrained(readable, output_loading_info=True, **options)
    if not paged and not (_HAS_PREAD and all(path.suffix == ".safetensors" for path in files)):
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.device.type == "cpu":
                tensor.data = tensor.data.clone()
    return model.eval(), sorted(report["missing_keys"])


def require_whole(missing: list[str], cure: str) -> None:
    if missing:
        raise LoadError(f"The weights lack {missing[0]}, so part of the model would be random. {cure}")


@contextmanager
def muted() -> Iterator[None]:
    """Without the table of unused weights, which any model that is loaded without its head has."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


@contextmanager
def _without_bars() -> Iterator[None]:
    """Progress bars are widgets."""
    logging = transformers.utils.logging
    hook = logging.set_tqdm_hook(lambda _, args, options: logging.EmptyTqdm(*args, **options))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)


@contextmanager
def _unmapped(folder: Path) -> Iterator[Path]:
    """Read tensors one by one, as transformers does on Windows. It has no option for that.

    A mapped file stays resident beside a copy in another type, and kills the process if it is overwritten.
    """
    module: Any = modeling_utils
    usual = getattr(module, "safe_open", None)
    if not (usual and _HAS_PREAD):
        yield folder
        return
    module.safe_open = lambda *args, **options: usual(*args, **{**options, "backend": "pread"})
    try:
        yield folder
    finally:
        module.safe_open = usual
