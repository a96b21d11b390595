"""The three engines that are servers. Their clients import httpx, so they are imported on first use."""

from __future__ import annotations

from nbkit.core.config import ModelConfig
from nbkit.engines.backend import Backend, Capabilities
from nbkit.engines.embedding.engine import EmbeddingEngine
from nbkit.engines.servers import vllm_process
from nbkit.engines.spec import EngineSpec, Opener
from nbkit.sources.source import Source

_CLIENT = {"model", "n_ctx", "api_key_env", "timeout", "cert", "cert_key", "ca_cert", "engine_args"}


def _openai(source: Source, config: ModelConfig) -> Backend:
    from nbkit.engines.servers import compatible, openai

    return compatible.connect(openai.open_server, source.name, config)


def _vllm(source: Source, config: ModelConfig) -> Backend:
    from nbkit.engines.servers import vllm

    return vllm.open_vllm(source, config)


def _mindie(source: Source, config: ModelConfig) -> Backend:
    from nbkit.engines.servers import compatible, mindie

    return compatible.connect(mindie.MindIE, source.name, config)


def _embed(source: Source, config: ModelConfig) -> EmbeddingEngine:
    from nbkit.engines.servers import compatible, embedding

    return compatible.connect(embedding.open_server, source.name, config)


def _declared(backend: str) -> dict[str, Capabilities]:
    from nbkit.engines.servers import compatible, lemonade, llama_server, mindie, ollama, vllm

    kinds = {
        "openai: llama-server": llama_server.LlamaServer,
        "openai: Ollama": ollama.Ollama,
        "openai: Lemonade": lemonade.Lemonade,
        "openai: any other": compatible.CompatibleServer,
        "vllm": vllm.Vllm,
        "mindie": mindie.MindIE,
    }
    return {label: kind.capabilities for label, kind in kinds.items() if label.startswith(backend)}


_EMBED = Opener(_embed, options=_CLIENT, sources=("url",))
OPENAI = EngineSpec(
    name="openai",
    options=_CLIENT | {"n_seq_max"},
    sources=("url",),
    capabilities=lambda: _declared("openai"),
    untried="not yet run against LM Studio",
    generate=Opener(_openai),
    embed=_EMBED,
)
VLLM = EngineSpec(
    name="vllm",
    options=_CLIENT | {"n_seq_max", "dtype", "quant", "revision", "tensor_parallel_size", "gpu_memory_utilization"},
    sources=("url", "files"),
    capabilities=lambda: _declared("vllm"),
    untried="not yet run on CUDA",
    check_installed=vllm_process.status,
    generate=Opener(_vllm),
    embed=_EMBED,
)
MINDIE = EngineSpec(
    name="mindie",
    options=OPENAI.options,
    sources=("url",),
    capabilities=lambda: _declared("mindie"),
    untried="not yet run against the real engine",
    generate=Opener(_mindie),
)
