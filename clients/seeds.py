"""The root of every random stream: (seed, purpose, round, client), and nothing else."""

import zlib

import numpy as np


def seed_sequence(seed: int, purpose: str, *place: int) -> np.random.SeedSequence:
    """`place` is the round and the client, or whichever of them the stream depends on."""
    return np.random.SeedSequence([seed, zlib.crc32(purpose.encode()), *place])


def stream(seed: int, purpose: str, client: int = 0) -> np.random.Generator:
    return np.random.default_rng(seed_sequence(seed, purpose, client))
