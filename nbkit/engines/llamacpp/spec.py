"""llama.cpp, which loads a GGUF file as it is, and anything else after converting it."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Callable
from pathlib import Path

from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.core.files import user_path
from nbkit.decoding.engine import Engine
from nbkit.engines.adapters import AdapterSupport
from nbkit.engines.converting import ConverterError
from nbkit.engines.embedding.encoder import Encoder
from nbkit.engines.engine_runner import IN_PROCESS, EngineRunner
from nbkit.engines.llamacpp import adapter_files, files, inspection
from nbkit.engines.llamacpp.convert import DEFAULT_QUANT, convert, convert_projector
from nbkit.engines.runner import Runner
from nbkit.engines.settings import wanted_quant
from nbkit.engines.spec import GENERATE_OPTIONS, WEIGHT_OPTIONS, EngineSpec, Opener
from nbkit.engines.transformers.tokenizer import TokenizerVocabulary, load_tokenizer
from nbkit.sources import positions, weights
from nbkit.sources.adapter_base import Identity, identity_of
from nbkit.sources.adapters import AdapterFiles
from nbkit.sources.generation_config import declared_in
from nbkit.sources.required_files import ADAPTER_CONFIG
from nbkit.sources.source import Source
from nbkit.sources.task import task_named


def _generate(source: Source, config: ModelConfig) -> Runner:
    quant = wanted_quant(source, config)
    path = ready_file(source, quant, with_projector=_wants_projector(config))
    # A GGUF file has room for one end token, and a generation config may name several.
    end_ids = frozenset[int]() if path else weights.folder_end_ids(source.folder)
    windows = [] if path else positions.windows(weights.text_settings(source.folder))
    ready, path = path, path or convert(source, quant)
    projector = _projector(source, ready, quant, config)

    def open_engine() -> Engine:
        facts = _inspect(source, path, quant)
        if not facts.generates:
            raise LoadError(f"{path} is not a causal language model. Choose one that continues text.")
        usable = projector if projector and _is_usable(projector, path, config) else None

        from nbkit.engines.llamacpp.engine import LlamaEngine

        # llama.cpp's SentencePiece puts a space after every special token, and the model's own may not.
        differs = not (ready or usable) and (source.folder / "tokenizer.model").exists()
        tokenizer = load_tokenizer(source.folder, config.trust_remote_code) if differs else None
        engine = LlamaEngine(source, path, usable, facts, end_ids, windows, config)
        if tokenizer is not None:
            engine.vocabulary = TokenizerVocabulary(tokenizer, engine.vocabulary.size, engine.vocabulary.end_ids)
        return engine

    return EngineRunner(open_engine, config, declared=None if ready else declared_in(source.folder))


def converted(source: Source, config: ModelConfig) -> Path:
    path = convert(source, quant := wanted_quant(source, config))
    _projector(source, None, quant, config)
    return path


def _adapter(adapter: AdapterFiles, source: Source, config: ModelConfig) -> Path:
    ready = ready_file(source, quant := wanted_quant(source, config), with_projector=False)
    model, folder = ready or convert(source, quant), None if ready else source.folder
    return adapter_files.adapter_gguf(adapter, model, folder, Path(source.name).name)


def _identity(source: Source, config: ModelConfig) -> Identity:
    ready = ready_file(source, wanted_quant(source, config), with_projector=False)
    return adapter_files.identity_of_gguf(ready, source.name, source.repo is not None) if ready else identity_of(source)


def _embed(source: Source, config: ModelConfig) -> Callable[[], Encoder]:
    quant = wanted_quant(source, config)
    ready = ready_file(source, quant)
    path = ready or convert(source, quant)

    def load() -> Encoder:
        facts = _inspect(source, path, quant)

        from nbkit.engines.llamacpp.encoder import LlamaEncoder

        return LlamaEncoder(source, path, facts, ready is None, config)

    return load


def _inspect(source: Source, path: Path, quant: str | None) -> inspection.GgufFacts:
    facts = inspection.inspect(path)
    if source.path == path and quant not in (None, facts.quant):
        raise InputError(f"{source.name} is {facts.quant}, not {quant}. Leave out quant and dtype.")
    return facts


def _ready_made_task(source: Source, config: ModelConfig) -> str:
    if not importlib.util.find_spec("llama_cpp"):
        return "generate"  # opening it then says what to install
    path = ready_file(source, wanted_quant(source, config), with_projector=_wants_projector(config))
    return "generate" if path is None or inspection.inspect(path).generates else "embed"


def _files_beside(file: Path) -> list[Path]:
    """Its other shards, and its projector."""
    if file.suffix.lower() != ".gguf":
        return []
    names = sorted(entry.name for entry in file.parent.iterdir())
    beside = [*files.pick(names, file.name.lower())[1:], files.projector_for(file.name, names)]
    return [file.with_name(name) for name in beside if name and name != file.name]


def _task(config: ModelConfig) -> str | None:
    return config.task and task_named(config.task)


def _wants_projector(config: ModelConfig) -> bool:
    """Whether the source's own projector is wanted."""
    return _task(config) != "generate" and config.projector is None


def _is_usable(projector: Path, model: Path, config: ModelConfig) -> bool:
    """An unusable projector is an error only if the user asked for it."""
    try:
        inspection.check_projector(model, projector)
    except LoadError as error:
        if config.projector is not None or config.task is not None:
            raise
        warnings.warn(f"The model is loaded for text alone. {error}", stacklevel=1)
        return False
    return True


def _projector(source: Source, ready: Path | None, quant: str | None, config: ModelConfig) -> Path | None:
    if config.projector is not None:
        return user_path(config.projector)
    if _task(config) == "generate":
        return None
    required = _task(config) == "vlm"
    if ready is not None and source.path == ready:
        found = files.projector_for(ready.name, [entry.name for entry in ready.parent.iterdir()])
        return ready.parent / found if found else None
    try:
        if ready is None:
            return convert_projector(source, quant, insist=required)
        found = _own_projector(source, ready.relative_to(source.fetch([])).as_posix())
        return source.fetch([found]) / found if found else None
    except LoadError as error:
        if required:
            raise
        again = ' Only task="vlm" tries it again.' if isinstance(error, ConverterError) else ""
        warnings.warn(f"The model is loaded for text alone. {error}{again}", stacklevel=1)
        return None


def _own_projector(source: Source, model: str) -> str | None:
    """A cached projector is preferred to downloading the same one in another precision."""
    names, local, related = source.all_files(), next(source.listings()), source.repo is not None
    best = files.projector_for(model, names, related=related)
    cached = files.projector_for(model, [*files.model_files(names), *local], related=related)
    return cached if best and cached and files.same_but_for_quant(best, cached) else best


def ready_file(source: Source, quant: str | None, *, with_projector: bool = True) -> Path | None:
    """The GGUF file that the source is or holds, downloading only that one; `None` if it must be converted."""
    if source.is_file:
        return source.path
    names: list[str] = []
    offered: list[str] = []
    for names in source.listings():
        # What is cached may be a draft head, which shows only beside the repository's other files.
        models = files.model_files([*source.all_files(), *names]) if names else []
        offered = [name for name in names if name in models]
        wanted = [quant] if quant else [DEFAULT_QUANT, "q4_k_m", *(offered if len(offered) == 1 else [])]
        among = names if quant and quant.endswith(".gguf") else offered
        if shards := next((shards for each in wanted if (shards := files.pick(among, each))), []):
            projector = _own_projector(source, shards[0]) if with_projector else None
            return source.fetch(shards, optional=[projector] if projector else []) / shards[0]
        if weights.has_weights(names):
            return None
    if offered:
        others = [name for name in names if name not in offered and files.model_files([name])]  # or perhaps draft heads
        choices = ", ".join([*sorted({(files.quant_of(name) or name) for name in offered}), *others[:8]])
        problem = f"has no whole {quant} file" if quant else "has several files"
        raise LoadError(f"{source.name} {problem}. After a colon, name one of: {choices}.")
    if (parts := [name for name in names if name.lower().endswith(".gguf")]) and ADAPTER_CONFIG not in names:
        raise LoadError(
            f"{source.name} has no model, only a draft head, a projector or a later shard, such as {parts[0]}. "
            "Name the repository or folder of the whole model."
        )
    return None


SPEC = EngineSpec(
    name="llama_cpp",
    packages={"llama_cpp": "llama-cpp-python"},
    install_note=inspection.PREBUILT,
    options=GENERATE_OPTIONS | {"n_threads", "n_threads_batch", "n_ubatch", "n_gpu_layers", "projector", "draft_model"},
    ready_made=(".gguf",),
    ready_made_task=_ready_made_task,
    files_beside=_files_beside,
    capabilities=IN_PROCESS,
    untried="not yet run on CUDA or Metal",
    generate=Opener(_generate),
    embed=Opener(_embed, WEIGHT_OPTIONS | {"n_ctx", "n_threads", "n_gpu_layers"}),
    convert=converted,
    adapters=AdapterSupport(
        formats=("peft", "gguf"),
        convert=_adapter,
        identify=_identity,
        named_base=adapter_files.named_base,
        replaces_weights=False,
    ),
)
