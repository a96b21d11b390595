"""`draft_model=`: loading a draft, checking that it fits the large model, and joining the two."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nbkit.core import machine
from nbkit.core.config import ModelAgain, ModelConfig
from nbkit.core.errors import InputError, LoadError, NbkitError
from nbkit.core.options import derive
from nbkit.decoding.context import Context
from nbkit.decoding.engine import Vocabulary
from nbkit.decoding.guessing import DraftModel
from nbkit.engines import registry
from nbkit.engines.engine_runner import EngineRunner
from nbkit.engines.spec import EngineSpec
from nbkit.models.base import Model, client_of
from nbkit.models.client import LLMClient

Load = Callable[[Any, ModelConfig, Context], Any]
_THREADS = ("n_threads", "n_threads_batch")
_INHERITED = ("check_memory", "trust_remote_code")
_TOKENS_COMPARED = 500
_ALIKE = 0.9  # a vocabulary may be padded, and a fine-tune may have renamed a few tokens


@contextmanager
def opened_draft(spec: EngineSpec, task: str, config: ModelConfig, load: Load) -> Iterator[LLMClient | None]:
    """The draft, loaded first so that the large model's memory check counts it.

    If the block fails, one from a source is closed.
    """
    if (given := config.draft_model) is None:
        yield None
        return
    if task not in ("generate", "vlm"):
        raise InputError(f"A draft model guesses tokens, and the task {task} generates none. Leave out draft_model.")
    if "draft_model" not in spec.options:
        able = " or ".join(each.name for each in registry.ENGINES if "draft_model" in each.options)
        raise InputError(
            f"The {spec.name} backend cannot check a draft model's guesses. Leave out draft_model, or use {able}."
        )
    model = given if isinstance(given, Model) else _loaded(given, spec, config, load)
    try:
        client = _guessing_client(model)
        with machine.beside_draft(client.engine_runner().growth_bytes):
            yield client
    except BaseException:
        if model is not given:
            model.close()
        raise


def attach(large: Model[Any], draft: LLMClient, *, owned: bool) -> None:
    """If the draft is `owned`, closing the large model closes it. If they do not fit, the large model is closed."""
    try:
        runner = client_of(large).engine_runner()
        _require_fit(runner, draft.engine_runner())
        runner.draft = DraftModel(draft.engine_runner, draft.close if owned else lambda: None)
        runner.draft.warm_up()
    except BaseException:
        large.close()
        raise


def _require_fit(large: EngineRunner, draft: EngineRunner) -> None:
    if difference := _difference(draft.model.vocabulary, large.model.vocabulary):
        raise LoadError(
            f"The draft model {draft.info.name} has another tokenizer than {large.info.name}: {difference}. "
            "Choose a smaller model of the same family."
        )
    if not large.can_rewind():
        raise LoadError(
            f"{large.info.name} has recurrent state, which cannot take back a wrong guess. Leave out draft_model."
        )


def for_another_process(config: ModelConfig) -> ModelConfig | None:
    """`config` with how to load its draft, in place of a loaded one. `None` if that one is only in memory."""
    if not isinstance(config.draft_model, Model):
        return config
    client = client_of(config.draft_model)
    if not client.root.loaded_as:
        return None
    source, its_config = client.root.loaded_as
    return derive(config, draft_model=ModelAgain(source, its_config, client.context))


def _loaded(given: object, spec: EngineSpec, config: ModelConfig, load: Load) -> Any:
    try:
        if isinstance(given, ModelAgain):
            threads = {name: getattr(config, name) for name in _THREADS if config.n_threads}
            takes = registry.choose(
                registry.source_for(given.source, None, None, given.config), "generate", given.config
            )
            return load(given.source, derive(given.config, **_honoured(threads, takes)), given.context)
        own = _config_for(given, spec, config)
        try:
            return load(given, own, ())
        except InputError:
            if own.n_ctx is None:
                raise
        return load(given, derive(own, n_ctx=None), ())  # its context is shorter
    except NbkitError as error:
        raise LoadError(f"The draft model did not load. {error}") from None


def _config_for(source: object, spec: EngineSpec, config: ModelConfig) -> ModelConfig:
    """It runs where the large model does, unless its files or its quant name another engine."""
    own = ModelConfig(n_seq_max=1, **{name: getattr(config, name) for name in _INHERITED})
    found = registry.source_for(source, None, None, own)
    if found.url:
        raise InputError("A server cannot guess for another model. Name a hub id, a folder or a file.")
    if found.variant or found.is_file or found.ready_made_for():
        spec, large = registry.choose(found, "generate", own), spec
        same_devices = spec is large
    else:
        same_devices = True
    places = ("device", "n_gpu_layers") if same_devices else ("device",) if config.device == "cpu" else ()
    shared = {name: getattr(config, name) for name in ("n_ctx", *_THREADS, *places)}
    if shared.get("n_gpu_layers"):  # a count of the large model's layers
        shared["n_gpu_layers"] = -1
    return derive(own, backend=spec.name, **_honoured(shared, spec))


def _honoured(options: dict[str, Any], spec: EngineSpec) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in spec.options}


def _guessing_client(model: Model[Any]) -> LLMClient:
    name = model.info.label
    if not isinstance(client := client_of(model), LLMClient):
        raise InputError(f"The draft model {name} is of the kind {type(model).__name__}. Name a language model.")
    if client.closed:
        raise InputError(f"The draft model {name} has been closed. Load it again, or pass its source as draft_model.")
    if not isinstance(client.runner(), EngineRunner):
        raise InputError(
            f"The draft model {name} runs on {model.info.backend}, which gives no logits to guess from. "
            "Load it on transformers or llama_cpp."
        )
    return client


def _difference(draft: Vocabulary, large: Vocabulary) -> str | None:
    """How two vocabularies differ, unless they do so little that guesses are still of use."""
    smaller, larger = sorted((draft.size, large.size))
    compared = range(0, smaller, max(1, smaller // _TOKENS_COMPARED))
    others = [token for token in compared if draft.piece(token) != large.piece(token)]
    if len(others) > (1 - _ALIKE) * len(compared):
        token = others[len(others) // 2]
        one, other = (each.piece(token).decode(errors="backslashreplace") for each in (draft, large))
        return f"its token {token} is {one!r}, not {other!r}"
    return f"it has {draft.size:,} tokens, not {large.size:,}" if smaller < _ALIKE * larger else None
