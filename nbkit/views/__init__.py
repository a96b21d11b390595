"""How each result looks: script-free HTML and plotly figures.

Each module imported here is named after a result, and registers its views in the table of `nbkit.results.display`.
Styles are inline, since an untrusted notebook keeps no others.
"""

from nbkit.views import (  # noqa: F401
    benchmark,
    comparison,
    embeddings,
    evaluation,
    generation,
    neighbours,
    occlusion,
    perplexity,
    profile,
    scores,
    vision,
)
