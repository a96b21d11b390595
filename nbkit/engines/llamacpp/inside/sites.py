"""Finding the stream, the heads and the attention weights among a graph's nodes, whose names differ by family."""

from __future__ import annotations

import ctypes
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import llama_cpp as lib

from nbkit.core.errors import InputError
from nbkit.decoding.captures import EMBEDDING, Anatomy
from nbkit.engines.llamacpp import native
from nbkit.engines.llamacpp.inside.hook import Watch
from nbkit.engines.llamacpp.inside.scratch import Loaded
from nbkit.engines.llamacpp.inside.tensors import Tensor

FLASH_ATTENTION = b"FLASH_ATTN_EXT"
KEY_CACHE = re.compile(rb"cache_\w*k_l\d+")
_TOKENS = 3
_STREAMS = (rb"nemotron_h_block_out-\d+", rb"l_out-\d+")  # Nemotron-H has an l_out too, which is not its stream
_OUTPUT_PROJECTION = re.compile(rb"blk\.\d+\.attn_output\.weight")
_COPY = re.compile(rb"^[^#]*#(.*)#\d+$")  # a tensor on its way to another device
_PER_LAYER_INPUTS = b"inp_per_layer"


@dataclass(frozen=True)
class Sites:
    """The nodes to watch. What was not found beyond doubt is left out, and is refused when it is asked for."""

    family: str
    anatomy: Anatomy
    names: dict[tuple[str, int], bytes]
    """By site and layer."""
    key_caches: dict[int, bytes]
    """For each layer with attention, the cache that it reads, which may be another layer's."""
    per_layer_inputs: bytes | None
    """What Gemma 4 makes of the embedding for every block, beside the stream."""
    controlled: frozenset[int]
    """The layers where llama.cpp adds a control vector to the stream, and to nothing else. Never 0."""
    has_long_rope: bool

    def name(self, site: str, layer: int) -> bytes:
        if (site, layer) not in self.names:
            what = {"stream": "the stream", "heads": "the heads' outputs", "attention": "the attention weights"}[site]
            where = "before layer 0" if layer == EMBEDDING else f"of layer {layer}"
            raise _not_found(f"{what} {where}", self.family)
        return self.names[site, layer]


@dataclass(eq=False)
class _Node:
    name: bytes
    operation: bytes
    shape: tuple[int, ...]
    sources: list[_Node] = field(default_factory=list)
    in_block: bool = False
    """Whether it is, or depends on, a weight of some block."""

    def has_rows_of(self, width: int) -> bool:
        return self.shape[0] == width and math.prod(self.shape) == width * _TOKENS

    def ancestors(self, stop: _Node | None = None) -> set[_Node]:
        found: set[_Node] = set()
        waiting = [self]
        while waiting:
            new = {source for source in waiting.pop().sources if source is not stop} - found
            found |= new
            waiting += new
        return found


def find_sites(loaded: Loaded) -> Sites:
    family, width = native.metadata(loaded.model, "general.architecture"), lib.llama_model_n_embd(loaded.model)
    nodes = _trace(loaded, width)
    streams = next(filter(None, ([node for node in nodes if re.fullmatch(name, node.name)] for name in _STREAMS)), [])
    if not (_is_stream(streams, width) and _ends_the_blocks(streams[-1], nodes)):
        raise _not_found("one residual stream that runs through every block", family)
    found = {("stream", layer): node for layer, node in enumerate(streams)}
    heads, caches, controlled = [], {}, set()
    for layer, stream in enumerate(streams):
        block = {stream, *stream.ancestors(streams[layer - 1] if layer else None)}
        if layer and [node for node in block if _adds_control_vector(node, width)] == [stream]:
            controlled.add(layer)
        attentions = [node for node in block if _is_attention(node)]
        if len(attentions) > 1:
            raise _not_found(f"a single attention in layer {layer}", family)
        heads.append(sum(node.shape[1 if node.operation == FLASH_ATTENTION else 2] for node in attentions))
        if attentions and (cache := _key_cache(attentions[0])):
            found["attention", layer], caches[layer] = attentions[0], cache
        outputs = _only(node.sources[1] for node in block if _is_output_projection(node))
        if attentions and outputs and outputs.has_rows_of(outputs.shape[0]) and not outputs.shape[0] % heads[-1]:
            found["heads", layer] = outputs
    beside = next((node for node in nodes if node.name == _PER_LAYER_INPUTS), None)
    if embedding := _embedding(streams[0], beside, width):
        found["stream", EMBEDDING] = embedding
    counts = Counter(node.name for node in nodes)
    names = {key: node.name for key, node in found.items() if counts[node.name] == 1 and node.name[:5] != b"node_"}
    names |= {key: FLASH_ATTENTION for key, node in found.items() if node.operation == FLASH_ATTENTION}
    long_rope = any(b"rope_factors_" in source.name for node in nodes for source in node.sources)
    anatomy = Anatomy(width, tuple(heads))
    return Sites(family, anatomy, names, caches, beside.name if beside else None, frozenset(controlled), long_rope)


def _trace(loaded: Loaded, width: int) -> list[_Node]:
    """The nodes that are computed for a few tokens, in their order, with control vectors of zeros."""
    nodes: dict[int, _Node] = {}
    named: dict[bytes, _Node] = {}

    def node_of(tensor: Tensor) -> _Node:
        name = _COPY.sub(rb"\1", tensor.name)
        known = nodes.get(ctypes.addressof(tensor)) or (named.get(name) if name != tensor.name else None)
        return known or _Node(name, tensor.operation, tuple(tensor.ne), in_block=name.startswith(b"blk."))

    def visit(tensor: Tensor) -> None:
        if tensor.computed:
            node = node_of(tensor)
            node.sources = [node_of(source) for at in range(len(tensor.src)) if (source := tensor.source(at))]
            node.in_block = any(source.in_block for source in node.sources)
            nodes[ctypes.addressof(tensor)] = named[node.name] = node

    (watch := Watch()).before.append(visit)
    with loaded.scratch(_TOKENS) as scratch:
        layers = lib.llama_model_n_layer(loaded.model)
        lib.llama_set_adapter_cvec(scratch.context, (ctypes.c_float * 1)(), 0, width, 1, layers)
        scratch.decode(range(1), 0, [0] * _TOKENS, _TOKENS, watch)
    return list(nodes.values())


def _is_stream(streams: list[_Node], width: int) -> bool:
    """Whether these are one for each block, and no other such tensor of a block reaches the next."""
    if not streams or [int(node.name.rpartition(b"-")[2]) for node in streams] != list(range(len(streams))):
        return False
    blocks = [streams[0].ancestors(), *(after.ancestors(before) for before, after in pairwise(streams))]
    shared = (node for one, other in pairwise(blocks) for node in one & other)
    bypassed = any(node.in_block and node.has_rows_of(width) for node in shared)
    return not bypassed and all(node.has_rows_of(width) for node in streams)


def _ends_the_blocks(stream: _Node, nodes: list[_Node]) -> bool:
    """A tensor from the middle of the last block would lead to the model's own logits too."""
    after = (each for node in nodes if node.name == b"result_output" for each in node.ancestors(stream))
    return not any(node.name.startswith(b"blk.") for node in after)


def _embedding(first: _Node, beside: _Node | None, width: int) -> _Node | None:
    """What block 0 adds to. Nothing else may be projected from it, but for `beside`."""
    block = {first, *first.ancestors(beside)}
    sums = (node for node in block if node.operation == b"ADD" and node.in_block)
    found = _only(term for node in sums for term in node.sources if not term.in_block and term.has_rows_of(width))
    if found and found.operation == b"GET_ROWS" and found.sources[0].sources:  # a last block keeps only some rows
        found = found.sources[0]
    projected = (node for node in block if node.operation == b"MUL_MAT" and not node.in_block)
    return None if any(found in node.ancestors() for node in projected) else found


def _adds_control_vector(node: _Node, width: int) -> bool:
    terms = node.sources[1:] if node.operation == b"ADD" else []
    return any(term.shape == (width, 1, 1, 1) and not (term.sources or term.in_block) for term in terms)


def _is_attention(node: _Node) -> bool:
    return node.operation == FLASH_ATTENTION or (node.operation == b"SOFT_MAX" and node.name.startswith(b"kq_soft_max"))


def _is_output_projection(node: _Node) -> bool:
    return node.operation == b"MUL_MAT" and bool(_OUTPUT_PROJECTION.fullmatch(node.sources[0].name))


def _key_cache(attention: _Node) -> bytes | None:
    """The cache whose cells are this attention's keys, just as they lie."""
    node = attention.sources[1] if attention.operation == FLASH_ATTENTION else attention
    while node.sources and node.operation != b"CONCAT":
        node = node.sources[0]
    return node.name if KEY_CACHE.fullmatch(node.name) else None


def _only(nodes: Iterable[_Node]) -> _Node | None:
    distinct = set(nodes)
    return distinct.pop() if len(distinct) == 1 else None


def _not_found(what: str, family: str) -> InputError:
    return InputError(f"nbkit cannot find {what} in llama.cpp's {family} models. Use the transformers backend.")
