"""SiLU, x sigmoid(x), and its slope."""

import math

from clients.fast.lanes.vectors import ZERO, Value, as_exponent, where

_SATURATED = 60  # a sigmoid beyond this many halvings is 0 or 1, and stays clear of subnormals
_ROUNDER = 1.5 * 2**23 + 127  # a sum with this is whole, and ends in a float's biased exponent
_TAYLOR = [math.log(2) ** k / math.factorial(k) for k in range(7)]  # of 2^f, to 1e-7 within 1/2


def silu(x: Value) -> Value:
    return x * _sigmoid(x)


def silu_slope(x: Value) -> Value:
    sigmoid = _sigmoid(x)
    return sigmoid + sigmoid * (x - x * sigmoid)


def _sigmoid(x: Value) -> Value:
    """1 / (1 + 2^t), where t = -x / ln 2 is split into a whole number and a fraction."""
    t, lowest = x * -math.log2(math.e), ZERO - _SATURATED
    t = where(t > lowest, t, lowest)
    rounded = t + _ROUNDER
    fraction, power = t - (rounded - _ROUNDER), ZERO + _TAYLOR[-1]
    for coefficient in reversed(_TAYLOR[:-1]):
        power = power * fraction + coefficient
    return where(t > _SATURATED, ZERO, 1 / (power * as_exponent(rounded) + 1))
