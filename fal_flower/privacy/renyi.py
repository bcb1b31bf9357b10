"""Rényi differential privacy (Mironov 2017), at all of a fixed set of whole orders at once."""

import math
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Curve: TypeAlias = NDArray[np.float64]
"""A Rényi divergence at each of `ORDERS`. Those of successive mechanisms add up."""

ORDERS = np.concatenate([np.arange(2, 32), np.geomspace(32, 1024, 31).round().astype(int)])

# The terms k = 2 to α of each order's binomial sum, end to end.
_ORDER = np.repeat(ORDERS, ORDERS - 1)
_K = np.concatenate([np.arange(2, order + 1) for order in ORDERS])
_LOG_FACTORIAL = np.array([math.lgamma(n + 1) for n in range(ORDERS[-1] + 1)])
_LOG_BINOMIAL = _LOG_FACTORIAL[_ORDER] - _LOG_FACTORIAL[_K] - _LOG_FACTORIAL[_ORDER - _K]


@lru_cache(maxsize=4096)
def sampled_gaussian(noise: float, rate: float) -> Curve:
    """Return one step's divergence, which holds both ways (Mironov et al. 2019, section 3.3).

    The 1 in the sum is kept apart, so that a tiny divergence is not rounded away.

    >>> sampled_gaussian(1.0, 1.0)[:3].round(9).tolist()
    [1.0, 1.5, 2.0]
    """
    from scipy.special import xlog1py  # slow to import, and few runs need it

    exponent = _K * (_K - 1) / (2 * noise**2)
    chance = _LOG_BINOMIAL + _K * np.log(rate) + xlog1py(_ORDER - _K, -rate)
    terms = chance + exponent + np.log(-np.expm1(-exponent))
    excess = np.logaddexp.reduceat(terms, np.flatnonzero(_K == 2))
    return np.asarray(np.logaddexp(0, excess) / (ORDERS - 1))


def conversion(delta: float, orders: NDArray[np.number] = ORDERS) -> Curve:
    """Return what a divergence at each order needs added, to be an epsilon (Balle et al. 2020)."""
    return np.asarray(np.log1p(-1 / orders) - np.log(delta * orders) / (orders - 1))


def epsilon(curve: Curve, delta: float) -> float:
    return max(0.0, float(np.min(curve + conversion(delta)))) if curve.any() else 0.0


def epsilon_of_two_steps(curve: Curve, delta: float) -> float:
    """Return the epsilon between two data sets that are each within `curve` of a third.

    The divergence at order α is at most (α - 1/2) / (α - 1) times that at 2α, plus that at 2α - 1
    (Mironov 2017, Proposition 11).
    """
    doubled = ORDERS[1:]
    # (α - 1) times a divergence is convex in α, so a chord lies above it.
    one_less = np.interp(doubled - 1, ORDERS, (ORDERS - 1) * curve) / (doubled - 2)
    joined = (doubled - 1) / (doubled - 2) * curve[1:] + one_less
    return max(0.0, float(np.min(joined + conversion(delta, doubled / 2))))
