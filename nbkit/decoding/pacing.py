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
_FIRST_CREDIT, _MOST_CREDIT = 2.0, 8.0  # steps
_RISKED = 0.015  # of each plain step, for trying again
_ON_TRIAL = 0.2  # steps of credit
_USUAL_ROW = 0.05  # steps
_RETIME_AFTER = 16  # rounds


@dataclass(frozen=True)
class Outlook:
    """What one round of guessing is planned by. Costs are in plain steps of the large model.

    For each band of the draft's confidence, `chances` has the chance that such a guess is right, and `shares` how many
    of the guesses are such. Checking `n` guesses adds `checks[n]` to a step. A token is `worth` what one has cost of
    late. `spare` is the credit that is left after one guess.
    """

    chances: tuple[float, ...]
    shares: tuple[float, ...]
    per_guess: float
    checks: tuple[float, ...]
    worth: float
    spare: float
    on_trial: bool

    def goes_on(self, confidences: Sequence[float]) -> bool:
        """Whether more guesses are likely to pay for themselves."""
        reached = self._reached(confidences)
        best = max(self._gains(reached))
        return self._gain_with_more(len(reached), reached[-1], sum(reached), best) > best

    def to_check(self, confidences: Sequence[float]) -> int:
        """How many of these guesses are worth their rows. On trial one is, or a wrong estimate would never change."""
        gains = self._gains(self._reached(confidences))
        return max(gains.index(max(gains)), int(self.on_trial))

    def _gains(self, reached: Sequence[float]) -> list[float]:
        """From checking none of the guesses, the first, the first two, and so on."""
        expected = accumulate(reached, initial=0.0)
        return [tokens * self.worth - cost for tokens, cost in zip(expected, self.checks, strict=False)]

    def _gain_with_more(self, count: int, reached: float, tokens: float, best: float) -> float:
        """The mean gain of a round that has another guess, and may go on for as long as the draft is sure."""
        if count + 1 >= len(self.checks):
            return best
        after = [tokens + reached * chance for chance in self.chances]
        gains = [max(best, each * self.worth - self.checks[count + 1]) for each in after]
        gains[-1] = max(gains[-1], self._gain_with_more(count + 1, reached * self.chances[-1], after[-1], gains[-1]))
        return sum(map(mul, self.shares, gains)) - self.per_guess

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
        self._checks: deque[tuple[int, float]] = deque(maxlen=24)
        self._rounds: deque[tuple[float, int]] = deque(maxlen=16)  # each one's cost and tokens
        self._right, self._tried = [0.0] * _BINS, [0.0] * _BINS
        self._credit = _FIRST_CREDIT
        self._untimed = 0

    @property
    def step_s(self) -> float:
        return median(self._steps_s) if self._steps_s else 0.0

    def begin(self) -> None:
        """For a new request. Its steps take a time of their own, and it may lose little of what others spared."""
        self._credit = min(self._credit, _FIRST_CREDIT)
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
            tuple(
                (tried + prior) / (sum(self._tried) + sum(priors))
                for prior, tried in zip(priors, self._tried, strict=True)
            ),
            per_guess,
            self._check_costs(),
            worth=min(1.0, cost / tokens),
            spare=spare,
            on_trial=spare < _ON_TRIAL or len(self._checks) < 3,
        )

    def note_step(self, seconds: float) -> None:
        """The large model took a step with no guess in it."""
        self._steps_s.append(max(seconds, 1e-9))
        self._credit += _RISKED * (self._credit < _FIRST_CREDIT)
        self._untimed = 0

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
            cost, self._untimed = cost + self._check_costs()[checked], self._untimed + 1
        spared = min(right, checked)
        self._rounds.append((1 + cost, 1 + spared))
        self._credit = min(self._credit + spared - cost, _MOST_CREDIT)

    def _check_costs(self) -> tuple[float, ...]:
        """What checking each number of guesses adds to a step.

        Kernels take rows in blocks, so five rows may cost more than eight. Each number has its own times, and Theil
        and Sen's line through all of them counts as one more.
        """
        slopes = [(y - b) / (x - a) for (a, b), (x, y) in combinations(self._checks, 2) if x != a]
        per_row = max(median([*slopes, _USUAL_ROW]), 0.01)
        fixed = median(extra - rows * per_row for rows, extra in self._checks) if self._checks else 0.0
        costs = [0.0]
        for count in range(1, LONGEST_GUESS + 1):
            own = [extra for rows, extra in self._checks if rows == count]
            costs.append(max(median([*own, fixed + count * per_row]), 0.0))
        return tuple(costs)


def _bin(confidence: float) -> int:
    return min(int(confidence * _BINS), _BINS - 1)
