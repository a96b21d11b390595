"""The models of one notebook: which is current, and what a name refers to."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Mapping
from typing import Any

from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, LoadError, did_you_mean
from nbkit.core.files import user_path
from nbkit.core.options import build
from nbkit.decoding.context import adapters_of
from nbkit.engines import registry
from nbkit.magics.arguments import Stray
from nbkit.models.base import Kind, Model, client_of, open_models
from nbkit.models.llm import LLM
from nbkit.models.loading import load_sharing, load_whole
from nbkit.sources.adapters import find_adapter
from nbkit.sources.hub import cached_repos
from nbkit.views.live import LiveOutput

AnyModel = Model[Any]


class ModelRegistry:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._loaded: dict[tuple[str | None, ModelConfig], AnyModel] = {}
        self._chosen: list[AnyModel] = []
        self._by_default: weakref.WeakSet[AnyModel] = weakref.WeakSet()
        self._used: weakref.ref[AnyModel] | None = None

    def choose(self, model: AnyModel) -> None:
        self._by_default.discard(model)
        self._chosen = [*(other for other in self._chosen if other is not model and not other.closed), model]

    def current(self, kind: type[Kind]) -> Kind | None:
        """The model of this kind that was chosen last."""
        return next((model for model in self._chosen[::-1] if isinstance(model, kind) and not model.closed), None)

    def use(self, model: Kind) -> Kind:
        """Note that a cell runs on this model."""
        self._used = weakref.ref(model)
        return model

    def latest(self) -> AnyModel | None:
        """What `%model` means with no source: the user's last choice, or else the model that a cell used last."""
        chosen, used = self.current(Model), self._used and self._used()
        return used if used and not used.closed and (chosen is None or chosen in self._by_default) else chosen

    def is_current(self, model: AnyModel) -> bool:
        return model is self.current(LLM if isinstance(model, LLM) else type(model))

    def pick(self, kind: type[Kind], names: list[str], default: str, output: LiveOutput, hints: list[str]) -> Kind:
        """The model that a cell names, or else the current one of this kind, or else the default, with a hint."""
        if names:
            return self.find(names[0], kind)
        if (model := self.current(kind)) is None:
            hints.append(f"No model was chosen, so this uses {default}. Pick another with %model.")
            with output.showing_progress(hints):
                self.choose(model := self.find(default, kind))
            self._by_default.add(model)
        return self.use(model)

    def pick_for_images(self, names: list[str], default: str, output: LiveOutput, hints: list[str]) -> LLM:
        """A default text model is not the user's choice, so it gives way to the default one that sees."""
        current = self.current(LLM)
        if names or (current and (current not in self._by_default or current.capabilities.images)):
            return self.pick(LLM, names, default, output, hints)
        if not self.matching(default):
            hints.append(f"No model was chosen, so images go to {default}. Pick another with %model.")
        with output.showing_progress(hints):
            return self.find(default, LLM)

    def open(self, name: str | None, options: Mapping[str, Any]) -> AnyModel:
        """What `%model NAME options` means. The same line gives the same model."""
        value = None if name is None else self.named(name)
        if isinstance(value, Model):
            return self.vary(value, options)
        key = (value, build(ModelConfig, None, options))
        if key not in self._loaded or self._loaded[key].closed or _is_retrained(self._loaded[key]):
            try:
                self._loaded[key] = load_sharing(value, None, key[1], self._base)
            except LoadError as error:
                if name is None or not name.isidentifier() or name in self._variables:
                    raise
                hint = did_you_mean(name, [each for model in open_models() for each in self.names_of(model)])
                raise LoadError(f"There is no variable called {name}.{hint} As a source: {error}") from None
        return self.use(self._loaded[key])

    def _base(self, source: str, config: ModelConfig) -> AnyModel:
        """An adapter's base: the model that is loaded from there, with these options, or else a new one."""
        asked = {name: value for name, value in vars(config).items() if value != getattr(ModelConfig(), name)}
        for model in sorted(open_models(), key=self.is_current)[::-1]:
            origin = client_of(model).origin
            if isinstance(model, LLM) and origin and origin.source == source and not client_of(model).parent:
                draft = recipe[1].draft_model if (recipe := self._recipe(model)) else None
                own = {**vars(origin.config), "backend": model.info.backend, "draft_model": draft}
                if origin.spec.adapters and not origin.changed() and all(own[name] == asked[name] for name in asked):
                    return model
        self._loaded[source, config] = load_whole(source, config)
        return self._loaded[source, config]

    def _recipe(self, model: AnyModel) -> tuple[Any, ModelConfig] | None:
        """The source and options that it was loaded with."""
        return next((key for key, loaded in self._loaded.items() if loaded is model), client_of(model).loaded_as)

    def vary(self, model: AnyModel, options: Mapping[str, Any]) -> AnyModel:
        """What `%model options` means: the current model, loaded as before but for these. It takes its place."""
        if not options:
            return model
        recipe = self._recipe(model)
        if client_of(model).parent and recipe is None:
            raise InputError(
                f"That is a variant ({', '.join(model.info.changes)}), which has no weights of its own to load. "
                f"Load its source with those options, and make the variant again: %model {model.info.source} ..."
            )
        if recipe is None:
            raise InputError(f"{model.info.name} was made in memory, so it cannot be loaded again. Name a source.")
        source, config = recipe
        source = source and os.fspath(source)
        if source and options.keys() & {"quant", "dtype"}:
            source = _without_variant(source)
        varied = self.open(source, vars(registry.varied(config, model.info.backend, options)))
        if varied is not model and not self.names_of(model) and not variants_of(model):
            model.close()
        return varied

    def find(self, name: str, kind: type[Kind]) -> Kind:
        """What a cell's MODEL means: a variable, a model that is loaded from that source, or a source to load."""
        matches = sorted(self.matching(name), key=lambda model: (isinstance(model, kind), self.is_current(model)))
        model = matches[-1] if matches else self.open(name, {})
        if not isinstance(model, kind):
            raise InputError(
                f"{name} is of the kind {type(model).__name__}, and this magic needs the kind {kind.__name__}. "
                "Name another model."
            )
        return self.use(model)

    def unload(self, name: str | None) -> list[AnyModel]:
        """Returns the models that were closed. A variant goes with its parent, and leaves it if it goes alone."""
        before = open_models()
        models = before if name is None else self.matching(name) or self.matching(name, variants=True)
        if name is not None and name not in self._variables:
            # A source spares the copies that have a name of their own, while there are others.
            models = [model for model in models if not self.names_of(model)] or models
        if name is not None and not models:
            known = ", ".join(each for model in open_models() for each in self.names_of(model) or [model.info.source])
            raise InputError(
                f"No loaded model is called {name}. " + (f"Loaded: {known}." if known else "None is loaded.")
            )
        for model in models:
            model.close()
        return [model for model in before if model.closed]

    def names_of(self, model: AnyModel) -> list[str]:
        return [name for name, value in self._variables.items() if value is model and not name.startswith("_")]

    def matching(self, name: str, *, variants: bool = False) -> list[AnyModel]:
        """The model in a variable, or those from a source. A source does not mean their `variants` unless asked."""
        value = self._variables.get(name, name)
        if isinstance(value, Model):
            return [] if value.closed else [value]
        source = os.fspath(value) if isinstance(value, (str, os.PathLike)) else name
        given = [model for (typed, _), model in self._loaded.items() if typed == source]  # such as a server's URL
        models = [model for model in open_models() if variants or not client_of(model).parent]
        return [model for model in models if model in given or source in (model.info.source, model.info.name)]

    def named(self, name: str) -> AnyModel | str:
        """The model in a variable, or else the source that the name is or holds."""
        value = self._variables.get(name, name)
        if isinstance(value, Model):
            if value.closed:
                raise InputError(f"{name} has been unloaded. Run the cell that loads it again.")
            return value
        if isinstance(name, Stray) and not _is_plainly_a_source(value):
            raise InputError(name.mistake)
        if isinstance(value, (str, os.PathLike)):
            return str(os.fspath(value))
        if os.path.exists(name):  # noqa: PTH110
            return name
        raise InputError(
            f"{name} holds a {type(value).__name__}, not an nbkit model or a source. "
            "For a transformers model, use nbkit.load(model, tokenizer=tokenizer)."
        )


def variants_of(model: AnyModel) -> list[AnyModel]:
    return [other for other in open_models() if client_of(other).parent is client_of(model)]


def _is_retrained(model: AnyModel) -> bool:
    """Whether it was loaded from an adapter's folder, which has other files now."""
    adapters = [each.files for each in adapters_of(client_of(model).context)] if isinstance(model, LLM) else []
    return any(each.revision is None and find_adapter(each.address).digest != each.digest for each in adapters)


def _without_variant(source: str) -> str:
    """`repo` of `repo:Q4_K_M`."""
    if (named := re.fullmatch(r"(..+):[\w./-]+", source)) is None or "://" in source:
        return source
    return source if os.path.exists(user_path(source)) else named[1]  # noqa: PTH110


def _is_plainly_a_source(value: object) -> bool:
    """Decided without asking the hub, so that stray words of a prompt are never sent to it."""
    if not isinstance(value, (str, os.PathLike)):
        return False
    path = user_path(source := _without_variant(os.fspath(value)))
    if os.path.isfile(path):  # noqa: PTH113
        return path.suffix.lower() in (".gguf", ".sbs", ".onnx")
    return os.path.isdir(path) or bool(re.fullmatch(r"\S+/\S+", source)) or source in cached_repos()  # noqa: PTH112
