"""ONNX Runtime GenAI, which loads a folder made for it as it is, and anything else after converting it."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import replace
from pathlib import Path, PurePosixPath

from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.decoding.engine import Engine
from nbkit.engines import converting
from nbkit.engines.engine_runner import IN_PROCESS, EngineRunner
from nbkit.engines.onnx.families import for_builder
from nbkit.engines.onnx.quantized import require_buildable
from nbkit.engines.runner import Runner
from nbkit.engines.settings import wanted_quant
from nbkit.engines.spec import GENERATE_OPTIONS, EngineSpec, Opener
from nbkit.sources import conversions, weights
from nbkit.sources.config_override import restated
from nbkit.sources.generation_config import declared_in, with_genai_search
from nbkit.sources.required_files import GENAI_CONFIG
from nbkit.sources.source import Source

_BUILDER = "onnxruntime_genai.models.builder"
_PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "int8": "int8", "int4": "int4"}
_BUILT_FOR = {"cuda": "cuda", "dml": "dml", "webgpu": "webgpu", "nvtensorrtrtx": "NvTensorRtRtx"}


def _generate(source: Source, config: ModelConfig) -> Runner:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    ready = _ready_folder(source, config)
    folder, precision = (ready, None) if ready else (converted(source, config), _precision(source, config))
    end_ids = frozenset[int]() if ready else weights.folder_end_ids(source.folder)

    def open_engine() -> Engine:
        from nbkit.engines.onnx.engine import OnnxEngine

        return OnnxEngine(source, folder, precision, end_ids, config)

    search = weights.read_settings(ready / GENAI_CONFIG).get("search") if ready else None
    return EngineRunner(open_engine, config, declared=with_genai_search(declared_in(ready or source.folder), search))


def converted(source: Source, config: ModelConfig) -> Path:
    precision, provider = _precision(source, config), _provider(config)
    require_buildable(source, precision)

    def make(scratch: Path) -> Path:
        if missing := [name for name in ("onnx", "onnx_ir") if not importlib.util.find_spec(name)]:
            raise LoadError(f"Converting to ONNX needs more packages. Run: %pip install {' '.join(missing)}")
        command: list[str | Path] = ["-o", scratch / "model", "-c", scratch / "cache", "-p", precision, "-e", provider]
        command += ["--extra_options", "hf_token=false", f"hf_remote={str(source.trust_remote_code).lower()}"]
        with restated(source.folder, for_builder) as readable:
            converting.run_module(_BUILDER, [*command, "-i", readable], f"Converting {source.name} to ONNX {precision}")
        return scratch / "model"

    settings = source.settings()
    kind = f"{precision}-{provider}" + "-restated" * (for_builder(settings) != settings)
    return conversions.cached("onnx", conversions.entry_name(source, kind), make)


def _provider(config: ModelConfig) -> str:
    return _BUILT_FOR.get((config.device or "").partition(":")[0], "cpu")


def _precision(source: Source, config: ModelConfig) -> str:
    """The default is a float type, since the builder's int4 ruins a small model's distribution."""
    quant = wanted_quant(source, config) or ("f32" if _provider(config) == "cpu" else "f16")
    if quant not in _PRECISIONS:
        raise InputError(f"ONNX has no quant {quant}. Choose from {', '.join(_PRECISIONS.values())}.")
    return _PRECISIONS[quant]


def _ready_folder(source: Source, config: ModelConfig) -> Path | None:
    """The GenAI folder that the source is or holds, downloading only that one; `None` if it must be converted."""
    folders: list[str] = []
    for names in source.listings():
        if weights.has_weights(names):
            return None
        folders = [str(path.parent) for path in map(PurePosixPath, names) if path.name == GENAI_CONFIG]
        matches = [folder for folder in folders if (source.variant or "").lower() in folder.lower()]
        if len(matches) != 1:
            continue
        if config.quant or config.dtype:
            raise InputError(f"{source.name} is an ONNX model already. Leave out quant and dtype.")
        # The config comes last, so a folder that has it is whole.
        files = [name for name in names if str(PurePosixPath(name).parent) == matches[0]]
        return source.fetch(sorted(files, key=lambda name: name.endswith(GENAI_CONFIG))) / matches[0]
    if not folders:
        return None
    raise LoadError(f"{source.name} holds these ONNX models: {', '.join(folders)}. Name one after a colon.")


SPEC = EngineSpec(
    name="onnx",
    packages={"onnxruntime_genai": "onnxruntime-genai"},
    options=GENERATE_OPTIONS | {"n_threads"},
    quants="int[48]",
    ready_made=(GENAI_CONFIG,),
    capabilities=replace(IN_PROCESS, inside=False, images=False, audio=False),
    untried="run only on the CPU provider",
    generate=Opener(_generate),
    convert=converted,
)
