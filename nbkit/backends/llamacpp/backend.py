"""Opening a model with llama.cpp: a GGUF file as it is, anything else after converting it."""

from __future__ import annotations

import importlib.util
import warnings
from pathlib import Path

from nbkit.backends import positions, weights
from nbkit.backends.conversions import ConverterError
from nbkit.backends.generation_config import declared_in
from nbkit.backends.llamacpp import files, inspection
from nbkit.backends.llamacpp.convert import DEFAULT_QUANT, convert, convert_projector
from nbkit.backends.local import IN_PROCESS, EngineRunner
from nbkit.backends.needs import ADAPTER_CONFIG
from nbkit.backends.runner import Runner
from nbkit.backends.settings import dtype_for, with_variant
from nbkit.backends.sources import Source
from nbkit.backends.tasks import task_named
from nbkit.backends.tokenizer import TokenizerVocabulary, load_tokenizer
from nbkit.core.config import FLOAT_QUANTS, ModelConfig
from nbkit.core.errors import InputError, LoadError
from nbkit.core.files import user_path
from nbkit.decoding.engine import Engine

DECLARED = {"llama_cpp": IN_PROCESS}


def open_backend(source: Source, config: ModelConfig) -> Runner:
    quant = wanted_quant(source, config)
    path = ready_file(source, quant, sees=_sees(config))
    # A GGUF file has room for one end token, and a generation config may name several.
    end_ids = frozenset[int]() if path else weights.folder_end_ids(source.folder)
    windows = [] if path else positions.windows(weights.text_settings(source.folder))
    ready, path = path, path or convert(source, quant)
    projector = _projector(source, ready, quant, config)

    def open_engine() -> Engine:
        facts = inspection.inspect(path)
        if not facts.generates:
            raise LoadError(f"{path} is not a causal language model. Choose one that continues text.")
        if source.path == path and quant not in (None, facts.quant):
            raise InputError(f"{source.name} is {facts.quant}, not {quant}. Leave out quant and dtype.")
        usable = projector if projector and _fits(projector, path, config) else None

        from nbkit.backends.llamacpp.engine import LlamaEngine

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


def only_embeds(source: Source, config: ModelConfig) -> bool:
    """Whether a ready-made GGUF file is an embedding model."""
    if not importlib.util.find_spec("llama_cpp"):
        return False
    path = ready_file(source, wanted_quant(source, config), sees=_sees(config))
    return path is not None and not inspection.inspect(path).generates


def wanted_quant(source: Source, config: ModelConfig) -> str | None:
    config = with_variant(source, config)
    dtype = dtype_for(config)
    return FLOAT_QUANTS[dtype] if dtype else config.quant


def _task(config: ModelConfig) -> str | None:
    return config.task and task_named(config.task)


def _sees(config: ModelConfig) -> bool:
    """Whether the source's own projector is wanted."""
    return _task(config) != "generate" and config.projector is None


def _fits(projector: Path, model: Path, config: ModelConfig) -> bool:
    """One that nobody asked for is left out if it is unusable."""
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
    insists = _task(config) == "vlm"
    if ready is not None and source.path == ready:
        found = files.projector_for(ready.name, [entry.name for entry in ready.parent.iterdir()])
        return ready.parent / found if found else None
    try:
        if ready is None:
            return convert_projector(source, quant, insist=insists)
        found = _own_projector(source, ready.relative_to(source.fetch([])).as_posix())
        return source.fetch([found]) / found if found else None
    except LoadError as error:
        if insists:
            raise
        again = ' Only task="vlm" tries it again.' if isinstance(error, ConverterError) else ""
        warnings.warn(f"The model is loaded for text alone. {error}{again}", stacklevel=1)
        return None


def _own_projector(source: Source, model: str) -> str | None:
    """One that is at hand is as good as the same in another precision."""
    names, at_hand, related = source.all_files(), next(source.listings()), source.repo is not None
    best = files.projector_for(model, names, related=related)
    cached = files.projector_for(model, [*files.model_files(names), *at_hand], related=related)
    return cached if best and cached and files.same_but_for_quant(best, cached) else best


def ready_file(source: Source, quant: str | None, *, sees: bool = True) -> Path | None:
    """The GGUF file that the source is or holds, downloading only that one; `None` if it must be converted."""
    if source.path is not None and source.path.is_file():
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
            projector = _own_projector(source, shards[0]) if sees else None
            return source.fetch(shards, spare=[projector] if projector else []) / shards[0]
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
