"""How often a private round reads each example. Training and accounting both ask here."""

import math


def sample_rate(examples: int, batch_size: int) -> float:
    """Return q, the probability that a batch holds any one example.

    >>> sample_rate(1000, 50), sample_rate(10, 50)
    (0.05, 1.0)
    """
    return min(1.0, batch_size / examples)


def steps_per_round(examples: int, batch_size: int, epochs: int, steps: int) -> int:
    """`steps`, unless 0, takes the place of `epochs`.

    >>> steps_per_round(100, 30, 2, 0), steps_per_round(100, 30, 2, 5)
    (8, 5)
    """
    return steps or epochs * math.ceil(examples / batch_size)
