"""transformers. torch is imported on the model's thread: an interrupt during that import would break it for good."""

from __future__ import annotations

from nbkit.core.config import ModelConfig
from nbkit.decoding.engine import Engine
from nbkit.engines.adapters import AdapterSupport
from nbkit.engines.embedding.encoder import Encoder
from nbkit.engines.engine_runner import IN_PROCESS, EngineRunner
from nbkit.engines.runner import Runner
from nbkit.engines.spec import GENERATE_OPTIONS, WEIGHT_OPTIONS, EngineSpec, Opener, on_model_thread
from nbkit.engines.speech import SpeechEngine
from nbkit.engines.starting import importing
from nbkit.engines.transformers.fingerprint import ModelInMemory, global_hooks
from nbkit.engines.vision import VisionEngine
from nbkit.sources.generation_config import declared_in
from nbkit.sources.source import Source


def _generate(source: Source, config: ModelConfig) -> Runner:
    def load() -> Engine:
        with importing():
            from nbkit.engines.transformers.engine import TransformersEngine

        return TransformersEngine(source, config)

    if source.model is None:
        return EngineRunner(load, config, declared=declared_in(source.folder))
    # The user may change a model in memory at any time, so its KV cache is not reused between requests.
    own = getattr(source.model, "generation_config", None)
    return EngineRunner(load, config, reuse=False, declared=own.to_diff_dict() if own else {})


@on_model_thread
def _embed(source: Source, config: ModelConfig) -> Encoder:
    with importing():
        from nbkit.engines.transformers.encoder import TransformersEncoder

    return TransformersEncoder(source, config)


@on_model_thread
def _vision(source: Source, config: ModelConfig) -> VisionEngine:
    with importing():
        from nbkit.engines.transformers.vision import TransformersVision

    return TransformersVision(str(config.task), source, config)


@on_model_thread
def _transcribe(source: Source, config: ModelConfig) -> SpeechEngine:
    with importing():
        from nbkit.engines.transformers.whisper import Whisper

    return Whisper(source, config)


def _default_threads() -> int:
    from nbkit.engines.transformers.devices import default_threads

    return default_threads()


_OPTIONS = WEIGHT_OPTIONS | {"n_threads"}
SPEC = EngineSpec(
    name="transformers",
    packages={"transformers": "transformers", "torch": "torch"},
    options=GENERATE_OPTIONS | {"n_threads", "n_threads_batch", "draft_model"},
    sources=("files", "memory"),
    capabilities=IN_PROCESS,
    untried="not yet run on CUDA or MPS",
    default_threads=_default_threads,
    global_state=global_hooks,
    in_memory=ModelInMemory,
    adapters=AdapterSupport(formats=("peft",), packages={"peft": "peft"}),
    generate=Opener(_generate, quantized=False),
    embed=Opener(_embed, _OPTIONS | {"n_ctx"}, quantized=False),
    vision=Opener(_vision, _OPTIONS, quantized=False),
    transcribe=Opener(_transcribe, _OPTIONS, quantized=False),
)
