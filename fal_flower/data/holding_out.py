"""Which examples are held out. Each way flags the examples, and keeps groups whole."""

import hashlib
import zlib
from collections import Counter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fal_flower.data.columns import Column
from fal_flower.data.examples import Labelled

Flags: TypeAlias = NDArray[np.bool_]


def parted(data: Labelled, held: Flags) -> tuple[Labelled, Labelled]:
    """Return the rest, and the examples that are held out."""
    return data[np.flatnonzero(~held)], data[np.flatnonzero(held)]


def of_each_class(data: Labelled, share: float, rng: np.random.Generator) -> Flags:
    """Draw a `share` of every class's people, who count under their commonest class."""
    people, labels = data.people()
    count = held_out_count(len(labels), share)
    _, first, kinds = np.unique(labels, return_index=True, return_inverse=True)
    # Classes go in order of appearance, so that renaming them changes nothing.
    order = np.lexsort((rng.random(len(labels)), first[kinds]))
    places = (np.arange(count) * len(labels) + rng.integers(len(labels))) // max(1, count)
    return np.isin(people, order[places])


def by_group_name(data: Labelled, share: float, salt: str) -> Flags:
    """Let each group's name decide, so that all sites agree on a person whom they share."""
    assert data.groups is not None
    people, _ = data.people()
    _, rows = np.unique(people, return_index=True)
    names = (data.groups[row] or f"row {row}" for row in rows)
    hashes = (hashlib.sha256(f"{salt} {name}".encode()).digest()[:8] for name in names)
    lots = np.frombuffer(b"".join(hashes), ">u8") / 2**64
    held = lots < share
    held[lots.argmin()], held[lots.argmax()] = True, False  # each side gets someone
    return np.asarray(held[people])


def by_content(data: Labelled, share: float, purpose: str) -> Flags:
    """Take the `share` whose hashes are least.

    So what is held out says nothing about the rest: not even, by its places, where classes end.
    """
    cells, seen, hashes = data.inputs, Counter[bytes](), []
    if data.columns:  # a category's code depends on the other rows
        cells = np.column_stack([*map(_by_name, data.cells.T, data.columns)])
    for row, label in zip(cells, data.labels.tolist(), strict=True):
        own = hashlib.sha256(f"{purpose} {label} ".encode() + row.tobytes()).digest()
        seen[own] += 1
        hashes.append(hashlib.sha256(own + str(seen[own]).encode()).digest())
    least = np.argsort(np.array(hashes))[: held_out_count(len(data), share)]
    return np.isin(np.arange(len(data)), least)


def _by_name(cells: NDArray[Any], column: Column) -> NDArray[np.float64]:
    """Put a number that its name decides in place of each category's code."""
    if not column.categories:
        return cells.astype(float)
    numbers = np.array([*(zlib.crc32(name.encode()) for name in column.categories), np.nan])
    return np.asarray(numbers[np.nan_to_num(cells, nan=-1).astype(int)])


def held_out_count(count: int, share: float) -> int:
    """Of two or more, each part gets some."""
    return min(max(1, round(count * share)), count - 1)
