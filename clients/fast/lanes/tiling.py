"""Which pixels each tile of a convolution reads and writes. The kernels know no other geometry."""

import math
import operator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clients.fast.lanes.gates import WINDOWS
from clients.fast.lanes.kernels import Table

Sides = tuple[int, ...]


class Geometry(NamedTuple):
    kernel: Sides
    stride: Sides = (1, 1)
    padding: Sides = (0, 0)
    dilation: Sides = (1, 1)

    def output(self, image: Sides) -> Sides:
        return tuple(
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, padding, dilation in zip(image, *self, strict=True)
        )

    def fits(self, image: Sides, pool: Sides) -> bool:
        """Whether the output fills a pooling window."""
        return all(map(operator.ge, self.output(image), pool))


class Tiling(NamedTuple):
    """Pixels are counted row by row, and -1 is outside the image."""

    reads: Table
    """[tiles, elements, taps]: the input's pixels."""
    earlier: Table
    """The same, with -1 where no earlier tap has read the pixel."""
    writes: Table
    """[tiles, windows]: the output's pixels, after any pooling."""
    output: Sides
    winograd: bool
    reads_all: bool


@lru_cache(maxsize=256)
def tiling(geometry: Geometry, image: Sides, pool: Sides) -> Tiling:
    """`pool` is the pooling window.

    A Winograd tile has 36 elements of one tap. Any other tile is one window, and has an element
    for each of its pixels.
    """
    if min(*geometry.kernel, *geometry.stride, *geometry.dilation) < 1 or (
        min(geometry.padding) < 0
        or not geometry.fits(image, pool)
        or math.prod(pool) not in WINDOWS
    ):
        raise ValueError(f"a kernel cannot apply {geometry} to an image of {tuple(image)}")
    sides = geometry.output(image)
    output = tuple(map(operator.floordiv, sides, pool))
    plain_3_by_3 = geometry._replace(padding=(0, 0)) == Geometry((3, 3))
    winograd = plain_3_by_3 and 36 * math.prod(-(-n // 4) for n in sides) < 9 * math.prod(sides)
    if winograd:
        side = 4 // pool[0]
        tiles = -(-output[0] // side), -(-output[1] // side)
        reads = windows(Geometry((6, 6), (4, 4), geometry.padding), image, tiles)[..., None]
        writes = windows(Geometry((side, side), (side, side)), output, tiles)
    else:
        reads = windows(geometry, image, sides)[pooling_windows(sides, pool)]
        writes = np.arange(math.prod(output)).reshape(-1, 1)
    read, firsts = np.unique(reads, return_index=True)
    earlier = reads.copy()
    earlier.flat[firsts] = -1
    reads_all = np.count_nonzero(read >= 0) == math.prod(image)
    return Tiling(np.ascontiguousarray(reads), earlier, writes, output, winograd, bool(reads_all))


@lru_cache(maxsize=256)
def pooling_windows(image: Sides, pool: Sides) -> Table:
    geometry = Geometry(pool, pool, (0,) * len(pool), (1,) * len(pool))
    return windows(geometry, image, geometry.output(image))


def windows(geometry: Geometry, image: Sides, counts: Sides) -> Table:
    """Return the pixels under a sliding window, which takes `counts` places along the axes.

    >>> windows(Geometry((1, 2), padding=(0, 1)), (1, 2), (1, 3)).tolist()
    [[-1, 0], [0, 1], [1, -1]]
    """
    pixels = np.zeros((1, 1), np.int64)
    for size, count, kernel, stride, padding, dilation in zip(
        image, counts, *geometry, strict=True
    ):
        along = np.add.outer(stride * np.arange(count), dilation * np.arange(kernel)) - padding
        row, column = pixels[:, None, :, None], along[None, :, None, :]
        inside = (row >= 0) & (column >= 0) & (column < size)
        pixels = np.where(inside, row * size + column, -1).reshape(len(pixels) * count, -1)
    return pixels
