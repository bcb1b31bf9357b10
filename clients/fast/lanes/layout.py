"""Move a batch into lanes, and out again."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from clients.fast.lanes.compilation import kernel
from clients.fast.lanes.kernels import F32, Table, check_shape, empty
from clients.fast.lanes.tiling import Sides
from clients.fast.lanes.vectors import (
    LANES,
    ZERO,
    Floats,
    Integers,
    Value,
    Vectors,
    deal,
    inlined,
    where,
)


def entered(x: F32) -> F32:
    """From [examples, channels, *image] to lanes. Lanes that no example fills hold zeros."""
    count, channels, pixels = *x.shape[:2], math.prod(x.shape[2:])
    check_shape(x, *x.shape)
    lanes = empty(-(-count // LANES), pixels, channels, LANES)
    _enter(np.ascontiguousarray(x).reshape(count, -1), _places(pixels, channels), lanes)
    return lanes


def left(lanes: F32, count: int, image: Sides) -> F32:
    check_shape(lanes, -(-count // LANES), math.prod(image), lanes.shape[2], LANES)
    x = empty(count, lanes.shape[2], *image)
    _leave(lanes, _places(*lanes.shape[1:3]), x.reshape(count, -1))
    return x


def as_tensor(lanes: F32, image: Sides) -> Tensor:
    array = lanes.reshape(len(lanes), *image, -1)
    return torch.from_numpy(array.transpose(0, -1, *range(1, array.ndim - 1)))


def as_array(lanes: Tensor) -> F32:
    array = np.ascontiguousarray(lanes.numpy(force=True).transpose(0, *range(2, lanes.dim()), 1))
    return array.reshape(len(array), -1, array.shape[-1] // LANES, LANES)


def entered_in_torch(x: Tensor) -> Tensor:
    """`as_tensor` of `entered`, slowly, for autograd to follow."""
    padded = pad(x, (0, 0) * (x.dim() - 1) + (0, -len(x) % LANES))
    return torch.unflatten(padded, 0, (-1, LANES)).transpose(1, 2).flatten(1, 2)


def left_in_torch(lanes: Tensor, count: int) -> Tensor:
    return torch.unflatten(lanes, 1, (-1, LANES)).transpose(1, 2).flatten(0, 1)[:count]


@lru_cache(maxsize=64)
def _places(pixels: int, channels: int) -> Table:
    """Return where each value of a flattened image lies among its group's vectors."""
    return np.arange(pixels * channels).reshape(pixels, channels).T.flatten()


def _transposed(square: list[Value]) -> list[Value]:
    for _ in range(LANES.bit_length() - 1):
        evens, odds = zip(*map(deal, square[::2], square[1::2]), strict=True)
        square = [*evens, *odds]
    return square


def _row(x: Floats, example: int, first: Value) -> Vectors:
    """A missing example's row is example 0's."""
    return x.at(example, first).unless(x.shape[0] < example + 1, x.at(0, first)).onwards()


@inlined
def _square_in(x: Floats, first: Value, places: Integers, lanes: Vectors) -> None:
    square = [where(x.shape[0] > i, _row(x, i, first)[0], ZERO) for i in range(LANES)]
    for i, value in enumerate(_transposed(square)):
        lanes[0, places[first + i]] = value


@inlined
def _square_out(lanes: Vectors, first: Value, places: Integers, x: Floats) -> None:
    square = _transposed([lanes[0, places[first + i]] for i in range(LANES)])
    for i in reversed(range(LANES)):  # so that example 0 overwrites the missing ones
        _row(x, i, first)[0] = square[i]


@kernel
def _enter(x: F32, places: Table, lanes: F32) -> None:
    """Move 16 values of 16 examples at once, and what that leaves one at a time."""
    whole, channels = len(places) // LANES * LANES, lanes.shape[2]
    for group in range(len(lanes)):
        examples = x[group * LANES : (group + 1) * LANES]
        for first in range(0, whole, LANES):
            _square_in(examples, first, places, lanes[group])
        for i in range(whole, len(places)):
            pixel, c = divmod(places[i], channels)
            for lane in range(LANES):
                lanes[group, pixel, c, lane] = examples[lane, i] if lane < len(examples) else 0


@kernel
def _leave(lanes: F32, places: Table, x: F32) -> None:
    whole, channels = len(places) // LANES * LANES, lanes.shape[2]
    for group in range(len(lanes)):
        examples = x[group * LANES : (group + 1) * LANES]
        for first in range(0, whole, LANES):
            _square_out(lanes[group], first, places, examples)
        for i in range(whole, len(places)):
            pixel, c = divmod(places[i], channels)
            for lane in range(len(examples)):
                examples[lane, i] = lanes[group, pixel, c, lane]
