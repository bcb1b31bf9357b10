"""Who takes part in a round, and how many of them must answer."""

import math
import zlib

import numpy as np


def participants(clients: int, fraction: float, *, seed: int, server_round: int) -> list[int]:
    """Draw that `fraction` of the client numbers, rounded to the nearest and at least one.

    >>> participants(3, 1.0, seed=0, server_round=1)
    [0, 1, 2]
    """
    return _drawn(clients, fraction, seed, "participants", server_round)


def evaluated(clients: int, fraction: float, *, seed: int) -> list[int]:
    """Draw as `participants` does, but the same ones in every round, so that figures compare."""
    return _drawn(clients, fraction, seed, "evaluated")


def _drawn(clients: int, fraction: float, seed: int, purpose: str, *place: int) -> list[int]:
    # The same derivation as `clients.seeds`, which this package may not import.
    rng = np.random.default_rng([seed, zlib.crc32(purpose.encode()), *place])
    return sorted(rng.permutation(clients)[: participant_count(clients, fraction)].tolist())


def participant_count(clients: int, fraction: float) -> int:
    return max(1, math.floor(clients * fraction + 0.5))


def quorum_count(asked: int, quorum: float) -> int:
    """Return the fewest replies that make up that share of those `asked`.

    >>> quorum_count(3, 0.5), quorum_count(3, 2 / 3), quorum_count(3, 1)
    (2, 2, 3)
    """
    return max(1, math.ceil(asked * quorum - 1e-9))
