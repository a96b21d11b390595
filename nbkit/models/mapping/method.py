"""`LLM.map`."""

from __future__ import annotations

from typing import Any


def map_frame(self: Any, frame: Any, template: str) -> Any:
    raise NotImplementedError
