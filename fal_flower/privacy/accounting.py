"""From noise to epsilon and back, by Opacus's PRV accountant (Gopi et al. 2021)."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from fal_flower.config.privacy import LEAST_NOISE, MOST_NOISE
from fal_flower.support.errors import InputError

_LARGEST_EXACT = 500  # beyond this epsilon, the PRV accountant's grid takes gigabytes


class Charge(NamedTuple):
    """`count` uses of the Gaussian mechanism, each on a Poisson sample of this `rate`."""

    noise: float
    rate: float
    count: int  # type: ignore[assignment]


def merged(charges: Iterable[Charge]) -> tuple[Charge, ...]:
    counts: Counter[tuple[float, float]] = Counter()
    for noise, rate, count in charges:
        counts[noise, rate] += count
    return tuple(Charge(*mechanism, count) for mechanism, count in sorted(counts.items()) if count)


def epsilon(charges: Iterable[Charge], delta: float) -> float:
    """Return an upper bound on the epsilon of all the charges together."""
    return _epsilon(history, delta) if (history := merged(charges)) else 0.0


@lru_cache(maxsize=4096)
def _epsilon(history: tuple[Charge, ...], delta: float) -> float:
    # On import, Opacus sets up the root logger unless that has a handler.
    logging.root.addHandler(handler := logging.NullHandler())
    from opacus.accountants import PRVAccountant, RDPAccountant

    logging.root.removeHandler(handler)
    exact, loose = PRVAccountant(), RDPAccountant()
    exact.history = loose.history = list(history)
    with warnings.catch_warnings(action="ignore"):  # of log(0) at a rate of 1, and of RDP's orders
        bound = float(loose.get_epsilon(delta))
        if bound > _LARGEST_EXACT:
            return bound
        try:
            found = float(exact.get_epsilon(delta, eps_error=max(0.01, bound / 2000)))
        except (
            RuntimeError,
            ValueError,
        ):  # it cannot resolve this delta; Rényi's bound still holds
            return bound
    return max(0.0, min(found, bound)) if math.isfinite(found) else bound


def noise_for(budget: float, delta: float, charges: Callable[[float], Iterable[Charge]]) -> float:
    """Return the least noise, to three digits, whose `charges` stay within the budget."""

    def enough(noise: float) -> bool:
        return epsilon(charges(noise), delta) <= budget

    low = high = 1.0
    while not enough(high):
        if (high := 2 * (low := high)) > MOST_NOISE:
            raise InputError(
                f"no noise keeps this run within dp-epsilon={budget:g}; raise it, or train less"
            )
    while low == high or enough(low):
        if (low := (high := low) / 2) < LEAST_NOISE:
            return high
    while low < (middle := float(f"{math.sqrt(low * high):.3g}")) < high:
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high
