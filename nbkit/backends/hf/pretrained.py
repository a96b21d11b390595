"""`from_pretrained`, without its widgets, its reports or a second copy of the weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import safetensors
import transformers
from transformers import modeling_utils

from nbkit.core.errors import LoadError

_HAS_PREAD = tuple(map(int, safetensors.__version__.split(".")[:2])) >= (0, 8)


def pretrained(kind: Any, folder: Path, *, mapped: bool, **options: Any) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its files lack. Progress bars are off: they are widgets."""
    logging = transformers.utils.logging
    hook = logging.set_tqdm_hook(lambda _, args, options: logging.EmptyTqdm(*args, **options))
    try:
        with nullcontext() if mapped else _unmapped():
            model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    finally:
        logging.set_tqdm_hook(hook)
    return model, sorted(report["missing_keys"])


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
def _unmapped() -> Iterator[None]:
    """Read tensors one by one, as transformers does on Windows. It has no option for that.

    A mapped file stays resident beside a copy in another type, and kills the process if it is overwritten.
    """
    module: Any = modeling_utils
    usual = getattr(module, "safe_open", None)
    if not (usual and _HAS_PREAD):
        yield
        return
    module.safe_open = lambda *args, **options: usual(*args, **{**options, "backend": "pread"})
    try:
        yield
    finally:
        module.safe_open = usual
