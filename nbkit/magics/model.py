"""`%model` and `%unload`."""

from __future__ import annotations

from nbkit.core.config import ModelConfig
from nbkit.magics import listing
from nbkit.magics.arguments import Command, Flag
from nbkit.magics.cell import Cell
from nbkit.magics.flags import flags_of, variable_name
from nbkit.models.base import open_models
from nbkit.models.loading import default_model

MODEL = Command(
    "%model",
    "[SOURCE] [options]",
    [Flag("--as NAME", "Bind the model to this variable.", variable_name), *flags_of(ModelConfig)],
)
UNLOAD = Command("%unload", "[NAME]")


def load_model(cell: Cell) -> None:
    """Load a model and make it the current one. Running the line again reuses the model.

    SOURCE is a hub id, repo:Q4_K_M, a folder, a .gguf file, a server's URL, or a variable that holds one or a model.
    A LoRA adapter's folder or hub id gives its base with the adapter, and shares a base that is loaded already.
    Options with no SOURCE change the current model: %model --quant q8_0 moves it to the engine that has q8_0.
    Alone, %model lists the loaded models and the engines that are installed.
    """
    names, options, models = cell.names, cell.options, cell.models
    if not names and not options:
        cell.show(listing.listing_view(models))
        return
    variable = cell.take("as")
    if "draft_model" in options:
        options["draft_model"] = models.named(options["draft_model"])
    if names or "task" in options:
        current = models.open(names[0] if names else None, options)
    elif latest := models.latest():
        current = models.vary(latest, options)
    elif not options and (loaded := [model for model in open_models() if not model.info.changes]):  # from Python
        current = loaded[-1]
    else:
        current = models.open(cell.notebook.default_model or default_model(), options)
    models.choose(current)
    if variable:
        cell.variables[variable] = current
    cell.show(listing.ready_view(current, variable))


def unload(cell: Cell) -> None:
    """Free the model with this variable name or source; with no name, all of them.

    A model's variants go with it. Unloading a variant leaves its parent.
    """
    labels = [model.info.label for model in cell.models.unload(cell.names[0] if cell.names else None)]
    freed = ("; " if any("," in label for label in labels) else ", ").join(labels)
    cell.show(listing.line_view(f"Unloaded {freed}." if freed else "No model is loaded."))
