"""Winograd's F(4 x 4, 3 x 3) (Lavin and Gray 2016): Y = A' [(G g G') * (B' d B)] A.

A 6 x 6 tile d gives 4 x 4 outputs with 36 multiplications for each pair of channels, not 144.
Gradients go back through the same maps, transposed.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from clients.fast.lanes.kernels import F32
from clients.fast.lanes.vectors import Value

ELEMENTS = 36

_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_ON_KERNELS = torch.from_numpy(np.kron(_G, _G)).float()


def kernels(taps: F32) -> F32:
    """G g G', from 9 taps to 36 elements along the first axis."""
    return _along_first_axis(_ON_KERNELS, taps)


def kernels_transposed(elements: F32) -> F32:
    return _along_first_axis(_ON_KERNELS.T, elements)


def _along_first_axis(matrix: torch.Tensor, array: F32) -> F32:
    # In torch, whose number of threads is fixed; NumPy's matrix products take all the cores.
    product = matrix.mm(torch.from_numpy(array.reshape(len(array), -1)))
    return product.numpy().reshape(-1, *array.shape[1:])


def on_both_axes(transform: Callable[..., Sequence[Value]], tile: list[Value]) -> Iterator[Value]:
    """Transform a square's columns and then its rows. Both squares are listed row by row."""
    side = math.isqrt(len(tile))
    for row in zip(*(transform(*tile[j::side]) for j in range(side)), strict=True):
        yield from transform(*row)


def to_basis(d0: Value, d1: Value, d2: Value, d3: Value, d4: Value, d5: Value) -> Sequence[Value]:
    """B' d."""
    a, b, c, d = d4 - 4 * d2, d3 - 4 * d1, d4 - d2, d3 - d1
    return c + 4 * (d0 - d2), a + b, a - b, c + 2 * d, c - 2 * d, d5 - d3 - 4 * d


def to_basis_transposed(
    v0: Value, v1: Value, v2: Value, v3: Value, v4: Value, v5: Value
) -> Sequence[Value]:
    """B v."""
    a, b, c, d = v1 + v2, v1 - v2, v3 + v4, v3 - v4
    odd, even = b - v5, c + v0
    return 4 * v0, -4 * odd - 2 * d, -4 * (v0 + a) - even, odd - 4 * v5 + 2 * d, a + even, v5


def from_basis(m0: Value, m1: Value, m2: Value, m3: Value, m4: Value, m5: Value) -> Sequence[Value]:
    """A' m."""
    a, b, c, d = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return m0 + a + c, b + 2 * d, a + 4 * c, b + 8 * d + m5


def from_basis_transposed(y0: Value, y1: Value, y2: Value, y3: Value) -> Sequence[Value]:
    """A y."""
    a, b, c, d = y0 + y2, y1 + y3, y0 + 4 * y2, y1 + 4 * y3
    return y0, a + b, a - b, c + 2 * d, c - 2 * d, y3
