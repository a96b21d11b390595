"""How far a draft model should guess, and whether at all, from what its guesses have cost and spared."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations
from operator import mul
from statistics import median

LONGEST_GUESS = 7
_BINS = 5
_MEMORY = 0.97  # what is left of a count after each new one
_PRIOR_GUESSES = 3
_FIRST_CREDIT, _MOST_CREDIT = 2.0, 3.0  # steps
_RISKED = 0.02  # of each plain step, for trying again
_ON_TRIAL = 0.2  # steps of credit
_USUAL_ROW = 0.05  # steps
_RETIME_AFTER = 16  # rounds


@dataclass(frozen=True)
class Outlook:
    """What one round of guessing is planned by. Costs are in plain steps of the large model.

    `chances` has, for each band of the draft's confidence, the chance that such a guess is right. Checking `n` guesses
    adds `fixed + n * per_row` to a step. A token is `worth` what one has cost of late. `spare` is
    the credit that is left after one guess.
    """

    chances: tuple[float, ...]
    usual_chance: float
    per_guess: float
    fixed: float
    per_row: float
    worth: float
    spare: float
    on_trial: bool

    def goes_on(self, confidences: Sequence[float]) -> bool:
        """Whether another guess is likely to pay for itself."""
        return self._reached(confidences)[-1] * self.usual_chance * self.worth > self.per_guess + self.per_row

    def to_check(self, confidences: Sequence[float]) -> int:
        """How many of these guesses are worth their rows. On trial one is, or a wrong estimate would never change."""
        expected = enumerate(accumulate(self._reached(confidences)), 1)
        gains = [0.0, *(tokens * self.worth - self.fixed - count * self.per_row for count, tokens in expected)]
        return max(gains.index(max(gains)), self.on_trial)

    def _reached(self, confidences: Sequence[float]) -> list[float]:
        return list(accumulate((self.chances[_bin(confidence)] for confidence in confidences), mul))


class Pacer:
    """Keeps an account of the steps that guessing has spared, less those that it has cost. It guesses while in credit.

    Each plain step adds a little credit, which bounds what a useless draft wastes. Times are medians, so that a busy
    moment is not taken for a cost.
    """

    def __init__(self) -> None:
        self._steps_s: deque[float] = deque(maxlen=3)
        self._guesses: deque[float] = deque(maxlen=7)
        self._checks: deque[tuple[int, float]] = deque(maxlen=15)
        self._rounds: deque[tuple[float, int]] = deque(maxlen=16)  # each one's cost and tokens
        self._right, self._tried = [0.0] * _BINS, [0.0] * _BINS
        self._credit = _FIRST_CREDIT
        self._untimed = 0

    @property
    def step_s(self) -> float:
        return median(self._steps_s) if self._steps_s else 0.0

    def begin(self) -> None:
        """For a new request, whose steps take a time of their own."""
        self._steps_s.clear()

    def outlook(self) -> Outlook | None:
        """`None` if the next step should be a plain one."""
        per_guess = median(self._guesses) if self._guesses else 1.0  # so the first round has one guess
        spare = self._credit - min(per_guess, _FIRST_CREDIT)
        if not self._steps_s or spare <= 0 or self._untimed >= _RETIME_AFTER:
            return None
        priors = [(band + 1) / _BINS - 0.05 for band in range(_BINS)]
        counts = zip(priors, self._right, self._tried, strict=True)
        cost, tokens = (sum(each) for each in zip((1.0, 1), *self._rounds, strict=True))
        return Outlook(
            tuple((right + _PRIOR_GUESSES * prior) / (tried + _PRIOR_GUESSES) for prior, right, tried in counts),
            (sum(self._right) + _PRIOR_GUESSES * 0.7) / (sum(self._tried) + _PRIOR_GUESSES),
            per_guess,
            *self._check_line(),
            worth=min(1.0, cost / tokens),
            spare=spare,
            on_trial=spare < _ON_TRIAL or len(self._checks) < 3,
        )

    def note_step(self, seconds: float) -> None:
        """The large model took a step with no guess in it."""
        self._steps_s.append(max(seconds, 1e-9))
        self._credit, self._untimed = min(self._credit + _RISKED, _MOST_CREDIT), 0

    def note_catching_up(self, seconds: float) -> None:
        """The draft has read what was written while it paused."""
        self._credit -= seconds / self.step_s

    def note_guesses(self, count: int, seconds: float) -> None:
        self._guesses.append(seconds / self.step_s / max(count, 1))

    def note_round(self, confidences: Sequence[float], checked: int, right: int, seconds: float | None) -> None:
        """Of these guesses, the first `checked` were fed, in a step of `seconds`, and the first `right` were right."""
        for at, confidence in enumerate(confidences[: min(right, checked) + 1]):
            self._right, self._tried = ([count * _MEMORY for count in each] for each in (self._right, self._tried))
            self._right[_bin(confidence)] += at < right
            self._tried[_bin(confidence)] += 1
        cost = max(len(confidences), 1) * median(self._guesses)
        if checked:
            if seconds is not None:
                self._checks.append((checked, seconds / self.step_s - 1))
            fixed, per_row = self._check_line()
            cost, self._untimed = cost + fixed + checked * per_row, self._untimed + 1
        spared = min(right, checked)
        self._rounds.append((1 + cost, 1 + spared))
        self._credit = min(self._credit + spared - cost, _MOST_CREDIT)

    def _check_line(self) -> tuple[float, float]:
        """What a check adds to a step, at once and for each row: Theil and Sen's line through the last few."""
        slopes = [(y - b) / (x - a) for (a, b), (x, y) in combinations(self._checks, 2) if x != a]
        per_row = max(median([*slopes, _USUAL_ROW]), 0.01)
        fixed = median(extra - rows * per_row for rows, extra in self._checks) if self._checks else 0.0
        return max(fixed, -per_row), per_row


def _bin(confidence: float) -> int:
    return min(int(confidence * _BINS), _BINS - 1)
