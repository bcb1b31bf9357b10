"""The one clean form that every reader produces."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fal_flower.data import columns as tables
from fal_flower.data.cache import concatenated, converted
from fal_flower.data.columns import Column
from fal_flower.data.labels import LabelGroups, Names, sorted_classes
from fal_flower.data.limits import check_size
from fal_flower.data.majority import disagreement
from fal_flower.data.mapped import Inputs, Mapped, blocks
from fal_flower.data.signal_arrays import Range, kind_of
from fal_flower.support.errors import InputError

Pixels: TypeAlias = NDArray[Any]
Rows: TypeAlias = NDArray[np.intp]
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Labelled:
    """Examples, with each one's label as text and, if the data says, its site.

    `inputs` is images, signals or volumes with the channels first (uint8, or float32 in [0, 1]), or
    the raw cells of a table's `columns`. Large inputs stay on disk, so go through them by `blocks`.
    """

    inputs: Inputs
    labels: Names
    sites: Names | None = None
    columns: tuple[Column, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Rows | slice) -> "Labelled":
        sites = None if self.sites is None else self.sites[rows]
        return Labelled(self.inputs[rows], self.labels[rows], sites, self.columns)

    @property
    def shape(self) -> Shape:
        return self.inputs.shape[1:]

    @property
    def cells(self) -> tables.Cells:
        """A table's inputs, which are always in memory."""
        return np.asarray(self.inputs)

    def counts(self) -> dict[str, int]:
        names, counts = np.unique(self.labels, return_counts=True)
        return dict(zip(names.tolist(), counts.tolist(), strict=True))

    def indices(self, classes: list[str]) -> NDArray[np.int64]:
        """Return each example's place in `classes`."""
        names, inverse = np.unique(self.labels, return_inverse=True)
        places = {name: place for place, name in enumerate(classes)}
        return np.array([places[name] for name in names.tolist()], dtype=np.int64)[inverse]

    def site_rows(self) -> Iterator[tuple[str, Rows]]:
        """Yield each site's name and rows. Data that names no site is all one."""
        sites = np.zeros(len(self), str) if self.sites is None else self.sites
        names, owners = np.unique(sites, return_inverse=True)
        return zip(names.tolist(), rows_by_owner(owners, len(names)), strict=False)

    def at_site(self, name: str) -> "Labelled":
        return replace(self, sites=np.full(len(self), name))

    def as_columns(self, columns: tuple[Column, ...]) -> "Labelled":
        cells = tables.recoded(self.cells, self.columns, columns)
        return replace(self, inputs=cells, columns=columns)

    def cut(self, count: int) -> "Source":
        """Take the first `count` examples for training, and any others for testing."""
        return Source(self[:count], self[count:] if count < len(self) else None)

    def hold_out_by_content(self, share: float, purpose: str) -> tuple["Labelled", "Labelled"]:
        """Return the rest, and the `share` whose hashes are least.

        So what is held out says nothing about the rest: not even, by its places, where classes end.
        """
        cells, seen, hashes = self.inputs, Counter[bytes](), []
        if self.columns:  # a category's code depends on the other rows
            cells = np.column_stack([*map(_by_name, self.cells.T, self.columns)])
        for row, label in zip(cells, self.labels.tolist(), strict=True):
            seen[
                own := hashlib.sha256(f"{purpose} {label} ".encode() + row.tobytes()).digest()
            ] += 1
            hashes.append(hashlib.sha256(own + str(seen[own]).encode()).digest())
        order, count = np.argsort(np.array(hashes)), held_out_count(len(self), share)
        return self[np.sort(order[count:])], self[np.sort(order[:count])]

    def hold_out(self, share: float, rng: np.random.Generator) -> tuple["Labelled", "Labelled"]:
        """Return the rest and a random `share` of every class."""
        count = held_out_count(len(self), share)
        _, first, kinds = np.unique(self.labels, return_index=True, return_inverse=True)
        # Classes go in order of appearance, so that renaming them changes nothing.
        order = np.lexsort((rng.random(len(self)), first[kinds]))
        places = (np.arange(count) * len(self) + rng.integers(len(self))) // max(1, count)
        return self[np.sort(np.delete(order, places))], self[np.sort(order[places])]


@dataclass(frozen=True)
class About:
    """What was learned in reading, beyond the examples."""

    site: str = ""
    class_names: Mapping[str, str] = field(default_factory=dict)
    """By label, where the labels are numbers that the data also names."""
    test_origin: str = ""
    label_groups: LabelGroups = ()
    """The labels of each split as they were written. Empty once the classes are settled."""
    unread: tuple[str, ...] = ()
    changes: Mapping[str, int] = field(default_factory=dict)
    """How many images each change was made to."""
    warnings: tuple[str, ...] = ()
    value_range: Range | None = None
    """For signals and volumes: the raw values that became 0 and 1."""


class Source(NamedTuple):
    """What a reader found. Not all data comes with a test set."""

    train: Labelled
    test: Labelled | None
    about: About = About()


@dataclass(frozen=True)
class Splits:
    """A whole data set, or one client's shard of it. A site of one example has an empty `test`."""

    train: Labelled
    test: Labelled
    about: About = field(default_factory=About)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in (self.train, self.test):
            digest.update(repr((part.inputs.shape, part.labels.tolist())).encode())
            for block in blocks(part.inputs):
                digest.update(np.ascontiguousarray(block).reshape(-1).data)
            for column in part.columns:
                digest.update(repr((column.key, column.categories)).encode())
        return digest.hexdigest()[:32]

    @cached_property
    def observed(self) -> tuple[Column, ...]:
        """A table's columns, as the training rows have them."""
        train = self.train
        return tables.observed(train.cells, train.columns) if train.columns else ()

    @cached_property
    def test_fingerprint(self) -> str:
        """A table's lists of categories, and so its codes, also depend on the training rows."""
        test = (
            self.test.as_columns(tables.with_used_categories([self.test.cells], self.test.columns))
            if self.test.columns
            else self.test
        )
        return Splits(test, test[:0]).fingerprint

    def in_memory(self) -> "Splits":
        """For a process that may share no disk with this one."""
        if not any(isinstance(part.inputs, Mapped) for part in (self.train, self.test)):
            return self
        size = self.train.inputs.nbytes + self.test.inputs.nbytes
        check_size("a client's data, which a cluster's workers hold in memory,", [size])
        train, test = (replace(p, inputs=np.asarray(p.inputs)) for p in (self.train, self.test))
        loaded = Splits(train, test, self.about)
        vars(loaded)["fingerprint"] = self.fingerprint  # or every message would compute it
        return loaded

    @property
    def classes(self) -> list[str]:
        return sorted_classes([*self.train.counts(), *self.test.counts()])


def _by_name(cells: NDArray[Any], column: Column) -> NDArray[np.float64]:
    """Put a number that its name decides in place of each category's code."""
    if not column.categories:
        return cells.astype(float)
    numbers = np.array([*(zlib.crc32(name.encode()) for name in column.categories), np.nan])
    return np.asarray(numbers[np.nan_to_num(cells, nan=-1).astype(int)])


def held_out_count(examples: int, share: float) -> int:
    """Of two or more examples, each part gets some."""
    return min(max(1, round(examples * share)), examples - 1)


def rows_by_owner(owners: NDArray[np.integer[Any]], count: int) -> list[Rows]:
    ends = np.cumsum(np.bincount(owners, minlength=count))
    return np.split(np.argsort(owners, kind="stable"), ends[:-1])


def aligned(parts: Mapping[str, Labelled]) -> list[Labelled]:
    """Give tables the same columns, or say how the named parts differ."""
    if all(part.columns for part in parts.values()):
        columns = tables.merged({name: part.columns for name, part in parts.items()})
        return [part.as_columns(columns) for part in parts.values()]
    check_shapes({name: part.shape for name, part in parts.items()})
    return list(parts.values())


def check_shapes(shapes: Mapping[str, Shape]) -> None:
    """Name the parts that differ from most, unless all have inputs of one shape."""
    kinds = {name: f"has {plural(kind_of(shape))}" for name, shape in shapes.items()}
    if told := disagreement(kinds):
        raise InputError(f"{told}; give all the same kind of data")
    if told := disagreement({n: f"has inputs of shape {s}" for n, s in shapes.items()}):
        kind = kind_of(next(iter(shapes.values())))
        size = "the same size or set image-size" if kind == "image" else "the same size"
        raise InputError(f"{told}; give {plural(kind)} the same channels, and {size}")


def plural(kind: str) -> str:
    return "a table" if kind == "table" else f"{kind}s"


def joined(parts: Mapping[str, Labelled]) -> Labelled:
    same = aligned(parts)
    if len(same) == 1:
        return same[0]
    inputs = [part.inputs for part in same]
    if len({array.dtype for array in inputs}) > 1:
        inputs = [_as_floats(array) if array.dtype == np.uint8 else array for array in inputs]
    sites = [part.sites for part in same if part.sites is not None]
    return Labelled(
        concatenated(inputs),
        np.concatenate([part.labels for part in same]),
        np.concatenate(sites) if len(sites) == len(same) else None,
        same[0].columns,
    )


def _as_floats(inputs: Inputs) -> Inputs:
    return converted(inputs, "the data as floats", lambda block: block / np.float32(255))
