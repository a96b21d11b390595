"""The files that an ONNX graph keeps its weights in. ONNX Runtime maps them, and has no option to read them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

# A tensor's external_data entry in protobuf: the key "location", then a value after its length.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


def with_external_data(graphs: Iterable[Path]) -> set[Path]:
    """Those of the graphs that have external data, and the files that hold it."""
    found = set()
    for graph in graphs:
        data = graph.read_bytes()
        for match in _LOCATION.finditer(data):
            length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(match[1]))
            path = graph.parent / data[match.end() : match.end() + length].decode(errors="replace")
            if path not in found and path.is_file():
                found |= {graph, path}
    return found
