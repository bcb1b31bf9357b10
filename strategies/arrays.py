"""Named arrays: what a model, an update and a state all are at the server."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Arrays: TypeAlias = Mapping[str, NDArray[Any]]

_NEGLIGIBLE = 1e-6  # of the largest weight
_BATCH = 2**13  # values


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


def floats(model: Arrays) -> list[str]:
    return [name for name, array in model.items() if array.dtype.kind == "f"]


class LazyArrays(Mapping[str, NDArray[Any]]):
    """Arrays that are read or computed when asked for, so that no client's model is in memory."""

    def piece(self, name: str, span: slice) -> NDArray[Any]:
        """Return a span of the flattened array. A subclass may do so without making the rest."""
        return self[name].reshape(-1)[span]

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Stack(Sequence[Arrays]):
    """Models whose `rows` cost less together than one at a time."""

    @abstractmethod
    def rows(self, name: str, span: slice) -> NDArray[np.float64]: ...


def piece(model: Arrays, name: str, span: slice) -> NDArray[Any]:
    return model.piece(name, span) if isinstance(model, LazyArrays) else model[name].ravel()[span]


def rows(models: Sequence[Arrays], name: str, span: slice) -> NDArray[np.float64]:
    """Return a span of the flattened array, with a row for each model."""
    if isinstance(models, Stack):
        return models.rows(name, span)
    values = np.empty((len(models), span.stop - span.start))
    for row, model in zip(values, models, strict=True):
        row[:] = piece(model, name, span)
    return values


def weighted_mean(models: Sequence[Arrays], weights: Iterable[float]) -> Arrays:
    """Average in float64 and in the given order, with weights that sum to 1. Dtypes are kept.

    It sums the differences from one model, so identical models average to themselves. That one has
    a real say, since the huge values of a model that has none would round the others away.

    >>> weighted_mean([{"n": np.array([0, 4])}, {"n": np.array([4, 4])}], [0.25, 0.75])
    {'n': array([3, 4])}
    """
    pairs = [(model, weight) for model, weight in zip(models, weights, strict=True) if weight]
    least = _NEGLIGIBLE * max(weight for _, weight in pairs)
    anchor = dict(pairs.pop(next(i for i, (_, w) in enumerate(pairs) if w >= least))[0])
    mean = {}
    for names in _batches(anchor):
        base = _joined(anchor, names)
        shift = np.zeros(base.shape)
        for model, weight in pairs:
            shift += weight * difference(_joined(model, names), base)
        values = base + shift
        for name in names:
            like = anchor[name]
            mean[name] = cast_like(values[: like.size].reshape(like.shape), like)
            values = values[like.size :]
    return mean


def non_finite(model: Arrays) -> list[str]:
    """Name the arrays that hold NaN or infinity."""
    suspect = (names for names in _batches(model) if not np.isfinite(_joined(model, names)).all())
    return [name for names in suspect for name in names if not np.isfinite(model[name]).all()]


def _batches(model: Arrays) -> Iterator[list[str]]:
    """Group small arrays, for which a call of NumPy costs more than its arithmetic."""
    names, size = list[str](), 0
    for name, array in model.items():
        if names and size + array.size > _BATCH:
            yield names
            names, size = [], 0
        names.append(name)
        size += array.size
    if names:
        yield names


def _joined(model: Arrays, names: Sequence[str]) -> NDArray[Any]:
    parts = [model[name].ravel() for name in names]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


@dataclass(frozen=True, eq=False)
class Untied(LazyArrays):
    """A model that lists each tied array once. `aliases` maps its other names to its first.

    >>> model = Untied({"a": np.ones(1), "b": np.zeros(1)}, {"b": "a"})
    >>> list(model), model["b"].tolist()
    (['a'], [1.0])
    """

    model: Arrays
    aliases: Mapping[str, str]

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.model[self.aliases.get(name, name)]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.model if name not in self.aliases)

    def piece(self, name: str, span: slice) -> NDArray[Any]:
        return piece(self.model, self.aliases.get(name, name), span)
