"""Ways to split examples among clients. Each returns every example's client number."""

from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

Labels: TypeAlias = NDArray[np.integer[Any]]
Owners: TypeAlias = NDArray[np.int64]


def iid(count: int, clients: int, rng: Generator) -> Owners:
    return rng.permutation(count) % clients


def skew(labels: Labels, clients: int, shared_percent: float, rng: Generator) -> Owners:
    """The paper's split: sort by label and cut into equal blocks, one for each client.

    A client gives `shared_percent` of its block to each other client and keeps the rest. The
    total it gives is rounded, to at least one example, and dealt out in turn from the next
    client on, so that small shares do not all round to nothing.

    >>> owners = skew(np.repeat([0, 1], 10), 2, 20, np.random.default_rng(0))
    >>> np.bincount(owners[:10]).tolist()
    [8, 2]
    """
    shuffled = rng.permutation(len(labels))
    by_label = shuffled[np.argsort(labels[shuffled], kind="stable")]
    owners = np.empty(len(labels), np.int64)
    for client, block in enumerate(np.array_split(by_label, clients)):
        owners[block] = client
        if shared := len(block) * (clients - 1) * shared_percent / 100:
            given = rng.permutation(block)[: max(1, round(shared))]
            owners[given] = (client + 1 + np.arange(len(given)) % (clients - 1)) % clients
    return owners


def by_proportions(labels: Labels, proportions: NDArray[np.float64], rng: Generator) -> Owners:
    """Give client i the share `proportions[c, i]` of class c."""
    owners = np.empty(len(labels), np.int64)
    for label, shares in enumerate(proportions):
        rows = rng.permutation(np.flatnonzero(labels == label))
        ends = np.rint(np.cumsum(shares[:-1]) * len(rows))
        owners[rows] = np.searchsorted(ends, np.arange(len(rows)), side="right")
    return owners


def skew_shares(classes: int, clients: int, shared_percent: float) -> NDArray[np.float64]:
    """Return each client's share of each class under `skew`, were the classes of one size.

    >>> skew_shares(2, 2, 20).round(2).tolist()
    [[0.8, 0.2], [0.2, 0.8]]
    """
    ends = np.linspace(0, classes, clients + 1) - np.arange(classes)[:, None]
    blocks, given = np.diff(ends.clip(0, 1)), shared_percent / 100
    return np.asarray(blocks * (1 - clients * given) + given)


def by_lot(labels: Labels, proportions: NDArray[np.float64], lots: NDArray[np.float64]) -> Owners:
    """As `by_proportions`, but each example's own lot in [0, 1) picks its client."""
    owners = np.empty(len(labels), np.int64)
    for label, shares in enumerate(proportions):
        rows = labels == label
        owners[rows] = np.searchsorted(np.cumsum(shares[:-1]), lots[rows], side="right")
    return owners


def with_none_empty(owners: Owners, labels: Labels, proportions: NDArray[np.float64]) -> Owners:
    """Give each client that has nothing one example, of the class that it was most due.

    The example comes from the largest client that has one to spare.

    >>> with_none_empty(np.zeros(3, int), np.array([0, 1, 1]), np.array([[1, 0], [0.9, 0.1]]))
    array([0, 1, 0])
    """
    owners, sizes = owners.copy(), np.bincount(owners, minlength=proportions.shape[1])
    for client in np.flatnonzero(sizes == 0):
        due = np.where(sizes[owners] > 1, proportions[labels, client], -1)
        row = np.where(due == due.max(), sizes[owners], 0).argmax()
        sizes[owners[row]] -= 1
        owners[row], sizes[client] = client, 1
    return owners


def heterogeneity(counts: ArrayLike) -> float:
    """Return the largest total variation between a client's labels and everyone's.

    >>> heterogeneity([[3, 1], [1, 3]])
    0.25
    """
    table = np.asarray(counts, dtype=np.float64)
    local, overall = table / table.sum(1, keepdims=True), table.sum(0) / table.sum()
    return float(np.abs(local - overall).sum(1).max() / 2)
