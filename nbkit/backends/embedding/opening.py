"""Choosing and opening an embedding engine, after refusing the options that it cannot honour."""

from __future__ import annotations

import importlib.util

from nbkit.backends import registry
from nbkit.backends.embedding.engine import EmbeddingEngine
from nbkit.backends.embedding.local import Encoder, LocalEngine
from nbkit.backends.settings import dtype_for
from nbkit.backends.sources import Source
from nbkit.backends.weights import read_settings
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError

_LOCAL = {"quant", "dtype", "device", "n_ctx", "revision"}
_SERVER = {"model", "n_ctx", "api_key_env", "timeout", "cert", "cert_key", "ca_cert", "engine_args"}
_OPTIONS = {
    "transformers": _LOCAL | {"n_threads"},
    "llama_cpp": _LOCAL | {"n_threads", "n_gpu_layers"},
    "mlx": _LOCAL,
    "openai": _SERVER,
    "vllm": _SERVER,
}


def open_engine(source: Source, config: ModelConfig) -> EmbeddingEngine:
    backend = _backend(source, config)
    if backend not in _OPTIONS:
        raise InputError(f"The {backend} backend does not embed. Choose from {', '.join(_OPTIONS)}.")
    registry.refuse_other_options(f"{backend} embedding", _OPTIONS[backend], config)
    if (source.url is not None) != (backend in ("openai", "vllm")):
        wanted = "a model's files, not a URL" if source.url else "the URL of a running server"
        raise InputError(f"To embed, the {backend} backend takes {wanted}. Change the source or the backend.")
    if source.model is not None and backend != "transformers":
        raise InputError(f"{backend} cannot run a model in memory. Use save_pretrained, and name the folder.")
    if source.url is not None:
        from nbkit.backends.embedding.servers import open_server

        return open_server(source.url, config)
    registry.built_in_for(source, ModelConfig(backend=backend)).require()
    if backend == "llama_cpp":
        return _open_llama(source, config)
    if source.variant or (config.quant and not dtype_for(config)):
        quant = source.variant or config.quant
        raise InputError(f"{backend} cannot embed with the quant {quant}. Use dtype, or a llama_cpp quant like q8_0.")
    if backend == "mlx" and not importlib.util.find_spec("mlx_embeddings"):
        raise LoadError("Embedding on MLX needs mlx-embeddings. Run: %pip install mlx-embeddings")
    if source.model is None:
        source.folder  # noqa: B018 (downloaded on the caller's thread, where progress shows)

    def load() -> Encoder:
        if backend == "mlx":
            from nbkit.backends.embedding.mlx_encoder import MlxEncoder
            from nbkit.backends.mlxlm.models import ending_streams_on_error

            with ending_streams_on_error():
                return MlxEncoder(source, config)
        from nbkit.backends.embedding.hf_encoder import TransformersEncoder

        return TransformersEncoder(source, config)

    return LocalEngine(load)


def _backend(source: Source, config: ModelConfig) -> str:
    """MLX knows few embedding models, so it is the default only for one that was quantized for it."""
    name = registry.built_in_for(source, config).name
    if config.backend or source.model is not None or name not in ("mlx", "transformers"):
        return name
    return "mlx" if "quantization" in read_settings(source.folder / "config.json") else "transformers"


def _open_llama(source: Source, config: ModelConfig) -> EmbeddingEngine:
    from nbkit.backends.llamacpp import inspection
    from nbkit.backends.llamacpp.backend import ready_file, wanted_quant
    from nbkit.backends.llamacpp.convert import convert

    quant = wanted_quant(source, config)
    ready = ready_file(source, quant)
    path = ready or convert(source, quant)

    def load() -> Encoder:
        facts = inspection.inspect(path)
        if source.path == path and quant not in (None, facts.quant):
            raise InputError(f"{source.name} is {facts.quant}, not {quant}. Leave out quant and dtype.")

        from nbkit.backends.embedding.llama_encoder import LlamaEncoder

        return LlamaEncoder(source, path, facts, ready is None, config)

    return LocalEngine(load)
