"""Clip each example's gradient and sum them, without forming them where that costs more.

For a linear map that meets inputs a_t and output gradients g_t, an example's gradient is the sum
of g_t a_t'. Its squared norm is the sum of (a_s . a_t)(g_s . g_t), the ghost norm of Li et al.
2022. t runs over a convolution's positions, and over every pass that uses the weight.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# Terms that cancel leave rounding errors in the sum, so a norm is at least this share of theirs.
_CANCELLATION = 1e-4


class Window(NamedTuple):
    """A convolution's geometry, with a number for each axis."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def patches(self, x: Tensor) -> Tensor:
        """From (N, channels, *axes) to (N, *positions, channels, *kernel)."""
        if any(self.padding):
            x = pad(x, [side for side in reversed(self.padding) for _ in range(2)])
        for axis, (size, stride, _, dilation) in enumerate(zip(*self, strict=True), 2):
            x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        return x.movedim(1, 1 + len(self.kernel))


class Use(NamedTuple):
    """One use of a weight: its inputs, and the gradient of its outputs. Examples come first."""

    inputs: Tensor
    slopes: Tensor
    window: Window | None

    def factors(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return a and g, each as (examples, t, features)."""
        a, g, examples = self.inputs, self.slopes, len(self.inputs)
        if self.window:
            axes = weight.dim() - 1
            a = self.window.patches(a.flatten(0, -axes - 1))
            g = g.movedim(-axes, -1)
        return a.reshape(examples, -1, weight[0].numel()), g.reshape(examples, -1, len(weight))


@dataclass
class Gradients:
    """Every example's gradient for one `weight`: what its `uses` give, plus what is `formed`."""

    weight: Tensor
    uses: list[Use] = field(default_factory=list)
    formed: Tensor | None = None

    def add(self, gradients: Tensor) -> None:
        self.formed = gradients if self.formed is None else self.formed + gradients

    def squared_norms(self) -> Tensor | float:
        places = sum(use.slopes[0].numel() // len(self.weight) for use in self.uses)
        if self.formed is not None or 4 * places**2 > self.weight.numel():
            while self.uses:
                a, g = self.uses.pop().factors(self.weight)
                self.add((g.mT @ a).view(-1, *self.weight.shape))
        if self.formed is not None:
            return torch.linalg.vector_norm(self.formed.reshape(len(self.formed), -1), dim=1) ** 2
        if not self.uses:
            return 0.0
        factors = zip(*(use.factors(self.weight) for use in self.uses), strict=True)
        a, g = (torch.cat(each, 1).double() for each in factors)
        products = (a @ a.mT) * (g @ g.mT)
        uncancelled = products.diagonal(dim1=1, dim2=2).sqrt().sum(1)
        return products.sum((1, 2)).maximum((_CANCELLATION * uncancelled) ** 2)

    def weighted_sum(self, scales: Tensor) -> Tensor:
        """An example with a value that is not finite has a scale of 0, and 0 x NaN is NaN."""
        total, scales = torch.zeros_like(self.weight), scales.to(self.weight.dtype)
        if self.formed is not None:
            total += torch.tensordot(scales, self.formed.nan_to_num(), 1)
        for use in self.uses:
            a, g = (factor.nan_to_num() for factor in use.factors(self.weight))
            scaled = g * scales.view(-1, 1, 1)
            total += (scaled.flatten(0, 1).T @ a.flatten(0, 1)).view(total.shape)
        return total


@torch.no_grad()
def clipped_sum(gradients: Sequence[Gradients], clip: float) -> list[Tensor]:
    """Sum g min(1, clip / |g|) over the examples. One whose |g|^2 is no finite float32 adds 0."""
    none = gradients[0].weight.new_zeros(1, dtype=torch.float64)
    squares = sum((each.squared_norms() for each in gradients), none)
    assert isinstance(squares, Tensor)
    scales = torch.where(squares.float() < math.inf, (clip / squares.sqrt()).clamp(max=1), 0)
    return [each.weighted_sum(scales) for each in gradients]
