"""Scoring the options of an answer's enums and booleans, on a server that scores token ids."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from nbkit.core.config import GenerationConfig
from nbkit.core.tokens import StopReason, Token
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.jobs import GenerationJob
from nbkit.decoding.option_scores import OptionScorer, Row
from nbkit.decoding.prompts import PromptEncoder
from nbkit.decoding.scoring import ScoringPlan, plan_ids
from nbkit.engines.backend import Request

_LISTED = 20  # the most that vLLM gives by default


def score_options(
    job: GenerationJob, encoder: PromptEncoder, score: Callable[[ScoringPlan, Request], Iterator[Step]]
) -> None:
    """For a job that `holds_end`, once the server has sent all its tokens."""
    if job.ending is None:
        job.finish(StopReason.EOS)
    if job.done or not (prompt := job.prompt_ids):  # only the server knows the tokens of an image
        return
    request = Request(prompt=None, config=GenerationConfig(top_logprobs=_LISTED), when_done=job.when_done)
    tokens = [*job.tokens, *([job.end_token] if job.end_token else [])]
    scorer = OptionScorer(job, encoder, {index: _row(token.id, token) for index, token in enumerate(tokens)})
    for tree, path, known in scorer.probes((job.model.n_ctx or 0) - len(prompt) - 1):
        ids = [*prompt, *tree.before]
        for depth, step in enumerate(score(plan_ids([*ids, *path], len(ids) + known), request), known):
            if job.done:
                return
            tree.record(path[:depth], _row(path[depth], step))


def _row(token: int | None, scored: Token | Step) -> Row:
    row = {each.id: each.logprob for each in scored.top if each.id is not None}
    return row if token is None or scored.logprob is None else {**row, token: scored.logprob}
