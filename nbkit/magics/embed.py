"""`%%embed`."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from IPython.display import display

from nbkit.core import checks, placeholders
from nbkit.core.embedding import EmbeddingConfig, Item, checked_items, columns_of, index_of
from nbkit.core.errors import InputError
from nbkit.core.tables.reading import is_column
from nbkit.magics.arguments import Command, Flag
from nbkit.magics.cell import Cell
from nbkit.magics.flags import LITERAL, PROFILE_FLAGS, flags_of, output_flag
from nbkit.models.base import Model, client_of
from nbkit.models.embedder import Embedder, for_documents
from nbkit.models.loading import default_model
from nbkit.results.embeddings import Embeddings
from nbkit.views.embeddings import map_plot, similarity_plot, summary_view
from nbkit.views.neighbours import neighbours_view

if TYPE_CHECKING:
    import pandas as pd

_VIEWS = ("heatmap", "map", "none")

EMBED = Command(
    "%%embed",
    "[MODEL] [options]",
    [
        output_flag("Embeddings"),
        Flag("-q --query TEXT", "Show the texts nearest to this one."),
        Flag("-k --nearest K", "How many of them. Default: 5.", int),
        Flag("--query-prefix TEXT", 'Put this before the query, such as `"query: "`.'),
        Flag("--view VIEW", f"Show this: {', '.join(_VIEWS)}. Repeatable.", choices=_VIEWS, repeats=True),
        *flags_of(EmbeddingConfig),
        Flag("--no-truncate", "Average its windows, as is the default.", key="truncate", value=False),
        LITERAL,
        *PROFILE_FLAGS,
    ],
)


def embed(cell: Cell) -> None:
    """Embed one text a line, and show how alike they are: a heatmap and a map, or the nearest to a query.

    {{name}} is filled in from the notebook. Alone on a line, a list or a column gives one text for each of its items.
    The vectors are also in _embeddings, and the nearest texts in _neighbours.
    """
    query, prefix = cell.take("query"), cell.take("query_prefix")
    if query is None and (prefix is not None or "nearest" in cell.options):
        raise InputError("--nearest and --query-prefix go with a query. Add --query TEXT.")
    k = checks.whole("--nearest", cell.take("nearest", 5), 1)
    views, profile = cell.take("view", ("heatmap", "map") if query is None else ()), cell.setting("profile")
    cell.hint_at_braces()
    if query is not None and not cell.literal:
        query = _filled(cell, query)
    (items, index), config = _items(cell), EmbeddingConfig(**cell.options)
    model = _model(cell)
    if query is not None:
        config = for_documents(model, config)

    def keep(embeddings: Embeddings) -> None:
        if len(embeddings):
            cell.keep("_embeddings", embeddings)
            cell.show(summary_view(embeddings, cell.hints))

    with cell.replacing("_embeddings", "_neighbours"), cell.output.showing_progress(cell.hints):
        embeddings = client_of(model).embed(items, config, keep, index)
    if query is not None:
        cell.variables["_neighbours"] = found = model.nearest(query, embeddings, k=k, prefix=prefix)
        display(neighbours_view(found, said=embeddings.notes))
    for view, plot in (("heatmap", similarity_plot), ("map", map_plot)):
        if view in views and len(embeddings) > 1:
            display(plot(embeddings))
    if profile:
        display(embeddings.profile)


def _items(cell: Cell) -> tuple[list[Item], pd.Index | None]:
    groups: list[Any] = []
    for line in filter(None, map(str.strip, cell.body.split("\n"))):
        whole = None if cell.literal else placeholders.whole(line)
        value = _value(cell, whole) if whole else None
        is_list = is_column(value) or (isinstance(value, (Collection, Iterator)) and not isinstance(value, str))
        groups.append(value if is_list else [line if cell.literal else _filled(cell, line)])
    checked = [checked_items(group) for group in groups]
    if not any(checked):
        raise InputError("%%embed has no texts. Write one on each line of the cell.")
    return [item for items in checked for item in items], _joined_index(groups, checked)


def _filled(cell: Cell, text: str) -> str:
    for piece in placeholders.split(text):
        if not isinstance(piece, str) and (is_column(value := _value(cell, piece)) or getattr(value, "ndim", 0) > 0):
            raise InputError(
                f"{piece.text} is a whole column, which would become one text. "
                "Put it alone on a line of the cell. --prefix puts words before each of its texts."
            )
    return placeholders.fill(text, cell.variables)


def _value(cell: Cell, placeholder: placeholders.Placeholder) -> object:
    value = placeholder.value(cell.variables)
    if (columns := columns_of(value)) is not None:
        raise InputError(
            f"{placeholder.text} is a table. Name one of its columns, as in "
            f'{{{{{placeholder.name}{placeholder.steps}["COLUMN"]}}}}. It has {reprlib.repr(columns)}.'
        )
    return value


def _model(cell: Cell) -> Embedder:
    """A source that is not loaded as an `Embedder` yet becomes one, though it may be a server or a chat model."""
    names = cell.names
    is_source = names and not isinstance(cell.variables.get(names[0]), Model)
    if is_source and not any(isinstance(model, Embedder) for model in cell.models.matching(names[0])):
        cell.models.open(names[0], {"task": "embed"})
    return cell.models.pick(Embedder, names, default_model("embed"), cell.output, cell.hints)


def _joined_index(groups: list[Any], checked: list[list[Item]]) -> pd.Index | None:
    """Beside a column with labels of its own, a text that has none is labelled None."""
    indexes = [index_of(group) for group in groups]
    if len(indexes) == 1:
        return indexes[0]
    if all(index is None or index.tolist() == list(range(len(index))) for index in indexes):
        return None
    import pandas as pd

    labels = ([None] * len(items) if index is None else index for index, items in zip(indexes, checked, strict=True))
    return pd.Index([label for each in labels for label in each], dtype=object, tupleize_cols=False)
