"""The one weighted mean of models."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

State: TypeAlias = dict[str, NDArray[Any]]


def weighted_mean(models: Iterable[Mapping[str, NDArray[Any]]], weights: Iterable[float]) -> State:
    """Average in float64, with weights that sum to 1. Every array keeps its dtype.

    It sums the differences from the first model, so identical models average to themselves.

    >>> weighted_mean([{"n": np.array([0, 4])}, {"n": np.array([4, 4])}], [0.25, 0.75])
    {'n': array([3, 4])}
    """
    pairs = zip(models, weights, strict=True)
    first, _ = next(pairs)
    shift = {name: np.zeros(array.shape) for name, array in first.items()}
    for model, weight in pairs:
        for name, base in first.items():
            shift[name] += weight * np.subtract(model[name], base, dtype=np.float64)
    mean = {}
    for name, base in first.items():
        value = base + shift[name]
        mean[name] = np.asarray(value if base.dtype.kind == "f" else np.rint(value), base.dtype)
    return mean
