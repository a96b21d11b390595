"""`%%embed`."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from IPython.core.magic import magics_class
from IPython.display import display

from nbkit.core import checks, placeholders
from nbkit.core.embedding import EmbeddingConfig, Item, checked_items, columns_of, index_of
from nbkit.core.errors import InputError
from nbkit.magics.arguments import Command, Option
from nbkit.magics.commands import GENERATE, variable_name
from nbkit.magics.declaring import NotebookMagics, magic
from nbkit.magics.watching import cell_output
from nbkit.models.base import Model
from nbkit.models.embedder import Embedder
from nbkit.models.loading import default_model
from nbkit.results.embeddings import Embeddings
from nbkit.results.views.live import LiveOutput
from nbkit.results.views.neighbours import neighbours_bundle
from nbkit.results.views.similarity import similarity_bundle, summary_view
from nbkit.results.views.text_map import map_bundle

if TYPE_CHECKING:
    import pandas as pd

_VIEWS = ("heatmap", "map", "none")

EMBED = Command(
    "%%embed",
    "[MODEL] [options]",
    """
    Embed one text a line, and show how alike they are: a heatmap and a map, or the nearest to a query.

    {{name}} is filled in from the notebook. Alone on a line, a list or a column gives one text for each of its items.
    The vectors are also in _embeddings, and the nearest texts in _neighbours.
    """,
    [
        Option(("-o", "--output"), "Store the Embeddings in this variable.", "NAME", variable_name),
        Option(("-q", "--query"), "Show the texts nearest to this one.", "TEXT"),
        Option(("-k", "--nearest"), "How many of them (5).", "K", int),
        Option(("--view",), f"Show this: {', '.join(_VIEWS)}. Repeatable.", "VIEW", choices=_VIEWS, repeats=True),
        Option(("--prefix",), 'Put this before each text, such as "passage: ".', "TEXT"),
        Option(("--query-prefix",), 'Put this before the query, such as "query: ".', "TEXT"),
        Option(("--batch-size",), f"Texts at a time ({EmbeddingConfig.batch_size}).", "N", int),
        Option(("--no-normalize",), "Keep the vectors' own lengths.", key="normalize", value=False),
        Option(("--truncate",), "Cut a text at the model's limit, in place of averaging its windows."),
        Option(("--no-truncate",), "Average its windows, as is the default.", key="truncate", value=False),
        *(GENERATE.flags[flag] for flag in ("--literal", "--profile", "--no-profile")),
    ],
)


@magics_class
class EmbedMagics(NotebookMagics):
    @magic(EMBED)
    def embed(self, line: str, cell: str) -> None:
        with cell_output() as output:
            names, options = EMBED.parse(line)
            variable, query, prefix = (options.pop(name, None) for name in ("output", "query", "query_prefix"))
            if query is None and (prefix is not None or "nearest" in options):
                raise InputError("--nearest and --query-prefix go with a query. Add --query TEXT.")
            k = checks.whole("--nearest", options.pop("nearest", 5), 1)
            views = options.pop("view", ("heatmap", "map") if query is None else ())
            profile = options.pop("profile", self.settings.profile)
            body, literal, variables = self.cells.body(cell), options.pop("literal", False), self._shell.user_ns
            hints = [hint] if not literal and (hint := placeholders.hint(body, variables)) else []
            if query is not None and not literal:
                query = self._filled(query)
            (items, index), config = self._items(body, literal), EmbeddingConfig(**options)
            model = self._model(names, output, hints)
            if query is not None:
                config = model._for_documents(config)

            def keep(embeddings: Embeddings) -> None:
                if len(embeddings):
                    self._bind(embeddings, "_embeddings", variable)
                    output.finish(summary_view(embeddings, hints))

            with self._replacing("_embeddings", "_neighbours", variable), output.showing_progress(hints):
                embeddings = model._embed(items, config, keep, index)
            if query is not None:
                self._bind(found := model.nearest(query, embeddings, k=k, prefix=prefix), "_neighbours")
                display(neighbours_bundle(found, said=embeddings.notes), raw=True)
            for view, bundle in (("heatmap", similarity_bundle), ("map", map_bundle)):
                if view in views and len(embeddings) > 1:
                    display(bundle(embeddings), raw=True)
            if profile:
                display(embeddings.profile._repr_mimebundle_(), raw=True)

    def _items(self, body: str, literal: bool) -> tuple[list[Item], pd.Index | None]:
        groups: list[Any] = []
        for line in filter(None, map(str.strip, body.split("\n"))):
            first, *others = [line] if literal else placeholders.split(line)
            value = None if others or isinstance(first, str) else self._value(first)
            if isinstance(value, (Collection, Iterator)) and not isinstance(value, str):
                groups.append(value)
            else:
                groups.append([line if literal else self._filled(line)])
        checked = [checked_items(group) for group in groups]
        if not any(checked):
            raise InputError("%%embed has no texts. Write one on each line of the cell.")
        return [item for items in checked for item in items], _joined_index(groups, checked)

    def _filled(self, text: str) -> str:
        for piece in placeholders.split(text):
            if not isinstance(piece, str) and getattr(self._value(piece), "ndim", 0) > 0:
                raise InputError(
                    f"{piece.text} is a whole column, which would become one text. "
                    "Put it alone on a line of the cell. --prefix puts words before each of its texts."
                )
        return placeholders.fill(text, self._shell.user_ns)

    def _value(self, placeholder: placeholders.Placeholder) -> object:
        value = placeholder.value(self._shell.user_ns)
        if (columns := columns_of(value)) is not None:
            raise InputError(
                f"{placeholder.text} is a table. Name one of its columns, as in "
                f'{{{{{placeholder.name}{placeholder.steps}["COLUMN"]}}}}. It has {reprlib.repr(columns)}.'
            )
        return value

    def _model(self, names: list[str], output: LiveOutput, hints: list[str]) -> Embedder:
        """A source that is not loaded as an `Embedder` yet becomes one, though it may be a server or a chat model."""
        is_source = names and not isinstance(self._shell.user_ns.get(names[0]), Model)
        if is_source and not any(isinstance(model, Embedder) for model in self.shelf.matching(names[0])):
            self.shelf.open(names[0], {"task": "embed"})
        return self.shelf.pick(Embedder, names, default_model("embed"), output, hints)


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
