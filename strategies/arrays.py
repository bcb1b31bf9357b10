"""Named arrays: what a model, an update and a state all are at the server."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Arrays: TypeAlias = Mapping[str, NDArray[Any]]


def cast_like(value: ArrayLike, template: NDArray[Any]) -> NDArray[Any]:
    """Give a result the dtype of the array that it replaces, rounding if that is not a float."""
    return np.asarray(value if template.dtype.kind == "f" else np.rint(value), template.dtype)


def difference(array: NDArray[Any], base: NDArray[Any]) -> NDArray[np.float64]:
    """An infinite constant, as in an attention mask, does not differ from itself."""
    with np.errstate(invalid="ignore"):
        change = np.asarray(np.subtract(array, base, dtype=np.float64))
    if (undefined := np.isnan(change)).any():
        change[undefined & (array == base)] = 0
    return change


def weighted_mean(models: Iterable[Arrays], weights: Iterable[float]) -> Arrays:
    """Average in float64 and in the given order, with weights that sum to 1. Dtypes are kept.

    It sums the differences from the first model, so identical models average to themselves.

    >>> weighted_mean([{"n": np.array([0, 4])}, {"n": np.array([4, 4])}], [0.25, 0.75])
    {'n': array([3, 4])}
    """
    pairs = zip(models, weights, strict=True)
    first = dict(next(pairs)[0])
    shift = {name: np.zeros(array.shape) for name, array in first.items()}
    for model, weight in pairs:
        for name, base in first.items():
            shift[name] += weight * difference(model[name], base)
    return {name: cast_like(base + shift[name], base) for name, base in first.items()}
