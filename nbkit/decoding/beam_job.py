"""A beam search in flight. Whenever it ends, its answer is the best of those that it then has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbkit.core.config import GenerationConfig
from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason, Token
from nbkit.decoding.detokenizer import Detokenizer
from nbkit.decoding.jobs import GenerationJob
from nbkit.results.beams import Beam
from nbkit.results.generation import Generation


@dataclass(frozen=True)
class Hypothesis:
    """An answer, or the start of one. `ids` and the sums include any token that ended it. `total` has the penalties."""

    ids: tuple[int, ...]
    text: Detokenizer
    logprob: float = 0.0
    total: float = 0.0
    score: float = 0.0
    stop_reason: StopReason | None = None
    end_token: Token | None = None


class BeamJob(GenerationJob):
    """Until it ends, its `tokens` are those that every answer that may still win begins with."""

    def __init__(self, model: ModelInfo, config: GenerationConfig) -> None:
        super().__init__(model, config)
        self._settled: list[Token] = []
        self._standing: list[Hypothesis] = []

    @property
    def tokens(self) -> Sequence[Token]:
        return self._detokenizer.tokens if self.done else self._settled

    def leading(self) -> tuple[Sequence[Token], Sequence[Token]]:
        """The likeliest open beam's tokens: those that are settled, and those that may yet change."""
        with self._lock:
            return list(self.tokens), self._detokenizer.tokens[len(self.tokens) :]

    def start(self) -> Detokenizer:
        """The text that all beams go on from."""
        return self._detokenizer.fork()

    def best_of(self, answers: Sequence[Hypothesis]) -> list[Hypothesis]:
        """Under a constraint, an answer that is cut off does not meet it, and so comes after those that do."""

        def rank(each: Hypothesis) -> tuple[bool, float]:
            return bool(self.config.constraint) and each.stop_reason != StopReason.EOS, -each.score

        return sorted(answers, key=rank)[: self.config.beams]

    def note_step(self, open_beams: Sequence[Hypothesis], finished: Sequence[Hypothesis]) -> None:
        """Each list has its best first."""
        with self._lock:
            if self.done:
                return
            self._tick()
            self._standing = self.best_of([*finished, *open_beams])
            if open_beams:
                self._detokenizer = open_beams[0].text
                unsettled = (each.text.tokens[len(self._settled) :] for each in (*open_beams, *finished[:1]))
                for first, *others in zip(*unsettled, strict=False):
                    if any(other is not first for other in others):
                        break
                    self._settled.append(first)
                self._grew.notify_all()

    def finish(self, reason: StopReason, error: BaseException | None = None) -> None:
        with self._lock:
            if self._standing and not self.done:
                best = self._standing[0]
                self._detokenizer, self.end_token = best.text.fork(), best.end_token
            super().finish(reason, error)

    def result(self) -> Generation:
        answer = super().result()
        return replace(answer, _beams=tuple(_beam(each, answer) for each in self._standing))


def _beam(found: Hypothesis, best: Generation) -> Beam:
    text, reason = found.text.fork(), found.stop_reason or best.stop_reason
    if text.close() and found.stop_reason:
        reason = StopReason.STOP_SEQUENCE
    return Beam(
        answer=replace(best, tokens=text.tokens, stop_reason=reason, _format=text.format).answer,
        score=found.score,
        logprob=found.logprob,
        stop_reason=reason,
        tokens=text.tokens,
        end_token=found.end_token,
    )
