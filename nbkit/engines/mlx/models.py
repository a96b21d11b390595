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

from nbkit.core.errors import InputError, LoadError
from nbkit.decoding.arrays import Array
from nbkit.decoding.multimodal import Tile
from nbkit.engines.mlx.config import with_older_keys
from nbkit.engines.mlx.patches import repair, with_dense_experts
from nbkit.sources.config_override import restated
from nbkit.sources.positions import short_context
from nbkit.sources.weights import text_settings


class TextModel:
    def __init__(self, folder: Path, dtype: str | None, trust_remote_code: bool) -> None:
        try:
            with restated(folder, with_older_keys) as readable:
                self.module = self._load(readable, trust_remote_code)
        except (ValueError, TypeError, FileNotFoundError) as error:
            raise load_failure("MLX", error) from None
        if dtype:
            self.module.set_dtype(getattr(mx, dtype))
        mx.eval(self.module.parameters())
        settings = text_settings(folder)
        layers = getattr(self.module, "language_model", self.module).layers
        self.blocks, self.named = list(layers), dict(self.module.named_modules())  # before `repair` wraps any
        self.stated_heads: int = settings.get("num_attention_heads") or settings.get("n_head") or 1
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


class VisionModel(TextModel):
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


def uses_gpu(device: str | None) -> bool:
    has_gpu = mx.is_available(mx.Device(mx.gpu))
    if device in (None, "auto", "cpu"):
        return has_gpu and device != "cpu"
    if not has_gpu or device not in ("gpu", "metal", "mps", "cuda"):
        raise InputError(f"MLX has no device {device} here. Use {'gpu or ' if has_gpu else ''}cpu.")
    return True


def load_failure(library: str, error: Exception) -> LoadError:
    reason = str(error).partition("\n")[0][:200].rstrip(".: ")
    return LoadError(f"{library} cannot load this model ({reason}). Use the transformers backend.")


@contextmanager
def ending_streams_on_error() -> Iterator[None]:
    """Free MLX's streams after a failed load. Left to the thread's exit, that can abort a process that is exiting."""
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
