"""Lay any input out as an image that the Square attack can work on."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

_TILES = 5  # along each side, in Square's first perturbation under L2 and L1


class SquareLayout:
    """Square attacks `image`, and `read` turns its result into inputs.

    Under L2 and L1 it moves blocks of a fixed pattern, so each value of a row sums several cells.
    """

    def __init__(self, x: Tensor, rho: float, norm: str) -> None:
        self._x, self._rho, self._order = x, rho, {"linf": None, "l2": 2, "l1": 1}[norm]
        self._cells: Tensor | None = None
        self.image, count = x, x[0].numel()
        if x.dim() == 4 and (norm == "linf" or _is_tiled(*x.shape[2:])):
            return
        if norm == "linf":  # Square never moves the last column alone
            shape, cells = (1, 1, count + 1), torch.arange(count)
        elif x.dim() == 4:
            channels, height, width = x.shape[1:]
            side = _tiled_side(max(height, width))
            shape = (channels, side, side)
            cells = torch.arange(math.prod(shape)).view(shape)[:, :height, :width]
        else:
            side = _tiled_side(2 * max(_TILES, math.sqrt(count)))
            shape = (1, side, side)
            order = torch.randperm(side**2, generator=torch.Generator().manual_seed(0))
            cells = order[: side**2 // count * count]
        self._cells = cells.reshape(count, -1).to(x.device)
        self.image = x.new_full((len(x), *shape), 0.5)
        self.image.view(len(x), -1)[:, self._cells] = x.flatten(1)[..., None]

    def read(self, image: Tensor, rows: Tensor) -> Tensor:
        if self._cells is None:
            return image
        x = self._x[rows]
        change = (image.flatten(1)[:, self._cells] - x.flatten(1)[..., None]).sum(2)
        if self._order:
            change = self._rho * normalize(change, self._order)
        return (x + change.view_as(x)).clamp(0, 1)


def _is_tiled(height: int, width: int) -> bool:
    """At other sizes Square's first tiles overrun the image."""
    tile = height // _TILES
    fits = tile == 1 or (tile > 1 and height % _TILES // 2 + height // tile * tile <= height)
    return height == width and fits


def _tiled_side(least: float) -> int:
    return _TILES * math.ceil(least / _TILES)
