"""A bound on how far one client can move the model."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strategies.arrays import Arrays, cast_like, difference


def clipped(model: Arrays, start: Arrays, parameters: Collection[str], limit: float) -> Arrays:
    """Scale the update from `start`, so that its `parameters` have an L2 norm of at most `limit`.

    Running statistics do not count towards the norm, and are scaled with the rest.

    >>> dict(clipped({"w": np.array([3.0, 4.0])}, {"w": np.zeros(2)}, ["w"], limit=2.5))
    {'w': array([1.5, 2. ])}
    """
    squares = (np.square(difference(model[name], start[name])).sum() for name in parameters)
    norm = math.sqrt(math.fsum(squares))
    return model if norm <= limit else _Shortened(model, start, limit / norm)


@dataclass(frozen=True, eq=False)
class _Shortened(Mapping[str, NDArray[Any]]):
    """Computes each array when it is read, so that no client's model is held in memory."""

    model: Arrays
    start: Arrays
    factor: float

    def __getitem__(self, name: str) -> NDArray[Any]:
        array, base = self.model[name], self.start[name]
        if base.dtype.kind != "f":
            return array
        return cast_like(base + self.factor * difference(array, base), base)

    def __iter__(self) -> Iterator[str]:
        return iter(self.start)

    def __len__(self) -> int:
        return len(self.start)
