"""Lay any input out as an image that the Square attack can work on."""

import math

import torch
from torch import Tensor

_TILES = 5  # along each side, in Square's first perturbation under L2 and L1


class Canvas:
    """`image` holds the inputs, among grey cells that stand for nothing."""

    def __init__(self, x: Tensor, rho: float, norm: str) -> None:
        self._x, self._rho, self._order = x, rho, {"linf": None, "l2": 2, "l1": 1}[norm]
        self._cells: Tensor | None = None
        self.image, count = x, x[0].numel()
        if x.dim() == 4:
            channels, height, width = x.shape[1:]
            if norm == "linf" or (height == width and _is_tiled(height)):
                return
        else:
            channels, width = 1, count if norm == "linf" else math.isqrt(count - 1) + 1
            height = math.ceil(count / width)
        side = _TILES * math.ceil(max(height, width) / _TILES)
        # Under L-infinity, Square never moves the last column alone.
        shape = (channels, 1, width + 1) if norm == "linf" else (channels, side, side)
        places = torch.arange(math.prod(shape), device=x.device).view(shape)
        self._cells = places[:, :height, :width].flatten()[:count]
        self.image = x.new_full((len(x), *shape), 0.5)
        self.image.view(len(x), -1)[:, self._cells] = x.flatten(1)

    def read(self, image: Tensor, rows: Tensor) -> Tensor:
        """Return the inputs that `image` stands for, with the grey cells' budget given back."""
        if self._cells is None:
            return image
        x = self._x[rows]
        change = image.flatten(1)[:, self._cells] - x.flatten(1)
        if self._order:
            change = self._rho * torch.nn.functional.normalize(change, self._order)
        return (x + change.view_as(x)).clamp(0, 1)


def _is_tiled(side: int) -> bool:
    """At other sizes Square's first tiles overrun the image."""
    tile = side // _TILES
    return tile == 1 or (tile > 1 and side % _TILES // 2 + side // tile * tile <= side)
