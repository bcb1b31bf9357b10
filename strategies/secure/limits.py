"""How many sites a sum needs, and with what weights. The config reads this, so it has no NumPy."""

from collections.abc import Collection

LEAST_SITES = 3
"""Of two contributors, each could subtract its own update from the sum."""
MOST_SITES = 256
"""With `LEAST_TOTAL`, this keeps the rounding error of a mean below 1e-4."""
LEAST_TOTAL = 0.1
MOST_RATIO = 4


def threshold(sites: int) -> int:
    """Return how many of a roster must stay to the end: over two thirds, and at least three.

    That is the paper's threshold for a server that lies and has sites on its side.

    >>> [threshold(n) for n in (3, 4, 5, 6, 10)]
    [3, 3, 4, 5, 7]
    """
    return max(LEAST_SITES, 2 * sites // 3 + 1)


def fault_in(weights: Collection[float], least: int = LEAST_SITES) -> str:
    """Say why a sum with these weights must not be made, or return nothing.

    >>> fault_in([0.5, 0.25, 0.25])
    ''
    >>> fault_in([0.5, 0.49, 0.01])
    'fewer than 3 contributors have at least 1/4 of the largest weight'
    """
    if not least <= len(weights) <= MOST_SITES:
        return f"a sum needs from {least} to {MOST_SITES} contributors, not {len(weights)}"
    if not (min(weights) >= 0 and LEAST_TOTAL <= sum(weights) <= 1 + 1e-6):
        return f"the weights must be at least 0, and sum to between {LEAST_TOTAL} and 1"
    if sorted(weights)[-least] * MOST_RATIO < max(weights) * (1 - 1e-9):
        return f"fewer than {least} contributors have at least 1/{MOST_RATIO} of the largest weight"
    return ""
