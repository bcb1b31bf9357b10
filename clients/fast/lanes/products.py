"""The matrix products of a convolution, in blocks that fill the processor's registers.

`work` is [tiles, elements + 1, rows]: a column of rows for each element of each tile. A product
reads element e from slot e + 1 and writes it to slot e, which is still in the cache.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features

from clients.fast.lanes.kernels import F32
from clients.fast.lanes.vectors import (
    LANES,
    Floats,
    Sum,
    Value,
    Vectors,
    deal,
    halves,
    inlined,
    loop,
    where,
)

_FEATURES = vars(numba.config)["CPU_FEATURES"]
_AVX512 = "+avx512f" in (get_host_cpu_features() if _FEATURES is None else _FEATURES)
# AVX-512's registers hold 32 vectors, and AVX2's hold 8.
ROWS, TILES = (8, 2) if _AVX512 else (4, 1)
SQUARE = 4  # the side of as many weights as a vector has lanes


def in_blocks(matrix: F32) -> F32:
    """From [outputs, inputs] to [1, blocks, inputs, ROWS], with both padded to whole blocks."""
    outputs, inputs = matrix.shape
    padded = np.zeros((outputs + -outputs % ROWS, inputs + -inputs % ROWS), np.float32)
    padded[:outputs, :inputs] = matrix
    return np.ascontiguousarray(padded.reshape(1, -1, ROWS, padded.shape[1]).mT)


@inlined
def multiply(
    matrices: Floats, matrix: Value, inputs: Value, work: Vectors, element: Value, count: Value
) -> None:
    """Multiply one element of the first `count` tiles by one matrix's first `inputs` columns."""
    for block in loop(matrices.shape[1]):
        for add in _products(work, element, count, block * ROWS):
            for k in loop(inputs):
                add(k, [matrices[matrix, block, k, row] for row in range(ROWS)])


@inlined
def multiply_transposed(
    matrices: Floats, matrix: Value, outputs: Value, work: Vectors, element: Value, count: Value
) -> None:
    """Multiply by the transpose of one matrix's first `outputs` rows."""
    for first in loop(matrices.shape[2], ROWS):
        for add in _products(work, element, count, first):
            for block in loop(matrices.shape[1]):
                left = outputs - block * ROWS
                for k in loop(left.at_most(ROWS)):
                    add(
                        block * ROWS + k,
                        [matrices[matrix, block, first + i, k] for i in range(ROWS)],
                    )


def _products(
    work: Vectors, element: Value, count: Value, first_row: Value
) -> Iterator[Callable[[Value, list[Value]], None]]:
    """For each few tiles, yield what adds their row k times `ROWS` weights. Then write the sums."""
    for first in loop(count, TILES):
        tiles = [where(count > first + i, first + i, first) for i in range(TILES)]
        sums = {place: Sum() for place in product(range(ROWS), range(TILES))}

        yield partial(_add_row, work, element, tiles, sums)
        for (row, i), total in sums.items():
            work[tiles[i], element, first_row + row] = total.value


def _add_row(
    work: Vectors,
    element: Value,
    tiles: list[Value],
    sums: dict[tuple[int, int], Sum],
    k: Value,
    weights: list[Value],
) -> None:
    columns = [work[tile, element + 1, k] for tile in tiles]
    for (row, i), total in sums.items():
        total.add(weights[row] * columns[i])


@inlined
def correlate(
    matrices: Vectors, matrix: Value, a: Vectors, b: Vectors, element: Value, count: Value
) -> None:
    """Add one element's a b', summed over tiles and lanes, to a matrix of squares."""
    (_, down, across), square = matrices.shape, _square if _AVX512 else _square_by_halves
    for top in loop(down):
        for left in loop(across):
            rows = partial(_side, a, element, top)
            matrices[matrix, top, left] += square(rows, partial(_side, b, element, left), count)


_Side = Callable[[Value], list[Value]]


def _side(work: Vectors, element: Value, square: Value, tile: Value) -> list[Value]:
    return [work[tile, element + 1, square * SQUARE + i] for i in range(SQUARE)]


def _square(rows: _Side, columns: _Side, count: Value) -> Value:
    sums = [Sum() for _ in range(LANES)]
    for tile in loop(count):
        for total, (row, column) in zip(sums, product(rows(tile), columns(tile)), strict=True):
            total.add(row * column)
    return _totals([total.value for total in sums])


def _square_by_halves(rows: _Side, columns: _Side, count: Value) -> Value:
    """For few registers: take two rows at a time, and keep each sum in half a vector."""
    parts = []
    for first in range(0, SQUARE, 2):
        sums = [Sum() for _ in range(SQUARE)]
        for tile in loop(count):
            doubled = [halves(row, row) for row in rows(tile)[first : first + 2]]
            each = columns(tile)
            paired = [halves(*each[:2]), halves(*each[2:])]
            for half in range(2):
                for total, (row, pair) in zip(sums, product(doubled, paired), strict=True):
                    total.add(row[half] * pair[half])
        parts.append(_totals([total.value for total in sums]))
    return _totals(parts)


def from_squares(matrix: F32, outputs: int, inputs: int) -> F32:
    """From one matrix that `correlate` fills to [outputs, inputs]."""
    down, across, _ = matrix.shape
    squares = matrix.reshape(down, across, SQUARE, SQUARE)
    return squares.swapaxes(1, 2).reshape(down * SQUARE, -1)[:outputs, :inputs]


def _totals(vectors: list[Value]) -> Value:
    """Lay n vectors end to end, and return the sums of each n lanes in a row."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [even + odd for even, odd in (deal(*pair) for pair in pairs)]
    return vectors[0]
