"""A plotly figure that shows as one bundle: the plot, script-free HTML, and text."""

from __future__ import annotations

import json
from typing import Any

from plotly.graph_objects import Figure

from nbkit.views.markup import PLOTLY


class Chart(Figure):  # type: ignore[misc]
    """Unlike a plain figure it embeds no plotly.js, and viewers without plotly's renderer get the HTML."""

    @classmethod
    def of(cls, bundle: dict[str, Any]) -> Chart:
        chart = cls(data=bundle[PLOTLY]["data"], layout=bundle[PLOTLY]["layout"])
        chart._bundle = bundle
        return chart

    def _repr_mimebundle_(self, *_: object, **__: object) -> dict[str, Any]:
        bundle: dict[str, Any] = getattr(self, "_bundle", {"text/plain": "A plotly figure"})
        return {**bundle, PLOTLY: {**bundle.get(PLOTLY, {}), **json.loads(self.to_json())}}

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self._repr_mimebundle_(), raw=True)
