"""The order in which a client sees its examples."""

from collections.abc import Iterator

import torch
from torch import Generator, Tensor


def shuffled_batches(examples: int, size: int, rng: Generator) -> Iterator[Tensor]:
    """Yield the rows of batch after batch, for ever, with a new shuffle for each epoch."""
    while True:
        rows = torch.randperm(examples, generator=rng, device=rng.device)
        yield from rows.tensor_split(list(_cuts(examples, size)))


def batches_per_epoch(examples: int, size: int) -> int:
    """A last batch of one joins the one before, for BatchNorm's sake.

    >>> batches_per_epoch(6, 2), batches_per_epoch(5, 2), batches_per_epoch(5, 3)
    (3, 2, 2)
    """
    return len(_cuts(examples, size)) + 1


def _cuts(examples: int, size: int) -> range:
    return range(size, examples - (size > 1), size)
