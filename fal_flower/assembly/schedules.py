"""What changes as a run goes on. Rounds count from 1."""

import math


def lr_share(schedule: str, warmup: float, rounds: int, round_number: int, within: float) -> float:
    """Return the share of `lr` for a step that lies `within` its round, from 0 to 1.

    The warm-up and `linear` change at every step, and the others once a round. The schedule
    covers what the warm-up leaves of the run.

    >>> [lr_share("linear", 0.5, 2, t, within) for t in (1, 2) for within in (0.25, 0.75)]
    [0.25, 0.75, 0.75, 0.25]
    """
    rising, now = warmup * rounds, round_number - 1 + within
    if now < rising:
        return now / rising
    if schedule == "linear":
        return (rounds - now) / (rounds - rising)
    since = max(0, round_number - 1 - rising)
    progress = since / (rounds - rising)
    return {
        "constant": 1.0,
        "inverse": 1 / (1 + since),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "step": 1.0 if progress < 0.5 else 0.1 if progress < 0.75 else 0.01,
    }[schedule]


def rho_share(warmup: int, round_number: int) -> float:
    """Return the share of `rho` that a round trains with.

    >>> [rho_share(4, t) for t in (1, 4, 5)]
    [0.25, 1.0, 1.0]
    """
    return min(1.0, round_number / warmup) if warmup else 1.0
