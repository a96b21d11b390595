"""The edge of `with_adapter`: an adapter is checked against the model, and becomes a variant."""

from __future__ import annotations

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbkit.core import checks, interrupts
from nbkit.core.errors import InputError, LoadError
from nbkit.decoding.context import Adapter, Context, adapters_of
from nbkit.engines.adapters import AdapterSupport
from nbkit.engines.spec import EngineSpec
from nbkit.models.base import client_of
from nbkit.models.inside.adapter_vocabulary import own_vocabulary
from nbkit.models.inside.variants import Language, with_context
from nbkit.models.origin import Origin
from nbkit.sources import adapter_base
from nbkit.sources.adapters import MERGE, AdapterFiles, find_adapter
from nbkit.views.live import passing_progress

MAX_SCALE = 1e3
_READ_BY = {"peft": "transformers", "mlx": "mlx", "gguf": "llama_cpp"}
_FORMATS = {"peft": "peft's", "mlx": "mlx-lm's", "gguf": "GGUF"}


def with_adapter(llm: Language, source: object, scale: object, revision: object, check_base: object) -> Language:
    checked, check = checks.real("scale", scale, -MAX_SCALE, MAX_SCALE), checks.flag("check_base", check_base)
    _support(_origin(llm).spec)  # before any download
    with passing_progress():
        files = find_adapter(source, None if revision is None else checks.text("revision", revision))
        return adapted(llm, files, checked, check_base=check)


def adapted(
    llm: Language, files: AdapterFiles, scale: float, *, check_base: bool, converted: Path | None = None
) -> Language:
    """`converted` is the adapter in the engine's own format, if that has been made for this model already."""
    origin, client, files = _origin(llm), client_of(llm), replace(files, unpickle=_unpickle)
    support, runner = support_for(origin.spec, files), client.engine_runner()
    if check_base:
        _require_own_base(files, support, origin)
    _require_sum(files, scale, client.context, runner.base_vocabulary.size)
    vocabulary = own_vocabulary(files, runner, support, origin.config.trust_remote_code)
    adapter = Adapter(files.digest, scale, files, converted or support.convert(files, origin.found, origin.config))
    return with_context(llm, (*client.context, adapter), {files.digest: vocabulary} if vocabulary else None)


def support_for(spec: EngineSpec, files: AdapterFiles) -> AdapterSupport:
    """Raises unless this engine can take such files here."""
    support = _support(spec)
    if files.format not in support.formats:
        raise InputError(
            f"The adapter {files.name} is in {_FORMATS[files.format]} format, which the {spec.name} backend does not "
            f"read. Load the model with backend='{_READ_BY[files.format]}'."
        )
    if missing := [package for module, package in support.packages.items() if not importlib.util.find_spec(module)]:
        raise LoadError(f"Adapters on {spec.name} need {missing[0]}. Run: %pip install {' '.join(missing)}")
    return support


def _support(spec: EngineSpec) -> AdapterSupport:
    if spec.adapters is None:
        if "url" in spec.sources:
            why = "a server has its own weights. Start it with the adapter, and load that as its model"
        else:
            why = f"it runs a fixed graph of the weights. {MERGE.rstrip('.')}"
        raise InputError(
            f"The {spec.name} backend cannot apply an adapter: {why}. "
            "Or use the backend transformers, llama_cpp or mlx."
        )
    return spec.adapters


def _unpickle(path: Path) -> dict[str, Any]:
    with interrupts.held():  # an interrupt would break the import of torch for good
        from nbkit.engines.transformers.tensor_files import unpickle
    return unpickle(path)


def _origin(llm: Language) -> Origin:
    (client := client_of(llm)).runner()  # which refuses a closed model
    if client.origin is None:
        raise InputError(f"{llm.info.name} is not from nbkit.load, so nbkit cannot apply an adapter to it.")
    return client.origin


def _require_own_base(files: AdapterFiles, support: AdapterSupport, origin: Origin) -> None:
    if (named := support.named_base(files)) is None:
        return
    source = origin.found
    loaded = adapter_base.Identity([source.name]) if origin.changed() else support.identify(source, origin.config)
    if reason := adapter_base.mismatch(named, adapter_base.locate(named, files), loaded):
        raise InputError(
            f"The adapter {files.name} was trained on {named}, and {source.name} is another model: {reason}. "
            "Load that base; or, to apply it here anyway, pass check_base=False."
        )


def _require_sum(files: AdapterFiles, scale: float, context: Context, tokens: int) -> None:
    """Low-rank changes add up, and can be scaled. One adapter that does more can lie beneath them."""

    def more(each: AdapterFiles) -> str | None:
        return each.beyond_low_rank() or ("rows for new tokens" if (each.table_rows() or 0) > tokens else None)

    if (what := more(files)) is None:
        return
    if scale != 1:
        raise InputError(f"The adapter {files.name} has {what}, which cannot be scaled. Leave out scale.")
    if other := next((each.files for each in adapters_of(context) if more(each.files)), None):
        raise InputError(
            f"The adapter {files.name} has {what}, and {other.name} has {more(other)}. Only one such adapter can be "
            "in a stack. Apply each to the base alone."
        )
