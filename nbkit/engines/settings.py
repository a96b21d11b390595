"""What a `ModelConfig` means to every in-process engine."""

from __future__ import annotations

from nbkit.core.config import FLOAT_QUANTS, ModelConfig
from nbkit.core.errors import InputError
from nbkit.core.options import build
from nbkit.sources.source import Source

DEFAULT_N_CTX = 8192
CPU_CHUNK = 64
GPU_CHUNK = 512
DTYPES: dict[str | None, str] = {quant: dtype for dtype, quant in FLOAT_QUANTS.items()}
"""The dtype of each quant that is a float type."""
_DEFAULT_SEQUENCES = 16
_SMALL_POOL_BYTES = 200_000_000


def context_length(config: ModelConfig, trained: int | None) -> int:
    if config.n_ctx is None:
        return min(trained or DEFAULT_N_CTX, DEFAULT_N_CTX)
    if trained and config.n_ctx > trained:
        raise InputError(f"n_ctx is {config.n_ctx}, but this model's context ends at {trained}. Lower n_ctx.")
    return config.n_ctx


def sequence_limits(config: ModelConfig, n_ctx: int, token_bytes: int) -> tuple[int, int]:
    """How many sequences run at once, and how many tokens they may hold together.

    With `n_seq_max`, each has a whole context. By default they share about one, so batching costs no more memory.
    """
    if config.n_seq_max:
        return config.n_seq_max, config.n_seq_max * n_ctx
    return _DEFAULT_SEQUENCES, max(n_ctx, min(_DEFAULT_SEQUENCES * n_ctx, _SMALL_POOL_BYTES // max(token_bytes, 1)))


def is_quantized(quant: str | None) -> bool:
    return quant not in (None, *DTYPES)


def dtype_for(config: ModelConfig) -> str | None:
    """The float type asked for, whether as `dtype` or as a `quant` such as f32."""
    implied = DTYPES.get(config.quant)
    if config.quant and config.dtype and implied != config.dtype:
        raise InputError(f"quant is {config.quant} but dtype is {config.dtype}. Pass only one of them.")
    return config.dtype or implied


def wanted_quant(source: Source, config: ModelConfig) -> str | None:
    """The quant asked for, whether as `quant`, as `dtype` or after the colon in the source."""
    if source.variant:
        named = build(ModelConfig, config, {"quant": source.variant})
        if config.quant not in (None, named.quant):
            raise InputError(f"{source.name} already names a quantization. Leave out quant.")
        config = named
    return FLOAT_QUANTS[dtype] if (dtype := dtype_for(config)) else config.quant
