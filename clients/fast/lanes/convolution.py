"""A convolution with its ReLU and pooling, and its gradients."""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d

from clients.fast.ending import Ending
from clients.fast.lanes.compilation import kernel
from clients.fast.lanes.kernels import (
    F32,
    Bits,
    Table,
    by_groups,
    check_shape,
    empty,
    scratch,
    zeros,
)
from clients.fast.lanes.products import (
    ROWS,
    SQUARE,
    TILES,
    correlate,
    from_squares,
    in_blocks,
    multiply,
    multiply_transposed,
)
from clients.fast.lanes.stages import emit, gather, scatter, spread
from clients.fast.lanes.tape import Backward, Gradients
from clients.fast.lanes.tiling import Geometry, Sides, tiling
from clients.fast.lanes.vectors import LANES
from clients.fast.lanes.weights import transformed, untransformed

_CACHED_WEIGHTS = 2**18  # more do not stay in the cache, so more tiles share each reading of them
_TILES_FOR_WEIGHTS = 8
_TILES_FOR_SUMS = 16  # to repay adding up the lanes


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, groups: int = 1
) -> Tensor:
    """In torch. A signal is an image of one row here, since `conv1d` copies a batch in lanes."""
    _, stride, padding, dilation = geometry
    if weight.dim() == 4:
        return conv2d(x, weight, bias, stride, padding, dilation, groups)
    sizes = (1, *stride), (0, *padding), (1, *dilation)
    return conv2d(x.unsqueeze(-2), weight.unsqueeze(-2), bias, *sizes, groups).squeeze(-2)


class Convolution:
    """One set of weights, for one size of image."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, geometry: Geometry, image: Sides, ending: Ending
    ) -> None:
        self.weight, self.bias, self._geometry, self._ending = weight, bias, geometry, ending
        self._outputs, self._inputs = weight.shape[:2]
        check_shape(weight, self._outputs, self._inputs, *geometry.kernel)
        if bias is not None:
            check_shape(bias, self._outputs)
        self._trains = weight.requires_grad or (bias is not None and bias.requires_grad)
        self._pixels, self._tiling = math.prod(image), tiling(geometry, image, ending.window(image))
        self.output = self._tiling.output
        _, self._elements, taps = self._tiling.reads.shape
        self._rows = taps * self._inputs
        self._blank = _blank(max(self._outputs, self._inputs))
        # An odd number of rows spreads the slots over all the cache's sets.
        rows = -(-max(self._rows, self._outputs) // ROWS) * ROWS + 1
        cached = weight.numel() * (4 if self._tiling.winograd else 1) <= _CACHED_WEIGHTS
        self._work = TILES if cached else _TILES_FOR_WEIGHTS, self._elements + 1, rows, LANES

    def in_torch(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._ending(convolve(x, weight, bias, self._geometry))

    def forward(self, x: F32) -> tuple[F32, Backward]:
        check_shape(x, len(x), self._pixels, self._inputs, LANES)
        (tiles, windows), fixed = self._tiling.writes.shape, self._forward_arguments
        y = empty(len(x), math.prod(self.output), self._outputs, LANES)
        window = math.prod(self._ending.pool)
        gates = np.empty((len(x), tiles, self._outputs, windows, window), np.uint16)
        by_groups(partial(self._run, _forward, fixed), x, gates, y)
        return y, partial(self._backward, x if self._trains else None, gates)

    def _backward(self, x: F32 | None, gates: Bits, dy: F32, of_input: bool) -> Gradients:
        check_shape(dy, len(gates), math.prod(self.output), self._outputs, LANES)
        pixels = self._pixels if of_input or x is None else 0
        dx = (empty if self._tiling.reads_all else zeros)(len(dy), pixels, self._inputs, LANES)
        if x is not None:
            return dx, *self._all_gradients(x, gates, dy, dx)
        by_groups(partial(self._run, _backward, self._backward_arguments), dy, gates, dx)
        return dx, None, None

    def _run(self, kernel: Callable[..., None], fixed: tuple[object, ...], *share: object) -> None:
        kernel(*share, *fixed, scratch(self._work))

    def _all_gradients(self, x: F32, gates: Bits, dy: F32, dx: F32) -> tuple[Tensor, Tensor]:
        """Fill `dx`, unless it has no pixels, and return the weight's and the bias's gradient."""
        by_winograd, fixed = self._tiling.winograd, self._backward_arguments
        squares = -(-self._outputs // SQUARE), -(-self._rows // SQUARE)
        tiles = _TILES_FOR_SUMS if self._rows > SQUARE else TILES  # so few stay in the cache

        def sums(dy: F32, gates: Bits, dx: F32, x: F32) -> tuple[F32, F32]:
            matrices = zeros(self._elements if by_winograd else 1, *squares, LANES)
            bias, work = zeros(self._outputs, LANES), scratch((2, tiles, *self._work[1:]))
            _backward_and_correlate(dy, gates, dx, x, *fixed, work, matrices, bias)
            return matrices, bias

        shares = zip(*by_groups(sums, dy, gates, dx, x), strict=True)
        matrices, bias = (sum(each[1:], each[0]) for each in shares)
        if by_winograd:
            weight = untransformed(matrices, self._outputs, self._inputs)
        else:
            taps = from_squares(matrices[0], self._outputs, self._rows)
            weight = np.ascontiguousarray(taps.reshape(self._outputs, -1, self._inputs).mT)
        return torch.from_numpy(weight.reshape(self.weight.shape)), torch.from_numpy(bias.sum(1))

    @cached_property
    def _forward_arguments(self) -> tuple[F32, F32, np.float32, Table, Table, F32]:
        bias = zeros(self._outputs) if self.bias is None else self.bias.numpy(force=True).copy()
        floor, (reads, _, writes, *_) = np.float32(self._ending.floor), self._tiling
        return self._matrices, bias, floor, reads, writes, self._blank

    @cached_property
    def _backward_arguments(self) -> tuple[F32, Table, Table, Table, F32]:
        return self._matrices, *self._tiling[:3], self._blank

    @cached_property
    def _matrices(self) -> F32:
        """Return one for each of Winograd's elements, or else one for all the taps."""
        weight = self.weight.numpy(force=True).reshape(self._outputs, self._inputs, -1)
        if self._tiling.winograd:
            return transformed(np.ascontiguousarray(weight))
        return in_blocks(weight.mT.reshape(self._outputs, -1))


@lru_cache(maxsize=64)
def _blank(channels: int) -> F32:
    return zeros(channels, LANES)


@kernel
def _forward(
    x: F32,
    gates: Bits,
    y: F32,
    matrices: F32,
    bias: F32,
    floor: np.float32,
    reads: Table,
    writes: Table,
    blank: F32,
    work: F32,
) -> None:
    tiles, elements, taps = reads.shape
    inputs = taps * x.shape[2]
    for first in range(0, len(x) * tiles, len(work)):
        count = min(len(work), len(x) * tiles - first)
        for t in range(count):
            group, tile = divmod(first + t, tiles)
            gather(x[group], reads[tile], blank, work[t])
        for element in range(elements):
            multiply(matrices, min(element, len(matrices) - 1), inputs, work, element, count)
        for t in range(count):
            group, tile = divmod(first + t, tiles)
            emit(work[t], bias, floor, writes[tile], gates[group, tile], y[group])


@kernel
def _backward(
    dy: F32,
    gates: Bits,
    dx: F32,
    matrices: F32,
    reads: Table,
    earlier: Table,
    writes: Table,
    blank: F32,
    work: F32,
) -> None:
    tiles, elements, _ = reads.shape
    for first in range(0, len(dy) * tiles, len(work)):
        count = min(len(work), len(dy) * tiles - first)
        for t in range(count):
            group, tile = divmod(first + t, tiles)
            spread(dy[group], writes[tile], gates[group, tile], blank, work[t], None)
        for element in range(elements):
            matrix = min(element, len(matrices) - 1)
            multiply_transposed(matrices, matrix, dy.shape[2], work, element, count)
        for t in range(count):
            group, tile = divmod(first + t, tiles)
            scatter(work[t], reads[tile], earlier[tile], blank, dx[group])


@kernel
def _backward_and_correlate(
    dy: F32,
    gates: Bits,
    dx: F32,
    x: F32,
    matrices: F32,
    reads: Table,
    earlier: Table,
    writes: Table,
    blank: F32,
    work: F32,
    sums: F32,
    bias: F32,
) -> None:
    """Both products use each element of dy while it is in the cache."""
    (tiles, elements, _), inputs, outputs = reads.shape, work[0], work[1]
    for first in range(0, len(x) * tiles, len(inputs)):
        count = min(len(inputs), len(x) * tiles - first)
        for t in range(count):
            group, tile = divmod(first + t, tiles)
            gather(x[group], reads[tile], blank, inputs[t])
            spread(dy[group], writes[tile], gates[group, tile], blank, outputs[t], bias)
        for element in range(elements):
            matrix = min(element, len(matrices) - 1)
            correlate(sums, matrix, outputs, inputs, element, count)
            if dx.size:
                multiply_transposed(matrices, matrix, dy.shape[2], outputs, element, count)
        for t in range(count if dx.size else 0):
            group, tile = divmod(first + t, tiles)
            scatter(outputs[t], reads[tile], earlier[tile], blank, dx[group])
