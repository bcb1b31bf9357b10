"""Winograd's F(4 x 4, 3 x 3) (Lavin and Gray 2016): Y = A' [(G g G') * (B' d B)] A.

A 6 x 6 tile d gives 4 x 4 outputs with 36 multiplications for each pair of channels, not 144.
Gradients go back through the same maps, transposed.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from clients.fast.lanes.vectors import Value

ELEMENTS = 36


def on_both_axes(transform: Callable[..., Sequence[Value]], tile: list[Value]) -> Iterator[Value]:
    """Transform a square's columns and then its rows. Both squares are listed row by row."""
    side = math.isqrt(len(tile))
    for row in zip(*(transform(*tile[j::side]) for j in range(side)), strict=True):
        yield from transform(*row)


def weights_to_basis(g0: Value, g1: Value, g2: Value) -> Sequence[Value]:
    """G g."""
    a, b = (g0 + g2) * (-1 / 6), g1 * (-1 / 6)
    c, d = (g0 + 4 * g2) * (1 / 24), g1 * (1 / 12)
    return g0 * 0.25, a + b, a - b, c + d, c - d, g2


def weights_to_basis_transposed(
    u0: Value, u1: Value, u2: Value, u3: Value, u4: Value, u5: Value
) -> Sequence[Value]:
    """G' u."""
    a, b, c, d = (u1 + u2) * (-1 / 6), (u1 - u2) * (-1 / 6), (u3 + u4) * (1 / 24), u3 - u4
    return u0 * 0.25 + a + c, b + d * (1 / 12), a + 4 * c + u5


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
