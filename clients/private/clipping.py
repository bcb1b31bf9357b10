"""Clip each example's gradient and sum them, without forming them where that costs more.

For a linear map that meets inputs a_t and output gradients g_t, an example's gradient is the sum
of g_t a_t'. Its squared norm is the sum of (a_s . a_t)(g_s . g_t), the ghost norm of Li et al.
2022. t runs over a convolution's positions, and over every pass that uses the weight.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# Terms that cancel leave rounding errors in the sum, so a norm is at least this share of theirs.
_CANCELLATION = 1e-4
_CACHED = 2**18  # values of patches that are made at once


class Window(NamedTuple):
    """A convolution's geometry, with a number for each axis."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def patches(self, x: Tensor) -> Tensor:
        """From (N, channels, *axes) to (N, *positions, *kernel, channels)."""
        if any(self.padding):
            x = pad(x, [side for side in reversed(self.padding) for _ in range(2)])
        for axis, (size, stride, _, dilation) in enumerate(zip(*self, strict=True), 2):
            x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        return x.movedim(1, -1)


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

    def form(self, weight: Tensor) -> Tensor:
        """Return each example's gradient, as (examples, outputs, features)."""
        formed = weight.new_empty(len(self.inputs), len(weight), weight[0].numel())
        patches = self.slopes[0].numel() // len(weight) * weight[0].numel()
        size = max(1, _CACHED // patches) if weight.is_cpu else len(formed)
        parts = (each.split(size) for each in (self.inputs, self.slopes, formed))
        for inputs, slopes, out in zip(*parts, strict=True):
            a, g = Use(inputs, slopes, self.window).factors(weight)
            torch.bmm(g.mT, a, out=out)
        return formed


class Gradients:
    """Every example's gradient for one `weight`: what its `uses` give, plus what is added.

    They are held flat and with the input channels last, as patches are quickest to copy.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.uses: list[Use] = []
        self._formed: Tensor | None = None
        self._channels = 1 if weight.dim() > 1 else -1

    def add(self, gradients: Tensor) -> None:
        """`gradients` has the shape (examples, *weight.shape)."""
        moved = gradients.movedim(2, -1) if self.weight.dim() > 1 else gradients
        self._add(moved.clone(memory_format=torch.contiguous_format))

    def squared_norms(self) -> Tensor | float:
        if self.uses and (self._formed is not None or self._forming_is_cheaper()):
            while self.uses:
                self._add(self.uses.pop().form(self.weight))
        if self._formed is not None:
            norms: Tensor = torch.linalg.vector_norm(self._formed, dim=1)
            return norms.square()
        if not self.uses:
            return 0.0
        factors = zip(*(use.factors(self.weight) for use in self.uses), strict=True)
        a, g = (torch.cat(each, 1).double() for each in factors)
        inner = a @ a.mT
        products = inner * (g @ g.mT)
        uncancelled = products.diagonal(dim1=1, dim2=2).sqrt().sum(1)
        squares = products.sum((1, 2)).maximum((_CANCELLATION * uncancelled).square())
        # Beside a vast input, the scaled g would be subnormal, and could round up past the clip.
        return squares.where(inner.flatten(1).amax(1).float() < math.inf, math.inf)

    def weighted_sum(self, scales: Tensor) -> Tensor:
        """An example with a value that is not finite has a scale of 0, and 0 x NaN is NaN."""
        total, scales = self.weight.new_zeros(self.weight.numel()), scales.to(self.weight.dtype)
        if self._formed is not None:
            total += scales @ self._formed.nan_to_num_()
        for use in self.uses:
            a, g = (factor.nan_to_num() for factor in use.factors(self.weight))
            total += ((g * scales.view(-1, 1, 1)).flatten(0, 1).T @ a.flatten(0, 1)).flatten()
        shape = self.weight.movedim(self._channels, -1).shape
        return total.view(shape).movedim(-1, self._channels)

    def _add(self, gradients: Tensor) -> None:
        flat = gradients.view(len(gradients), -1)
        self._formed = flat if self._formed is None else self._formed.add_(flat)

    def _forming_is_cheaper(self) -> bool:
        """Whether a gradient is at most twice the size of its factors."""
        outputs, features = len(self.weight), self.weight[0].numel()
        places = sum(use.slopes[0].numel() for use in self.uses) // outputs
        return outputs * features <= 2 * places * (outputs + features)


@torch.no_grad()
def clipped_sum(gradients: Sequence[Gradients], clip: float) -> list[Tensor]:
    """Sum g min(1, clip / |g|) over the examples. One whose |g|^2 is no finite float32 adds 0."""
    none = gradients[0].weight.new_zeros(1, dtype=torch.float64)
    squares = sum((each.squared_norms() for each in gradients), none)
    assert isinstance(squares, Tensor)
    scales = torch.where(squares.float() < math.inf, (clip / squares.sqrt()).clamp(max=1), 0)
    return [each.weighted_sum(scales) for each in gradients]
