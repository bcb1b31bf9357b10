"""The matrix products of a convolution, in blocks that fill the processor's registers.

`work` is [tiles, elements + 1, rows]: a column of rows for each element of each tile. A product
reads element e from slot e + 1 and writes it to slot e, which is still in the cache.
"""

from itertools import product

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features

from clients.fast.lanes.kernels import F32
from clients.fast.lanes.vectors import (
    LANES,
    ZERO,
    Floats,
    Sum,
    Value,
    Vectors,
    deal,
    inlined,
    loop,
    where,
)

_FEATURES = vars(numba.config)["CPU_FEATURES"]
_AVX512 = "+avx512f" in (get_host_cpu_features() if _FEATURES is None else _FEATURES)
# AVX-512's registers hold 32 vectors, and AVX2's hold 8.
ROWS, TILES, SQUARE = (8, 2, 4) if _AVX512 else (4, 1, 2)


def in_blocks(matrices: F32) -> F32:
    """From [elements, outputs, inputs] to [elements, blocks, inputs, ROWS], padded with zeros."""
    elements, outputs, inputs = matrices.shape
    blocks = np.zeros((elements, -(-outputs // ROWS), inputs, ROWS), np.float32)
    whole, rest = divmod(outputs, ROWS)
    blocks.mT[:, :whole] = matrices[:, : outputs - rest].reshape(elements, whole, ROWS, inputs)
    blocks.mT[:, -1, :rest] = matrices[:, outputs - rest :]
    return blocks


@inlined
def multiply(matrices: Floats, matrix: Value, work: Vectors, element: Value, count: Value) -> None:
    """Multiply one element of the first `count` tiles by one of the matrices."""
    _, blocks, inputs, _ = matrices.shape
    for block in loop(blocks):
        for first in loop(count, TILES):
            tiles = [where(count > first + i, first + i, first) for i in range(TILES)]
            sums = {place: Sum() for place in product(range(ROWS), range(TILES))}
            for k in loop(inputs):
                columns = [work[tile, element + 1, k] for tile in tiles]
                for (row, i), total in sums.items():
                    total.add(matrices[matrix, block, k, row] * columns[i])
            for (row, i), total in sums.items():
                work[tiles[i], element, block * ROWS + row] = total.value


@inlined
def correlate(
    matrices: Vectors, matrix: Value, a: Vectors, b: Vectors, element: Value, count: Value
) -> None:
    """Add one element's a b', summed over tiles and lanes, to a matrix of squares."""
    _, down, across = matrices.shape
    for top in loop(down):
        for left in loop(across):
            sums = {place: Sum() for place in product(range(SQUARE), repeat=2)}
            for tile in loop(count):
                rows = [a[tile, element + 1, top * SQUARE + i] for i in range(SQUARE)]
                columns = [b[tile, element + 1, left * SQUARE + j] for j in range(SQUARE)]
                for (i, j), total in sums.items():
                    total.add(rows[i] * columns[j])
            matrices[matrix, top, left] += _totals([total.value for total in sums.values()])


def from_squares(matrices: F32, outputs: int, inputs: int) -> F32:
    """From what `correlate` fills to [elements, outputs, inputs]."""
    elements, down, across, _ = matrices.shape
    squares = matrices[..., : SQUARE**2].reshape(elements, down, across, SQUARE, SQUARE)
    return squares.swapaxes(2, 3).reshape(elements, down * SQUARE, -1)[:, :outputs, :inputs]


def _totals(vectors: list[Value]) -> Value:
    """Return a vector whose lane i is the sum of the lanes of vector i."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], ZERO], strict=False)
        vectors = [even + odd for even, odd in (deal(*pair) for pair in pairs)]
    return vectors[0]
