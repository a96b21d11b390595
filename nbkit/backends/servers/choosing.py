"""`choices` on a server that scores. Under its own grammar, it would pick token by token, and give no probabilities."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from nbkit.backends.base import Report, Request
from nbkit.core.thinking import ReplyFormat
from nbkit.core.tokens import StopReason
from nbkit.decoding.choosing import Tally, are_continuations, encoded_choices
from nbkit.decoding.prompts import PromptEncoder, ScoringPlan
from nbkit.decoding.transcript import Step

_SAID = "nbkit-answer"


def choose(
    ids: list[int],
    known: ReplyFormat,
    request: Request,
    encoder: PromptEncoder,
    n_ctx: int,
    score: Callable[[ScoringPlan, Request], Iterator[Step]],
) -> Iterator[Step | Report]:
    config, steps, endings = request.config, [], []
    end = [] if are_continuations(request.prompt or "", config, encoder, known) else _end_token(encoder)
    for choice in encoded_choices(config, encoder, len(ids), n_ctx):
        plan = ScoringPlan(ids + choice + end, len(ids), list(map(encoder.vocabulary.piece, choice + end)))
        scored = [plan.place(step, position) for position, step in enumerate(score(plan, request), plan.first)]
        steps.append(scored[: len(choice)])
        endings.append(scored[len(choice) :])
        yield Report()  # a cancelled request stops here
    tally = Tally(config, steps, endings)
    picked, ending = tally.pick()
    yield Report(choice_probs=tally.probs, paced=False)
    yield from picked
    yield Report(stop_reason=StopReason.EOS, end_token=ending)


def _end_token(encoder: PromptEncoder) -> list[int]:
    """A server lists no end tokens, so this is the one with which its template ends the assistant's turn."""
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _SAID}]
    _, found, after = encoder.template.trial(turns, False, {}).rpartition(_SAID)
    written = after.strip() if found else ""
    return encoder.continuation(written or encoder.vocabulary.special_tokens.get("eos_token", ""))[:1]
