"""Take 3 x 3 weights into Winograd's basis, and their gradient out of it."""

from clients.fast.lanes import winograd
from clients.fast.lanes.compilation import kernel
from clients.fast.lanes.kernels import F32, empty, scratch
from clients.fast.lanes.products import ROWS, SQUARE
from clients.fast.lanes.vectors import LANES, Value, Vectors, inlined, loop

_TAPS = 9


def transformed(weight: F32) -> F32:
    """From [outputs, inputs, 9] to a matrix for each element, as `in_blocks` lays them out."""
    blocks, across = (-(-size // ROWS) for size in weight.shape[:2])
    matrices = empty(winograd.ELEMENTS, blocks, across * ROWS**2 // LANES, LANES)
    _transform(weight, scratch((_TAPS, *matrices.shape[2:])), matrices)
    return matrices.reshape(winograd.ELEMENTS, blocks, -1, ROWS)


def untransformed(squares: F32, outputs: int, inputs: int) -> F32:
    """From what `correlate` fills to the gradient of the weight, [outputs, inputs, 9]."""
    gradient = empty(outputs, inputs, _TAPS)
    _transform_back(squares, scratch((_TAPS, *squares.shape[2:])), gradient)
    return gradient


@inlined
def _block(taps: Vectors, block: Value, matrices: Vectors) -> None:
    for i in loop(taps.shape[1]):
        square = [taps[tap, i] for tap in range(_TAPS)]
        for e, value in enumerate(winograd.on_both_axes(winograd.weights_to_basis, square)):
            matrices[e, block, i] = value


@inlined
def _block_back(squares: Vectors, block: Value, taps: Vectors) -> None:
    for i in loop(taps.shape[1]):
        tile = [squares[e, block, i] for e in range(winograd.ELEMENTS)]
        values = winograd.on_both_axes(winograd.weights_to_basis_transposed, tile)
        for tap, value in enumerate(values):
            taps[tap, i] = value


@kernel
def _transform(weight: F32, taps: F32, matrices: F32) -> None:
    rows, columns, _ = weight.shape
    flat = taps.reshape(_TAPS, -1)
    for block in range(matrices.shape[1]):
        if block == 0 or rows - block * ROWS < ROWS:
            flat.fill(0)
        for row in range(min(ROWS, rows - block * ROWS)):
            for column in range(columns):
                for tap in range(_TAPS):
                    flat[tap, column * ROWS + row] = weight[block * ROWS + row, column, tap]
        _block(taps, block, matrices)


@kernel
def _transform_back(squares: F32, taps: F32, gradient: F32) -> None:
    outputs, inputs, _ = gradient.shape
    for block in range(squares.shape[1]):
        _block_back(squares, block, taps)
        for row in range(min(SQUARE, outputs - block * SQUARE)):
            for column in range(inputs):
                square, lane = column // SQUARE, row * SQUARE + column % SQUARE
                for tap in range(_TAPS):
                    gradient[block * SQUARE + row, column, tap] = taps[tap, square, lane]
