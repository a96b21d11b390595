"""A model of mlx-lm, or of mlx-vlm, behind one call."""

from __future__ import annotations

import gc
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx

from nbkit.backends.mlxlm.older import in_older_words
from nbkit.backends.mlxlm.repairs import repair, with_dense_experts
from nbkit.backends.positions import short_context
from nbkit.backends.restating import restated
from nbkit.backends.weights import text_settings
from nbkit.core.errors import LoadError
from nbkit.decoding.arrays import Array
from nbkit.decoding.media import Tile


class TextModel:
    def __init__(self, folder: Path, dtype: str | None, trust_remote_code: bool) -> None:
        try:
            with restated(folder, in_older_words) as readable:
                self.module = self._load(readable, trust_remote_code)
        except (ValueError, TypeError, FileNotFoundError) as error:
            reason = str(error).partition("\n")[0][:200].rstrip(".:")
            raise LoadError(f"MLX cannot load this model ({reason}). Use the transformers backend.") from None
        self._dtype = getattr(mx, dtype) if dtype else None
        if dtype:
            self.module.set_dtype(self._dtype)
        mx.eval(self.module.parameters())
        settings = text_settings(folder)
        layers = getattr(self.module, "language_model", self.module).layers
        self._ropes = repair(layers, self.new_cache(), folder, settings)
        self.short_context = short_context(settings) if self._ropes else None

    def use_long_factors(self, long: bool) -> None:
        for rope in self._ropes:
            rope.long = long

    def new_cache(self) -> list[Any]:
        from mlx_lm.models.cache import make_prompt_cache

        return list(make_prompt_cache(self.module))

    def logits(self, tokens: Array, cache: Sequence[Any], tile: Tile | None = None) -> Array:
        return self.module(tokens, cache=cache)

    def _load(self, folder: Path, trust_remote_code: bool) -> Any:
        from mlx_lm.models import gpt_oss
        from mlx_lm.utils import load_model

        def sanitize(model: Any, tensors: dict[str, Array]) -> Any:
            return gpt_oss.Model.sanitize(model, with_dense_experts(tensors))

        options: dict[str, Any] = {}
        if text_settings(folder).get("model_type") == "gpt_oss":
            classes = type("Model", (gpt_oss.Model,), {"sanitize": sanitize}), gpt_oss.ModelArgs
            options["get_model_classes"] = lambda config: classes
        return load_model(folder, lazy=True, trust_remote_code=trust_remote_code, **options)[0]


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
        with keeping_verbosity():
            from mlx_vlm.utils import load_model
        return load_model(folder, lazy=True, trust_remote_code=trust_remote_code)


@contextmanager
def ending_streams_on_error() -> Iterator[None]:
    """A failed load ends its thread. Left to that end, this needs the GIL, and aborts a process that is exiting."""
    try:
        yield
    except BaseException as error:
        causes: list[BaseException] = [error]
        for cause in causes:  # their frames hold arrays and streams
            traceback.clear_frames(cause.__traceback__)
            causes += filter(None, [cause.__context__])
        gc.collect()
        mx.clear_streams()
        raise


@contextmanager
def keeping_verbosity() -> Iterator[None]:
    """Importing mlx-vlm or mlx-embeddings silences transformers, in child processes too."""
    before = set(os.environ)
    yield
    for name in set(os.environ) - before:
        if name.startswith("TRANSFORMERS_"):
            del os.environ[name]
