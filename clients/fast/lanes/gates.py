"""ReLU and max-pooling, as one step: the largest of a floor and a window of 1, 2 or 4 values.

The backward pass needs only a bit for each value, its gate: whether it beat all before it.
"""

from collections.abc import Sequence

from clients.fast.lanes.vectors import ZERO, Masks, Value, where

WINDOWS = (1, 2, 4)


def largest(window: Sequence[Value], floor: Value, gates: Masks) -> Value:
    best = floor
    for place, value in enumerate(window):
        gates[place] = beats = value > best
        best = where(beats, value, best)
    return best


def routed(gradient: Value, window: int, gates: Masks) -> list[Value]:
    """Give the gradient to the value that `largest` took, and zero to the others."""
    shares = []
    for place in reversed(range(window)):
        shares.append(where(gates[place], gradient, ZERO))
        gradient = where(gates[place], ZERO, gradient)
    return shares[::-1]
