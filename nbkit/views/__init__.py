"""How each result looks: script-free HTML and plotly figures.

Each module imported here is named after a result, and registers its views in the table of `nbkit.results.display`.
Styles are inline, since an untrusted notebook keeps no others.
"""

from nbkit.views import (  # noqa: F401
    activations,
    attention,
    attribution,
    beams,
    benchmark,
    comparison,
    confusion,
    direction,
    embeddings,
    evaluation,
    experiment,
    generation,
    head,
    lens,
    neighbours,
    occlusion,
    page,
    patching,
    perplexity,
    profile,
    samples,
    scores,
    vision,
)
