"""Which batches go into lanes."""

import math
from typing import Any

import torch
from torch import Tensor

from clients.fast.lanes.tape import InLanes
from clients.fast.lanes.vectors import LANES

FEWEST = 4
"""Fewer examples cost torch less than the kernels' sixteen lanes."""


def suits_lanes(x: Any) -> bool:
    """Decide by type and shape alone, never by timing, so that results can be reproduced."""
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.dtype == torch.float32
        and x.dim() in (3, 4)
        and len(x) >= FEWEST
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and torch.func.debug_unwrap(x) is x  # not inside `torch.func.grad` or `vmap`
    )


def filled_lanes(x: Tensor) -> float:
    """Return how many of each group's lanes the batch would fill, on average."""
    return len(x) / max(1, math.ceil(len(x) / LANES))


def in_lanes(value: Any) -> bool:
    return type(value) is InLanes and value.left is None


def to_lanes(value: Any, channels: int | None, axes: int | None) -> InLanes | None:
    """Return None for what torch should get, such as a batch with other `channels` or `axes`."""
    if in_lanes(value):
        fits = channels in (None, value.channels) and axes in (None, len(value.image))
        return value if fits else None
    x = to_torch(value)
    fits = suits_lanes(x) and channels in (None, x.shape[1]) and axes in (None, x.dim() - 2)
    return InLanes.entering(x) if fits else None


def to_torch(value: Any) -> Any:
    return value.leave() if type(value) is InLanes else value
