"""Aggregators: each makes one model of the clients' models.

The models may lie on a disk, so these read one array, or one slice of each model, at a time.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from strategies.arrays import Arrays, cast_like, floats, rows, weighted_mean
from strategies.weighting import Weights, normalised

Aggregator: TypeAlias = Callable[[Arrays, Sequence[Arrays], Weights], tuple[Arrays, ArrayLike]]
"""From the global model, the clients' models and their weights, to the new model and the weight
that each client really had in it."""

_SLICE, _ALL_SLICES = 2**17, 2**21  # values of each model, and of all together


def mean(start: Arrays, models: Sequence[Arrays], weights: Weights) -> tuple[Arrays, Weights]:
    return weighted_mean(models, weights), weights


def median(start: Arrays, models: Sequence[Arrays], weights: Weights) -> tuple[Arrays, Weights]:
    """Take the median of each coordinate (Yin et al. 2018). Every client has the same say.

    >>> models = [{"w": np.array([value])} for value in (1.0, 2.0, 90.0)]
    >>> median(models[0], models, normalised([1, 1, 8]))[0]
    {'w': array([2.])}
    """
    model = _by_coordinate(start, models, lambda values: np.median(values, axis=0))
    return model, normalised(np.ones(len(models)))


@dataclass(frozen=True)
class TrimmedMean:
    """Drop floor(share m) values at each end of every coordinate (Yin et al. 2018).

    The rest are averaged with their clients' weights, which Yin et al. take to be equal. No
    weight can save a value from being dropped.
    """

    share: float = 0.2

    def __call__(
        self, start: Arrays, models: Sequence[Arrays], weights: Weights
    ) -> tuple[Arrays, Weights]:
        cut = suspects(len(models), self.share)

        def trimmed(values: NDArray[np.float64]) -> Any:
            kept = values.argsort(axis=0, kind="stable")[cut : len(values) - cut]
            says = weights[kept]
            says[:, ~says.any(axis=0)] = 1
            return np.average(np.take_along_axis(values, kept, axis=0), axis=0, weights=says)

        return _by_coordinate(start, models, trimmed), weights


@dataclass(frozen=True)
class Krum:
    """Keep the model nearest to its m - f - 2 neighbours, f being floor(share m).

    From Blanchard et al. 2017. Distances cover the running statistics too, or a site could send
    honest parameters with poisoned statistics. Ties go to the earlier client.
    """

    share: float = 0.2

    def __call__(
        self, start: Arrays, models: Sequence[Arrays], weights: Weights
    ) -> tuple[Arrays, Weights]:
        count, squares = len(models), squared_distances(models, floats(start))
        neighbours = max(1, count - suspects(count, self.share) - 2)
        nearest = np.sort(squares, axis=1)[:, 1 : neighbours + 1]
        chosen = int(nearest.sum(axis=1).argmin())
        return dict(models[chosen]), normalised(np.arange(count) == chosen)


def suspects(participants: int, share: float) -> int:
    """Return how many of the participants an aggregator is ready to find lying.

    >>> suspects(10, 0.2), suspects(4, 0.2)
    (2, 0)
    """
    return min(math.floor(participants * share + 1e-9), (participants - 1) // 2)


def squared_distances(models: Sequence[Arrays], names: Iterable[str]) -> NDArray[np.float64]:
    """Return them for every pair of models, over the named arrays."""
    from scipy.spatial.distance import pdist, squareform

    squares = np.zeros(math.comb(len(models), 2))
    for name in names:
        for values in _slices(models, name, models[0][name].size):
            squares += pdist(values, "sqeuclidean")
    return np.asarray(squareform(squares))


def untrimmed_weights(
    models: Sequence[Arrays], names: Iterable[str], weights: Weights, share: float
) -> Weights:
    """Return each client's weight in `TrimmedMean(share)`, as a mean over the coordinates.

    The median is a share of 1/2. Equal values share their places, and a coordinate on which all
    clients agree does not count.

    >>> models = [{"w": np.array(values)} for values in ([1, 5], [2, 5], [90, 90])]
    >>> untrimmed_weights(models, ["w"], normalised([1, 1, 1]), 0.5).tolist()
    [0.25, 0.75, 0.0]
    """
    cut, totals = suspects(len(models), share), np.zeros(len(models))
    for name in names:
        for found in _slices(models, name, models[0][name].size):
            values = found[:, np.ptp(found, axis=0) > 0]
            kept = np.sort(values, axis=0)[cut : len(values) - cut]
            says = ((kept[0] < values) & (values < kept[-1])).astype(float)
            for edge in (kept[0], kept[-1]):
                tied = values == edge
                says = np.where(tied, (kept == edge).sum(axis=0) / tied.sum(axis=0), says)
            weighed = says * weights[:, None]
            says = np.where(weighed.any(axis=0), weighed, says)
            totals += (says / says.sum(axis=0)).sum(axis=1)
    return normalised(totals)


def _by_coordinate(
    start: Arrays, models: Sequence[Arrays], rule: Callable[[NDArray[np.float64]], Any]
) -> Arrays:
    def reduced(name: str, array: NDArray[Any]) -> NDArray[Any]:
        parts = [cast_like(rule(values), array) for values in _slices(models, name, array.size)]
        return np.concatenate(parts).reshape(array.shape) if parts else array

    return {name: reduced(name, array) for name, array in start.items()}


def _slices(models: Sequence[Arrays], name: str, size: int) -> Iterator[NDArray[np.float64]]:
    """Yield the array's values a slice at a time, with a row for each model."""
    length = max(1, min(_SLICE, _ALL_SLICES // len(models)))
    for first in range(0, size, length):
        yield rows(models, name, slice(first, min(size, first + length)))
