"""An experiment: each of several models on each of several prompts."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from nbkit.analysis.evaluate.task import Task
from nbkit.core import checks, progress
from nbkit.core.config import ModelConfig
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.options import build
from nbkit.core.tokens import StopReason
from nbkit.engines import registry
from nbkit.models.llm import LLM
from nbkit.models.loading import load
from nbkit.models.mapping.checkpoint import Checkpoint, checked_path, open_checkpoint
from nbkit.models.mapping.resuming import RunCheckpoint
from nbkit.models.partial import keeping
from nbkit.results.evaluation import Evaluation
from nbkit.results.experiment import Experiment
from nbkit.views.live import passing_progress

_Value = TypeVar("_Value")
_MOST_RUNS = 100
_A_MODEL = 'a language model from nbkit.load, a source, or a source with its options, as in (source, {"quant": "q4_0"})'


class Contender:
    """A model that is loaded, or a source that is loaded only for its own runs. A mistyped source is refused here."""

    def __init__(self, given: object) -> None:
        self.loaded = given if isinstance(given, LLM) else None
        if self.loaded is None:
            source, options = given if isinstance(given, tuple) and len(given) == 2 else (given, {})
            if (
                isinstance(given, (list, tuple))
                and given
                and all(isinstance(x, (LLM, str, os.PathLike)) for x in given)
            ):
                raise InputError('To compare models, name them in a dict, as in {"full": full, "q4": q4}.')
            if not (isinstance(source, (str, os.PathLike)) and isinstance(options, Mapping)):
                checks.refuse("The model", _A_MODEL, given)
            self._source, self._config = source, build(ModelConfig, None, options)
            found = registry.source_for(source, None, None, self._config)
            if found.repo and not found.repo.cached_files():
                found.repo.files(())

    def open(self) -> AbstractContextManager[LLM]:
        if self.loaded is not None:
            return nullcontext(self.loaded)
        if not isinstance(model := load(self._source, config=self._config), LLM):
            model.close()
            raise InputError(f"{model.info.name} is of the kind {type(model).__name__}. Name a language model.")
        return model


def by_name(given: _Value | Mapping[Any, _Value], what: str) -> dict[str, _Value]:
    """One that is not in a dict has the empty name."""
    if not isinstance(given, Mapping):
        return {"": given}
    named = {str(name): value for name, value in given.items()}
    if not named or len(named) < len(given) or not all(name.strip() for name in named):
        raise InputError(f"Give one or more {what}, each under a name of its own.")
    return named


def tasks_of(templates: object, task_for: Callable[[Any], Task]) -> dict[str, Task]:
    if isinstance(templates, Mapping) and {"role", "content"} <= templates.keys():
        raise InputError("A dict holds templates by name, and this one is a chat message. Put messages in a list.")
    tasks: dict[str, Task] = {}
    for name, template in by_name(templates, "prompts").items():
        with _naming(name if tasks else ""):  # with the first, the fault is as likely to be the table's
            tasks[name] = task_for(template)
        if not tasks[name].scores_like(tasks[first := next(iter(tasks))]):
            raise InputError(
                f"The prompts {first} and {name} would be scored differently, since the rows are read as multiple "
                "choice for only one. Pass options= with the options' columns, or options=[] if there are none."
            )
    return tasks


class Grid:
    """The constructor checks every run as far as it can without loading a model, so that no mistake shows up late."""

    def __init__(self, models: object, tasks: Mapping[str, Task]) -> None:
        sources = by_name(models, "models")
        names = Counter(_run_name(model, prompt) for model in sources for prompt in tasks)
        self._tasks, self._count = tasks, names.total()
        if self._count > _MOST_RUNS:
            raise InputError(f"The limit is {_MOST_RUNS} runs, and these make {self._count:,}. Try fewer at a time.")
        if len(names) < self._count:
            raise InputError(f"Two runs would both be called {names.most_common(1)[0][0]}. Rename a model or a prompt.")
        self.compares = "" not in names
        """Whether the models or the prompts came in a dict, so that the result is an `Experiment`."""
        self._contenders: dict[str, Contender] = {}
        for model, source in sources.items():
            with _naming(model):
                self._contenders[model] = contender = Contender(source)
            if contender.loaded and self._count > 1:
                for prompt, task in tasks.items():
                    with _naming(_run_name(model, prompt)):
                        task.check(contender.loaded)

    def run(self, checkpoint: object) -> Evaluation | Experiment:
        """However it ends, what was finished is in the `last` of the result's class."""
        with nullcontext() if (path := checked_path(checkpoint)) is None else open_checkpoint(path) as file:
            if self.compares:
                return self._run_all(file)
            with self._contenders[""].open() as llm:
                return self._tasks[""].run(llm, RunCheckpoint(file) if file else None)

    def _run_all(self, file: Checkpoint | None) -> Experiment:
        runs: dict[str, Evaluation] = {}
        names = [_run_name(model, prompt) for model in self._contenders for prompt in self._tasks]

        def result(reason: StopReason) -> Experiment | None:
            notes = [f"{name}: " * bool(name) + hint for name, task in self._tasks.items() for hint in task.hints]
            if missing := [name for name in names if name not in runs]:
                notes.append(f"Not started: {', '.join(missing)}.")
            return replace(Experiment.of(runs), notes=tuple(notes)) if runs else None

        with keeping(result, lambda last: setattr(Experiment, "last", last), show=True) as kept, passing_progress():
            for model, contender in self._contenders.items():
                with _naming(model), _labelled(model):
                    opened = contender.open()
                with opened as llm:
                    for prompt, task in self._tasks.items():
                        self._add(runs, _run_name(model, prompt), task, llm, file)
        return kept.result

    def _add(self, runs: dict[str, Evaluation], name: str, task: Task, llm: LLM, file: Checkpoint | None) -> None:
        with _naming(name), _labelled(f"{name}, run {len(runs) + 1} of {self._count}"):
            task.run(llm, RunCheckpoint(file, name) if file else None, lambda result: runs.update({name: result}))


def _run_name(model: str, prompt: str) -> str:
    return " / ".join(filter(None, (model, prompt)))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """An error in the block says whose it is."""
    try:
        yield
    except NbkitError as error:
        if name:
            error.args = (f"{name}: {error}",)
        raise


def _labelled(label: str) -> AbstractContextManager[None]:
    """Progress in the block says whose it is."""
    if not (label and (show := progress.listener())):
        return nullcontext()
    return progress.listening(lambda state: show(replace(state, label=f"{label}: {state.label}")))
