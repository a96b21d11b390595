"""The model's own final norm, head, scale and cap: the end of its graph, with every node before that skipped."""

from __future__ import annotations

from collections.abc import Sequence

import llama_cpp as lib

from nbkit.decoding.arrays import Array
from nbkit.decoding.captures import Floats
from nbkit.engines.llamacpp.inside.hook import Watch
from nbkit.engines.llamacpp.inside.scratch import Scratch
from nbkit.engines.llamacpp.inside.sites import Sites
from nbkit.engines.llamacpp.inside.tensors import Tensor


def unembed(scratch: Scratch, sites: Sites, stream: Floats) -> Sequence[Array]:
    """`scratch` is of no other use afterwards."""
    last, skipping = sites.name("stream", sites.anatomy.layers - 1), True

    def skip(tensor: Tensor) -> None:
        nonlocal skipping
        if skipping:
            tensor.skip()
            skipping = tensor.name != last

    def write(tensor: Tensor) -> None:
        with tensor.changed() as data:
            data[...] = stream.reshape(data.shape)

    watch = Watch()
    watch.before.append(skip)
    watch.after[last].append(write)
    lib.llama_memory_clear(scratch.memory, False)
    return scratch.decode(range(1), 0, [0] * len(stream), len(stream), watch)
