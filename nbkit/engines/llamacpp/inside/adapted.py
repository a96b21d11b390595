"""Whether a model's graph uses all of an adapter. Some families multiply by a weight without asking for one."""

from __future__ import annotations

from nbkit.decoding.context import Adapter
from nbkit.engines.adapters import unreachable
from nbkit.engines.llamacpp.header import read_header
from nbkit.engines.llamacpp.inside.hook import Watch
from nbkit.engines.llamacpp.inside.scratch import Loaded
from nbkit.engines.llamacpp.inside.tensors import Tensor


def require_used(loaded: Loaded, adapter: Adapter) -> None:
    used: set[str] = set()

    def visit(tensor: Tensor) -> None:
        if tensor.computed and (source := tensor.source(0)):
            used.update(source.name.decode(errors="replace").split("#"))  # a copy on a device is DEVICE#name#0

    (watch := Watch()).before.append(visit)
    with loaded.scratch(1) as scratch:
        loaded.adapters.apply(scratch.context, ((adapter.digest, 1.0),))
        scratch.decode(range(1), 0, [0], 1, watch)
    if skipped := read_header(adapter.path).tensors.keys() - used:
        raise unreachable(adapter.files.name, min(skipped).rpartition(".")[0], "llama_cpp")
