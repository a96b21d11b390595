"""Showing a library a model's folder with another config.json."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nbkit.sources.weights import read_settings


@contextmanager
def restated(folder: Path, restate: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[Path]:
    """The folder itself if `restate` changes nothing, or else a temporary one that links to its other files."""
    settings = read_settings(folder / "config.json")
    if (changed := restate(settings)) == settings:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (view := Path(scratch, folder.resolve().name)).mkdir()
        for entry in folder.iterdir():
            if entry.name != "config.json":
                (view / entry.name).symlink_to(entry.absolute())
        (view / "config.json").write_text(json.dumps(changed))
        yield view


def with_older_layer_types(settings: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 renames Granite 4's layers when it saves, and other engines know only the released names."""
    if settings.get("model_type") != "granitemoehybrid" or not (kinds := settings.get("layer_types")):
        return dict(settings)
    renamed = {"linear_attention": "mamba", "full_attention": "attention"}
    return {**settings, "layer_types": [renamed.get(kind, kind) for kind in kinds]}
