"""A scored text, as a heatmap of its tokens."""

from collections.abc import Sequence

from nbkit.results.display import view_of
from nbkit.results.scores import Scores
from nbkit.views import heatmap
from nbkit.views.generation import ENDINGS, tokens_card
from nbkit.views.markup import View, counted
from nbkit.views.report_parts import footer_line
from nbkit.views.scales import scale_named


@view_of(Scores)
def scores_view(scores: Scores, by: str = "probability", hints: Sequence[str] = ()) -> View:
    scale = scale_named(by)
    facts = [
        counted(len(scores.tokens), "token"),
        scores.logprob is not None and f"logprob {scores.logprob:.2f}",
        scores.perplexity is not None and f"perplexity {scores.perplexity:,.2f}",
        scores.profile.stop_reason and ENDINGS.get(scores.profile.stop_reason),
    ]
    body, line = heatmap.tinted(scores.tokens, scale), footer_line(scores.model, facts)
    return tokens_card([*hints, *scores.notes], body, scores.text, line, scores.tokens, scale)
