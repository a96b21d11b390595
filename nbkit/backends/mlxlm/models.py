"""A model of mlx-lm, or of mlx-vlm, behind one call."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx

from nbkit.backends.weights import read_settings
from nbkit.core.errors import LoadError
from nbkit.decoding.arrays import Array
from nbkit.decoding.media import Tile


class TextModel:
    def __init__(self, folder: Path, dtype: str | None, trust_remote_code: bool) -> None:
        try:
            with _in_older_words(folder) as readable:
                self.module = self._load(readable, trust_remote_code)
        except (ValueError, FileNotFoundError) as error:
            reason = str(error).partition("\n")[0][:200].rstrip(".:")
            raise LoadError(f"MLX cannot load this model ({reason}). Use the transformers backend.") from None
        self._dtype = getattr(mx, dtype) if dtype else None
        if dtype:
            self.module.set_dtype(self._dtype)
        mx.eval(self.module.parameters())

    def new_cache(self) -> list[Any]:
        from mlx_lm.models.cache import make_prompt_cache

        return list(make_prompt_cache(self.module))

    def logits(self, tokens: Array, cache: Sequence[Any], tile: Tile | None = None) -> Array:
        return self.module(tokens, cache=cache)

    def _load(self, folder: Path, trust_remote_code: bool) -> Any:
        from mlx_lm.utils import load_model

        return load_model(folder, lazy=True, trust_remote_code=trust_remote_code)[0]


class SeeingModel(TextModel):
    def new_cache(self) -> list[Any]:
        from mlx_vlm.models.cache import make_prompt_cache

        return list(make_prompt_cache(self.module.language_model))

    def logits(self, tokens: Array, cache: Sequence[Any], tile: Tile | None = None) -> Array:
        if tile and tile.features is None:
            inputs = {name: mx.array(value.numpy()) for name, value in tile.inputs[1].items()}
            pixels = inputs.pop("pixel_values")
            embeddings = self.module.get_input_embeddings(tokens, pixels, **inputs).inputs_embeds
            mx.eval(embeddings)
            tile.features, tile.inputs = embeddings, None
        return self.module.language_model(tokens, inputs_embeds=tile and tile.features, cache=cache).logits

    def _load(self, folder: Path, trust_remote_code: bool) -> Any:
        before = set(os.environ)
        from mlx_vlm.utils import load_model

        for name in set(os.environ) - before:  # importing it silences transformers, in child processes too
            if name.startswith("TRANSFORMERS_"):
                del os.environ[name]
        return load_model(folder, lazy=True, trust_remote_code=trust_remote_code)


@contextmanager
def _in_older_words(folder: Path) -> Iterator[Path]:
    """transformers 5 saves `rope_parameters`. Many MLX models ignore those, and silently use a default base."""
    settings, changed = read_settings(folder / "config.json"), False
    for part in filter(None, (settings, settings.get("text_config"))):
        if "rope_theta" in (rope := part.get("rope_parameters") or {}) and part.get("rope_theta") is None:
            part["rope_theta"], changed = rope["rope_theta"], True
            if rope.get("rope_type", "default") != "default" and not part.get("rope_scaling"):
                part["rope_scaling"] = {"type": rope["rope_type"], **rope}
    if not changed:
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for entry in folder.iterdir():
            if entry.name != "config.json":
                Path(view, entry.name).symlink_to(entry.absolute())
        Path(view, "config.json").write_text(json.dumps(settings))
        yield Path(view)
