"""The ε that a private run has spent, in each row of `metrics.csv`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fal_flower.federation.server.rounds import Outcome, Rounds
from fal_flower.runs.checkpoint import Checkpoint
from strategies.rounds import Exchange


@dataclass(frozen=True)
class Spending:
    """The accountant's time grows with the rounds, so until the `last` they are rounded up.

    It remembers its answers, and is then asked anew ever more rarely.
    """

    inner: Rounds
    epsilon: Callable[[int, Mapping[str, int]], float]
    """From the round, and the rounds charged to each client."""
    planned: Sequence[int]
    last: int

    def train(self, before: Checkpoint, exchange: Exchange) -> Outcome:
        return self.inner.train(before, exchange)

    def evaluate(self, state: Checkpoint, exchange: Exchange) -> Outcome:
        outcome, charged = self.inner.evaluate(state, exchange), state.charged
        if state.round < self.last:
            charged = {c: _rounded_up(n, self.planned[int(c)]) for c, n in charged.items()}
        spent = self.epsilon(_rounded_up(state.round, self.last), charged)
        return outcome.scoring({"dp_epsilon": spent})


def _rounded_up(count: int, planned: int) -> int:
    """Round to six binary digits, which adds at most 1 in 32, and never beyond the plan.

    >>> [_rounded_up(count, 1000) for count in (63, 65, 513, 999, 1001)]
    [63, 66, 528, 1000, 1001]
    """
    step = 1 << max(0, count.bit_length() - 6)
    return max(count, min(count + -count % step, planned))
