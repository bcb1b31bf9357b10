"""The one clean form that every reader produces."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Pixels: TypeAlias = NDArray[Any]
Rows: TypeAlias = NDArray[np.intp]
Shape: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class Images:
    """NCHW pixels (uint8, or float32 in [0, 1]) and each image's raw label, as text."""

    pixels: Pixels
    labels: NDArray[np.str_]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Rows | slice) -> "Images":
        return Images(self.pixels[rows], self.labels[rows])

    @property
    def shape(self) -> Shape:
        channels, height, width = self.pixels.shape[1:]
        return channels, height, width

    def counts(self) -> dict[str, int]:
        names, counts = np.unique(self.labels, return_counts=True)
        return dict(zip(names.tolist(), counts.tolist(), strict=True))

    def indices(self, classes: list[str]) -> NDArray[np.int64]:
        """Return each image's place in `classes`."""
        names, inverse = np.unique(self.labels, return_inverse=True)
        places = {name: place for place, name in enumerate(classes)}
        return np.array([places[name] for name in names.tolist()], dtype=np.int64)[inverse]

    def cut(self, count: int) -> "Source":
        """Take the first `count` images for training, and any others for testing."""
        return Source(self[:count], self[count:] if count < len(self) else None)

    def hold_out(self, share: float, rng: np.random.Generator) -> tuple["Images", "Images"]:
        """Return the rest and a random `share` of every class. Each has at least one image."""
        count = min(max(1, round(len(self) * share)), len(self) - 1)
        _, first, kinds = np.unique(self.labels, return_index=True, return_inverse=True)
        # Classes go in order of appearance, so that renaming them changes nothing.
        by_class = np.lexsort((rng.random(len(self)), first[kinds]))
        places = (np.arange(count) * len(self) + rng.integers(len(self))) // count
        return self[np.sort(np.delete(by_class, places))], self[np.sort(by_class[places])]


class Source(NamedTuple):
    """What a reader found. Not all data comes with a test set."""

    train: Images
    test: Images | None


@dataclass(frozen=True)
class Splits:
    """A whole data set, or one client's shard of it."""

    train: Images
    test: Images

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for images in (self.train, self.test):
            digest.update(repr((images.pixels.shape, images.labels.tolist())).encode())
            digest.update(np.ascontiguousarray(images.pixels).data)
        return digest.hexdigest()[:32]

    @property
    def classes(self) -> list[str]:
        return sorted_classes([*self.train.counts(), *self.test.counts()])


def is_whole(label: str) -> bool:
    return label.isascii() and label.removeprefix("-").isdigit()


def sorted_classes(labels: Iterable[str]) -> list[str]:
    """Return the distinct labels: whole numbers first, by value, then words.

    >>> sorted_classes(["10", "cat", "2", "10"])
    ['2', '10', 'cat']
    """
    return sorted(set(labels), key=lambda name: (0, int(name)) if is_whole(name) else (1, name))
