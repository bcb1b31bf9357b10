"""BatchNorm and GroupNorm with their ReLU and pooling, and their gradients.

The kernels sum each channel of each example over its pixels. The two norms differ only in which
of those sums they then average together.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import batch_norm, group_norm

from clients.fast.ending import Ending
from clients.fast.lanes.compilation import kernel
from clients.fast.lanes.gates import WINDOWS, largest, routed
from clients.fast.lanes.kernels import F32, Bits, Table, by_groups, check_shape, empty, zeros
from clients.fast.lanes.tape import Backward, Gradients
from clients.fast.lanes.tiling import Pair, pooling_windows
from clients.fast.lanes.vectors import LANES, Integers, Masks, Value, Vectors, cases, inlined, loop

_quietly = np.errstate(all="ignore")  # a diverged run is reported by its loss


class Normalisation:
    """One pass of a batch of `count` examples, whose sides the ending's pool divides.

    It normalises by `running` statistics (means and variances) if they are given, or else within
    each of an example's `groups` of channels, or else over the batch.
    """

    def __init__(
        self,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        image: Pair,
        ending: Ending,
        count: int,
        running: tuple[Tensor, Tensor] | None = None,
        groups: int = 0,
    ) -> None:
        if any(side % ending.pool for side in image):
            raise ValueError(f"a kernel cannot pool an image of {tuple(image)} by {ending.pool}")
        self.weight, self.bias, self._pixels = weight, bias, math.prod(image)
        self._weight, self._bias = _column(weight, 1), _column(bias, 0)
        self._eps, self._count, self._running, self._groups = eps, count, running, groups
        self._windows = pooling_windows(image, ending.pool)
        self._ending, self.output = ending, tuple(side // ending.pool for side in image)
        lanes = np.arange(-(-count // LANES) * LANES).reshape(-1, 1, LANES)
        self._filled = (lanes < count).astype(np.float32)

    def in_torch(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self._groups:
            return self._ending(group_norm(x, self._groups, weight, bias, self._eps))
        mean, variance = self._running or (None, None)
        return self._ending(
            batch_norm(x, mean, variance, weight, bias, mean is None, eps=self._eps)
        )

    @_quietly
    def forward(self, x: F32) -> tuple[F32, Backward]:
        """This leaves the `mean` and the `variance` that it used."""
        check_shape(x, len(self._filled), self._pixels, x.shape[2], LANES)
        for each in (self.weight, self.bias, *(self._running or ())):
            if each is not None:
                check_shape(each, x.shape[2])
        if self._running:
            self.mean, self.variance = (_column(each, 0) for each in self._running)
        else:
            sums = zeros(len(x), 2, *x.shape[2:])
            by_groups(_moments, x, sums)
            offsets, squares = sums.swapaxes(0, 1) / x.shape[1]
            means = x[:, 0] + offsets
            self.mean = self._average(means)
            self.variance = self._average(squares - offsets**2 + (means - self.mean) ** 2)
        self._inverse = self._filled / np.sqrt(self.variance + self._eps)
        scale = self._weight * self._inverse
        y = empty(len(x), len(self._windows), *x.shape[2:])
        gates = np.empty((*y.shape[:3], self._windows.shape[1]), np.uint16)
        terms = _terms(x, self.mean, scale, self._bias)
        floor = np.float32(self._ending.floor)
        by_groups(partial(_scale, self._windows, floor), x, terms, gates, y)
        return y, partial(self._backward, x, gates)

    @_quietly
    def _backward(self, x: F32, gates: Bits, dy: F32, _: bool) -> Gradients:
        """With u = (x - mean) / deviation and g = weight dy, the input's gradient is
        (g - mean(g) - u mean(g u)) / deviation. Running statistics have no such means.
        """
        check_shape(dy, *gates.shape[:3], LANES)
        sums = zeros(len(x), 2, *x.shape[2:])
        if not self._running or any(
            p is not None and p.requires_grad for p in (self.weight, self.bias)
        ):
            by_groups(partial(_gated_sums, self._windows), x, _terms(x, self.mean), gates, dy, sums)
        of_bias, of_weight = sums[:, 0], sums[:, 1] * self._inverse
        slope = shift = np.zeros(1, np.float32)
        if not self._running:
            share = -self._inverse / x.shape[1]
            shift = share * self._average(self._weight * of_bias)
            slope = share * self._inverse * self._average(self._weight * of_weight)
        dx = empty(*x.shape)
        terms = _terms(x, self.mean, slope, shift, self._weight * self._inverse)
        by_groups(partial(_scale_back, self._windows), x, terms, gates, dy, dx)
        return dx, torch.from_numpy(of_weight.sum((0, 2))), torch.from_numpy(of_bias.sum((0, 2)))

    def _average(self, values: F32) -> F32:
        if self._groups:
            grouped = values.reshape(len(values), self._groups, -1, LANES)
            means: F32 = grouped.mean(2).repeat(grouped.shape[2], axis=1)
        else:
            means = (values * self._filled).sum((0, 2))[:, None] / self._count
        return means


def _column(values: Tensor | None, default: float) -> F32:
    return np.full(1, default, np.float32) if values is None else values.numpy(force=True)[:, None]


def _terms(x: F32, *terms: F32) -> F32:
    """Give each term a value for every channel of every example."""
    table = empty(len(x), len(terms), *x.shape[2:])
    for i, term in enumerate(terms):
        table[:, i] = term
    return table


@inlined
def _add_moments(x: Vectors, sums: Vectors) -> None:
    """Measured from the first pixel, since the squares of large values would swamp a variance."""
    for pixel in loop(x.shape[0]):
        for c in loop(x.shape[1]):
            offset = x[pixel, c] - x[0, c]
            sums[0, c] += offset
            sums[1, c] += offset * offset


@inlined
def _scale_window(
    x: Vectors, window: Integers, terms: Vectors, floor: Value, gates: Masks, y: Vectors
) -> None:
    for size in cases(window.shape[0], WINDOWS):
        pixels = [x.at(window[i]) for i in range(size)]
        for c in loop(x.shape[1]):
            mean, scale, shift = (terms[i, c] for i in range(3))
            values = [(pixel[c] - mean) * scale + shift for pixel in pixels]
            y[c] = largest(values, floor, gates.at(c))


@inlined
def _sum_window(
    x: Vectors, window: Integers, terms: Vectors, gates: Masks, dy: Vectors, sums: Vectors
) -> None:
    for size in cases(window.shape[0], WINDOWS):
        pixels = [x.at(window[i]) for i in range(size)]
        for c in loop(x.shape[1]):
            mean, total, product = terms[0, c], sums[0, c], sums[1, c]
            for pixel, share in zip(pixels, routed(dy[c], size, gates.at(c)), strict=True):
                total, product = total + share, product + share * (pixel[c] - mean)
            sums[0, c], sums[1, c] = total, product


@inlined
def _scale_window_back(
    x: Vectors, window: Integers, terms: Vectors, gates: Masks, dy: Vectors, dx: Vectors
) -> None:
    for size in cases(window.shape[0], WINDOWS):
        pixels = [window[i] for i in range(size)]
        for c in loop(x.shape[1]):
            mean, slope, shift, scale = (terms[i, c] for i in range(4))
            for pixel, share in zip(pixels, routed(dy[c], size, gates.at(c)), strict=True):
                dx[pixel, c] = share * scale + ((x[pixel, c] - mean) * slope + shift)


@kernel
def _moments(x: F32, sums: F32) -> None:
    for group in range(len(x)):
        _add_moments(x[group], sums[group])


@kernel
def _scale(windows: Table, floor: np.float32, x: F32, terms: F32, gates: Bits, y: F32) -> None:
    for g in range(len(x)):
        for w in range(len(windows)):
            _scale_window(x[g], windows[w], terms[g], floor, gates[g, w], y[g, w])


@kernel
def _gated_sums(windows: Table, x: F32, terms: F32, gates: Bits, dy: F32, sums: F32) -> None:
    for g in range(len(x)):
        for w in range(len(windows)):
            _sum_window(x[g], windows[w], terms[g], gates[g, w], dy[g, w], sums[g])


@kernel
def _scale_back(windows: Table, x: F32, terms: F32, gates: Bits, dy: F32, dx: F32) -> None:
    for g in range(len(x)):
        for w in range(len(windows)):
            _scale_window_back(x[g], windows[w], terms[g], gates[g, w], dy[g, w], dx[g])
