"""MLX, which reads the hub's safetensors as they are, or after quantizing them."""

from __future__ import annotations

import importlib.util
import platform
import sys
from pathlib import Path

from nbkit.core.config import FLOAT_QUANTS, ModelConfig
from nbkit.core.errors import InputError
from nbkit.decoding.engine import Engine
from nbkit.engines import converting
from nbkit.engines.adapters import AdapterSupport
from nbkit.engines.embedding.encoder import Encoder
from nbkit.engines.engine_runner import IN_PROCESS, EngineRunner
from nbkit.engines.mlx.config import uses_mlx_vlm, with_older_keys
from nbkit.engines.runner import Runner
from nbkit.engines.settings import DTYPES, is_quantized, wanted_quant
from nbkit.engines.spec import GENERATE_OPTIONS, WEIGHT_OPTIONS, EngineSpec, Opener, on_model_thread
from nbkit.sources import conversions, quantized
from nbkit.sources.config_override import restated
from nbkit.sources.generation_config import declared_in
from nbkit.sources.source import Source

_BITS = {f"{bits}bit": bits for bits in (2, 3, 4, 5, 6, 8)}
_METHODS = ("awq", "bitnet", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4", "mxfp8")  # that mlx-lm knows


def _reads(source: Source) -> bool:
    return "quantization" in source.settings() or quantized.is_readable(source, _METHODS)


def _require_readable(source: Source) -> None:
    if not _reads(source):
        raise quantized.unreadable(source, "MLX")


def _generate(source: Source, config: ModelConfig) -> Runner:
    _require_readable(source)
    quant = wanted_quant(source, config)
    folder = converted(source, config) if is_quantized(quant) else source.folder

    def open_engine() -> Engine:
        from nbkit.engines.mlx.engine import MlxEngine
        from nbkit.engines.mlx.models import ending_streams_on_error

        with ending_streams_on_error():
            return MlxEngine(source, folder, DTYPES.get(quant), config)

    return EngineRunner(open_engine, config, declared=declared_in(source.folder))


@on_model_thread
def _embed(source: Source, config: ModelConfig) -> Encoder:
    from nbkit.engines.mlx.encoder import MlxEncoder
    from nbkit.engines.mlx.models import ending_streams_on_error

    if "quantization" not in source.settings() and quantized.stored_quantization(source):
        raise quantized.unreadable(source, "MLX")
    with ending_streams_on_error():
        return MlxEncoder(source, config)


def _is_default(source: Source, task: str, config: ModelConfig) -> bool:
    """On Apple silicon, but for what transformers does better: it knows more VLMs and embedding models."""
    if task == "embed":
        return "quantization" in source.settings()
    apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    wants_torch = config.device not in (None, "auto", "gpu", "metal") or config.n_threads or config.n_threads_batch
    suits = apple_silicon and task == "generate" and not wants_torch
    return suits and bool(importlib.util.find_spec("mlx_lm")) and _reads(source)


def converted(source: Source, config: ModelConfig) -> Path:
    quant = wanted_quant(source, config) or "8bit"
    if quant not in (*_BITS, *DTYPES):
        raise InputError(f"MLX has no quant {quant}. Choose from {', '.join([*_BITS, *FLOAT_QUANTS.values()])}.")
    _require_readable(source)
    settings = source.settings()
    if bits := settings.get("quantization", {}).get("bits"):
        if bits != _BITS.get(quant):
            raise InputError(f"{source.name} is {bits}bit already. Leave out quant, or start from the full model.")
        return source.folder

    def make(scratch: Path) -> Path:
        options = ["--dtype", DTYPES[quant]] if quant in DTYPES else ["--quantize", "--q-bits", str(_BITS[quant])]
        options += ["--trust-remote-code"] * source.trust_remote_code
        library = "mlx_vlm" if uses_mlx_vlm(settings) else "mlx_lm"
        with restated(source.folder, with_older_keys) as readable:
            paths: list[str | Path] = ["--hf-path", readable, "--mlx-path", scratch / "model"]
            converting.run_module(library, ["convert", *paths, *options], f"Converting {source.name} to {quant}")
        return scratch / "model"

    return conversions.cached("mlx", conversions.entry_name(source, quant), make)


SPEC = EngineSpec(
    name="mlx",
    packages={"mlx_lm": "mlx-lm", "mlx": "mlx" if sys.platform == "darwin" else "mlx[cpu]"},
    options=GENERATE_OPTIONS,
    quants=r"\dbit",
    is_default=_is_default,
    capabilities=IN_PROCESS,
    untried="not yet run on Metal",
    generate=Opener(_generate),
    embed=Opener(_embed, WEIGHT_OPTIONS | {"n_ctx"}, packages={"mlx_embeddings": "mlx-embeddings"}, quantized=False),
    convert=converted,
    adapters=AdapterSupport(formats=("peft", "mlx")),
)
