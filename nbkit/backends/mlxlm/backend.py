"""Opening a model with mlx-lm, which reads the hub's safetensors as they are, and quantizing one for it."""

from __future__ import annotations

import sys
from pathlib import Path

from nbkit.backends import conversions, weights
from nbkit.backends.generation_config import declared_in
from nbkit.backends.local import IN_PROCESS, EngineRunner
from nbkit.backends.mlxlm.families import sees
from nbkit.backends.mlxlm.older import in_older_words
from nbkit.backends.restating import restated
from nbkit.backends.runner import Runner
from nbkit.backends.settings import dtype_for, with_variant
from nbkit.backends.sources import Source
from nbkit.core.config import FLOAT_QUANTS, ModelConfig
from nbkit.core.errors import InputError
from nbkit.decoding.engine import Engine

DECLARED = {"mlx": IN_PROCESS}
_BITS = {f"{bits}bit": bits for bits in (2, 3, 4, 5, 6, 8)}


def open_backend(source: Source, config: ModelConfig) -> Runner:
    config = with_variant(source, config)
    dtype = dtype_for(config)
    folder = converted(source, config) if config.quant and not dtype else source.folder

    def open_engine() -> Engine:
        from nbkit.backends.mlxlm.engine import MlxEngine
        from nbkit.backends.mlxlm.models import ending_streams_on_error

        with ending_streams_on_error():
            return MlxEngine(source, folder, dtype, config)

    return EngineRunner(open_engine, config, declared=declared_in(source.folder))


def converted(source: Source, config: ModelConfig) -> Path:
    config = with_variant(source, config)
    quant, dtype = config.quant or "8bit", dtype_for(config)
    if quant not in _BITS and not dtype:
        raise InputError(f"MLX has no quant {quant}. Choose from {', '.join([*_BITS, *FLOAT_QUANTS.values()])}.")
    if bits := weights.read_settings(source.folder / "config.json").get("quantization", {}).get("bits"):
        if bits != _BITS.get(quant):
            raise InputError(f"{source.name} is {bits}bit already. Leave out quant, or start from the full model.")
        return source.folder

    def make(scratch: Path) -> Path:
        options = ["--dtype", dtype] if dtype else ["--quantize", "--q-bits", str(_BITS[quant])]
        options += ["--trust-remote-code"] * source.trust_remote_code
        library = "mlx_vlm" if sees(weights.read_settings(source.folder / "config.json")) else "mlx_lm"
        with restated(source.folder, in_older_words) as readable:
            paths: list[str | Path] = ["--hf-path", readable, "--mlx-path", scratch / "model"]
            conversions.run(
                [sys.executable, "-m", library, "convert", *paths, *options], f"Converting {source.name} to {quant}"
            )
        return scratch / "model"

    return conversions.cached("mlx", conversions.entry_name(source, quant), make)
