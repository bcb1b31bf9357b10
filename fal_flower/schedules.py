"""What changes from round to round. Rounds count from 1."""

import math

DEPEND_ON_TOTAL = ("cosine", "step")


def lr_factor(schedule: str, round_number: int, rounds: int) -> float:
    """Return the share of `lr` that a round uses.

    >>> [lr_factor("inverse", t, 100) for t in (1, 2, 4)]
    [1.0, 0.5, 0.25]
    """
    progress = (round_number - 1) / rounds
    return {
        "constant": 1.0,
        "inverse": 1 / round_number,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "step": 1.0 if progress < 0.5 else 0.1 if progress < 0.75 else 0.01,
    }[schedule]


def rho_factor(warmup: int, round_number: int) -> float:
    """Return the share of `rho` that a round trains with.

    >>> [rho_factor(4, t) for t in (1, 4, 5)]
    [0.25, 1.0, 1.0]
    """
    return min(1.0, round_number / warmup) if warmup else 1.0
