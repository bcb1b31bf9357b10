"""What a few seeds can say of a mean."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

ALPHA, POWER, MOST_SEEDS = 0.05, 0.8, 1000


class Estimate(NamedTuple):
    """A mean with its 95% t interval and its standard deviation, which need two values."""

    mean: float
    low: float
    high: float
    seeds: int
    std: float

    @property
    def p_value(self) -> float:
        """Of the two-sided test that the true mean is zero."""
        if self.std == 0:
            return float(self.mean == 0)
        t = abs(self.mean) / self.std * math.sqrt(self.seeds)
        return float(2 * stats.t.sf(t, self.seeds - 1))

    def verdict(self, p_value: float) -> str:
        """On the claim that the true mean is above zero."""
        if not p_value < ALPHA:
            return "inconclusive"
        return "supported" if self.mean > 0 else "contradicted"

    def seeds_needed(self, tests: int) -> float:
        """Return the seeds that would settle it four times in five, were mean and spread true."""
        if not (self.std > 0 and self.mean):
            return math.nan
        seeds = np.arange(self.seeds + 1, MOST_SEEDS + 1)
        bar = stats.t.isf(ALPHA / tests / 2, seeds - 1)
        enough = stats.nct.sf(bar, seeds - 1, abs(self.mean) / self.std * np.sqrt(seeds)) >= POWER
        return float(seeds[enough.argmax()]) if enough.any() else math.inf


def estimate(values: Iterable[float]) -> Estimate:
    """Leave out NaNs, and estimate the mean.

    >>> [round(figure, 2) for figure in estimate([1, 2, 3])]
    [2.0, -0.48, 4.48, 3, 1.0]
    """
    known = np.array([value for value in values if not math.isnan(value)])
    mean, std, margin = float(known.mean()) if len(known) else math.nan, math.nan, math.nan
    if len(known) > 1:
        std = float(known.std(ddof=1))
        margin = float(stats.t.isf(ALPHA / 2, len(known) - 1)) * std / math.sqrt(len(known))
    return Estimate(mean, mean - margin, mean + margin, len(known), std)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust for the number of tests (Holm 1979). A NaN is no test.

    >>> holm([0.04, 0.01, math.nan, 0.03])
    [0.06, 0.03, nan, 0.06]
    """
    order = sorted((p, place) for place, p in enumerate(p_values) if not math.isnan(p))
    adjusted, highest = [math.nan] * len(p_values), 0.0
    for rank, (p, place) in enumerate(order):
        adjusted[place] = highest = max(highest, min(1.0, (len(order) - rank) * p))
    return adjusted
