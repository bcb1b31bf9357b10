"""Which pixels each tile of a convolution reads and writes. The kernels know no other geometry."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clients.fast.lanes.kernels import Table

Pair = tuple[int, ...]


class Geometry(NamedTuple):
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def output(self, image: Pair) -> Pair:
        return tuple(
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, padding, dilation in zip(image, *self, strict=True)
        )


class Tiling(NamedTuple):
    """Pixels are counted row by row, and -1 is outside the image."""

    reads: Table
    """[tiles, elements, taps]: the input's pixels."""
    earlier: Table
    """The same, with -1 where no earlier tap has read the pixel."""
    writes: Table
    """[tiles, windows]: the output's pixels, after any pooling."""
    output: Pair
    winograd: bool
    reads_all: bool


@lru_cache(maxsize=256)
def tiling(geometry: Geometry, image: Pair, pool: int) -> Tiling:
    """`pool` is the side of a pooling window: 1 or 2.

    A Winograd tile has 36 elements of one tap. Any other tile is one window, and has an element
    for each of its pixels.
    """
    if min(*geometry.kernel, *geometry.stride, *geometry.dilation) < 1 or (
        min(geometry.padding) < 0 or min(geometry.output(image)) < pool
    ):
        raise ValueError(f"a kernel cannot apply {geometry} to an image of {tuple(image)}")
    height, width = geometry.output(image)
    output = height // pool, width // pool
    winograd = (
        geometry._replace(padding=(0, 0)) == Geometry((3, 3))
        and 36 * -(-height // 4) * -(-width // 4) < 9 * height * width
    )
    if winograd:
        side = 4 // pool
        tiles = -(-output[0] // side), -(-output[1] // side)
        reads = windows(Geometry((6, 6), (4, 4), geometry.padding), image, tiles)[..., None]
        writes = windows(Geometry((side, side), (side, side)), output, tiles)
    else:
        pixels = pooling_windows((height, width), pool)
        reads = windows(geometry, image, (height, width))[pixels]
        writes = pooling_windows(output, 1)
    read, firsts = np.unique(reads, return_index=True)
    earlier = reads.copy()
    earlier.flat[firsts] = -1
    reads_all = np.count_nonzero(read >= 0) == image[0] * image[1]
    return Tiling(np.ascontiguousarray(reads), earlier, writes, output, winograd, bool(reads_all))


@lru_cache(maxsize=256)
def pooling_windows(image: Pair, side: int) -> Table:
    geometry = Geometry((side, side), (side, side))
    return windows(geometry, image, geometry.output(image))


def windows(geometry: Geometry, image: Pair, counts: Pair) -> Table:
    """Return the pixels under each of `counts[0]` x `counts[1]` places of a sliding window.

    >>> windows(Geometry((1, 2), padding=(0, 1)), (1, 2), (1, 3)).tolist()
    [[-1, 0], [0, 1], [1, -1]]
    """
    rows, columns = (
        np.add.outer(stride * np.arange(count), dilation * np.arange(kernel)) - padding
        for count, kernel, stride, padding, dilation in zip(counts, *geometry, strict=True)
    )
    y, x = rows[:, None, :, None], columns[None, :, None, :]
    inside = (y >= 0) & (y < image[0]) & (x >= 0) & (x < image[1])
    return np.where(inside, y * image[1] + x, -1).reshape(counts[0] * counts[1], -1)
