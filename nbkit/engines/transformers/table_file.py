"""An embedding table that is read from a nameless file, a row at a time, and so takes none of the process's memory."""

from __future__ import annotations

import tempfile
import threading
import weakref
from contextlib import ExitStack

import torch

from nbkit.core.files import cache_dir


class TableFile:
    """Raises `OSError` if the cache folder cannot take it."""

    def __init__(self, table: torch.Tensor) -> None:
        self.shape, self._dtype, self._lock = table.shape, table.dtype, threading.Lock()
        cache_dir().mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            self._file = stack.enter_context(tempfile.TemporaryFile(dir=cache_dir()))
            self._file.write(table.contiguous().view(torch.uint8).numpy().data)
            self._file.flush()
            weakref.finalize(self, stack.pop_all().close)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        starts = ids.flatten().tolist()
        if not all(0 <= start < self.shape[0] for start in starts):
            raise IndexError("index out of range in self")  # as torch says it
        return self._read(starts, 1).view(*ids.shape, self.shape[1])

    def __getitem__(self, span: slice) -> torch.Tensor:
        start, stop, _ = span.indices(self.shape[0])
        return self._read([start], stop - start).view(-1, self.shape[1])

    def _read(self, starts: list[int], count: int) -> torch.Tensor:
        found = torch.empty((len(starts), count * self.shape[1]), dtype=self._dtype, device="cpu")
        with self._lock:
            for start, target in zip(starts, found.view(torch.uint8).numpy(), strict=True):
                self._file.seek(start * self.shape[1] * self._dtype.itemsize)
                if self._file.readinto(target.data) != target.nbytes:
                    raise OSError(f"The model's embeddings in {cache_dir()} could not be read. Load it again.")
        return found
