"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray 2016), for wide layers on a CPU.

A 6 x 6 tile gives 4 x 4 outputs with 36 multiplications per channel pair instead of 144.
Moving tiles in and out of that basis costs the same at any width, so only wide layers gain.
"""

from typing import Any

import torch
from torch import Tensor

MIN_CHANNELS = 64
_TILES_AT_ONCE = 128  # keeps the intermediate results in the cache
_MIN_TILES = 64  # fewer do not repay transforming the kernels


def _on_both_axes(rows: list[list[float]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64, device="cpu")
    return torch.kron(matrix, matrix).float()


_TILE = _on_both_axes(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = _on_both_axes(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
_OUTPUT = _on_both_axes(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def pays(x: Tensor) -> bool:
    """Decide by shape alone, never by timing, so that results can be reproduced."""
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.dim() == 4
        and x.shape[2] % 4 == x.shape[3] % 4 == 0
        and len(x) * x.shape[2] * x.shape[3] >= 16 * _MIN_TILES
    )


class Winograd:
    """A stride-1, padding-1 convolution with fixed weights, differentiable in its input."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.bias = bias
        self.kernels = _transform(weight)
        self.reverse_kernels = _transform(weight.transpose(0, 1).flip(2, 3))

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = _Convolve.apply(x, self)
        return result


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Winograd) -> Tensor:
        ctx.layer = layer
        return _convolve(x, layer.kernels, layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _convolve(gradient, ctx.layer.reverse_kernels, None), None


def _transform(weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape[:2]
    return (_KERNEL @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, inputs, outputs)


def _convolve(x: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
    count, inputs, height, width = x.shape
    outputs, down, across = kernels.shape[2], height // 4, width // 4
    result = torch.empty((count, outputs, height, width), memory_format=torch.channels_last)
    source, target = x.permute(0, 2, 3, 1), result.permute(0, 2, 3, 1)
    chunk = max(1, _TILES_AT_ONCE // (down * across))
    canvas = x.new_zeros(chunk, height + 2, width + 2, inputs)
    for first in range(0, count, chunk):
        padded = canvas[: count - first]
        padded[:, 1:-1, 1:-1] = source[first : first + chunk]
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
        products = torch.bmm((_TILE @ tiles).view(36, -1, inputs), kernels)
        if bias is not None:
            products[7] += bias  # the one basis element that all 16 outputs take with weight 1
        blocks = (_OUTPUT @ products.view(36, -1)).view(4, 4, -1, down, across, outputs)
        target[first : first + chunk].view(-1, down, 4, across, 4, outputs).copy_(
            blocks.permute(2, 3, 0, 4, 1, 5)
        )
    return result
