"""Tab completion of options, their values, and models."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from IPython.core import completer

from nbkit import metrics
from nbkit.core.tools import MODES
from nbkit.engines.llamacpp.convert import QUANTS
from nbkit.engines.registry import backend_names
from nbkit.magics.arguments import Command
from nbkit.magics.registry import ModelRegistry
from nbkit.magics.variables import directions_in, tools_in
from nbkit.models.base import open_models
from nbkit.models.loading import default_model
from nbkit.sources.hub import cached_repos
from nbkit.sources.task import TASKS

_VALUES: dict[str, Iterable[str]] = {
    "quant": [*QUANTS, "int4", "int8", "4bit", "8bit"],
    "task": TASKS,
    "metric": metrics.__all__,
    "dtype": ("float32", "bfloat16", "float16"),
    "device": ("cpu", "cuda", "mps"),
}


def add_completion(shell: Any, registry: ModelRegistry, commands: list[Command]) -> None:
    def words(line: str, start: str) -> list[str]:
        return [word for word in _candidates(line, registry, commands, shell.user_ns) if word.startswith(start)]

    def nbkit_matcher(context: Any) -> dict[str, Any]:
        found = words(context.text_until_cursor, context.token)
        # Suppressing the other matchers keeps Python's names out of the list.
        return {"completions": [completer.SimpleCompletion(word) for word in found], "suppress": bool(found)}

    def nbkit_argument_matcher(_: str) -> list[str]:
        line = shell.Completer.text_until_cursor
        return words(line, shell.Completer.splitter.split_line(line))

    if hasattr(completer, "context_matcher"):
        shell.Completer.custom_matchers.append(completer.context_matcher(priority=100)(nbkit_matcher))
    else:  # before IPython 8.6, as on Colab
        shell.Completer.magic_arg_matchers.append(nbkit_argument_matcher)


def _candidates(line: str, registry: ModelRegistry, commands: list[Command], variables: Mapping[str, Any]) -> list[str]:
    *before, word = line.lstrip().replace("=", " ").split(" ")
    command = next((command for command in commands if before[:1] == [command.name]), None)
    if command is None:
        return []
    option = command.flags.get(before[-1])
    if option and option.name == "steer":
        return directions_in(variables)
    last_flag = next((each for each in reversed(before) if each.startswith("-")), None)
    if last_flag == "--tools" and last_flag in command.flags and not word.startswith("-"):
        return tools_in(variables)
    if option and option.name == "tool_choice":
        return [*MODES, *(name for name in before if callable(variables.get(name)) and name in tools_in(variables))]
    if option and option.metavar:
        return list(backend_names() if option.name == "backend" else option.choices or _VALUES.get(option.name, ()))
    if word.startswith("-") or len(before) > command.most_positionals:
        return [flag for flag in command.flags if flag.startswith("--")]
    loaded = [name for model in open_models() for name in (*registry.names_of(model), model.info.source)]
    return loaded if command.name == "%unload" else list(dict.fromkeys([*loaded, *cached_repos(), default_model()]))
