"""BatchNorm and GroupNorm with their activation and pooling, and their gradients."""

import math
import operator
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import batch_norm, group_norm

from clients.fast.ending import Ending
from clients.fast.lanes import statistics
from clients.fast.lanes.compilation import kernel
from clients.fast.lanes.gates import WINDOWS, largest, routed
from clients.fast.lanes.kernels import F32, Bits, Table, by_groups, check_shape, empty, zeros
from clients.fast.lanes.silu import silu, silu_slope
from clients.fast.lanes.statistics import BIAS, MEAN, SCALE, TERMS
from clients.fast.lanes.tape import Backward, Gradients
from clients.fast.lanes.tiling import Sides, pooling_windows
from clients.fast.lanes.vectors import LANES, Integers, Masks, Value, Vectors, cases, inlined, loop

_SILU = 0
"""The `kind` of ending that has no gates. Any other kind is the number of values in a window."""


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
        image: Sides,
        ending: Ending,
        count: int,
        running: tuple[Tensor, Tensor] | None = None,
        groups: int = 0,
    ) -> None:
        window = ending.window(image)
        if any(map(operator.mod, image, window)) or math.prod(window) not in WINDOWS:
            raise ValueError(f"a kernel cannot pool an image of {tuple(image)} by {ending.pool}")
        self.weight, self.bias, self._pixels = weight, bias, math.prod(image)
        self._eps, self._count, self._running, self._groups = eps, count, running, groups
        self._windows = pooling_windows(image, window)
        self._ending, self.output = ending, tuple(map(operator.floordiv, image, window))
        self._kind = _SILU if ending.silu else math.prod(window)

    def in_torch(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self._groups:
            return self._ending(group_norm(x, self._groups, weight, bias, self._eps))
        mean, variance = self._running or (None, None)
        return self._ending(
            batch_norm(x, mean, variance, weight, bias, mean is None, eps=self._eps)
        )

    def forward(self, x: F32) -> tuple[F32, Backward]:
        """Without `running` statistics, this leaves the first example's `mean` and `variance`."""
        groups, channels = -(-self._count // LANES), x.shape[2]
        check_shape(x, groups, self._pixels, channels, LANES)
        weight, bias = _values(self.weight, channels, 1), _values(self.bias, channels, 0)
        terms = zeros(groups, len(TERMS), channels, LANES)
        if self._running:
            terms[:, 0], terms[:, 1] = (_values(v, channels, 0)[:, None] for v in self._running)
        else:
            by_groups(_moments, x, terms)
            statistics.measure(x, self._count, self._groups, terms)
            self.mean, self.variance = terms[0, :2, :, 0].copy()
        statistics.complete(weight, bias, float(self._eps), self._count, terms)
        y = empty(groups, len(self._windows), channels, LANES)
        gates = np.empty((*y.shape[:3], self._windows.shape[1]), np.uint16)
        floor = np.float32(self._ending.floor)
        by_groups(partial(_scale, self._kind, self._windows, floor), x, terms, gates, y)
        return y, partial(self._backward, weight, x, terms, gates)

    def _backward(
        self, weight: F32, x: F32, terms: F32, gates: Bits, dy: F32, _: bool
    ) -> Gradients:
        check_shape(dy, *gates.shape[:3], LANES)
        sums, gradients = zeros(len(x), 2, *x.shape[2:]), np.zeros((2, len(weight)), np.float32)
        fixed, batches = (self._kind, self._windows), (x, terms, gates, dy, sums)
        if not self._running or any(
            p is not None and p.requires_grad for p in (self.weight, self.bias)
        ):
            by_groups(partial(_gated_sums, *fixed), *batches)
            sizes = self._pixels, self._count, self._groups
            statistics.differentiate(weight, terms, *sizes, sums, gradients)
            if self._running:  # which do not depend on the input
                sums.fill(0)
        by_groups(partial(_scale_back, *fixed), *batches, dx := empty(*x.shape))
        return dx, torch.from_numpy(gradients[1]), torch.from_numpy(gradients[0])


def _values(tensor: Tensor | None, channels: int, default: float) -> F32:
    if tensor is None:
        return np.full(channels, default, np.float32)
    check_shape(tensor, channels)
    return np.ascontiguousarray(tensor.numpy(force=True))


@inlined
def _add_moments(x: Vectors, sums: Vectors) -> None:
    """Measured from the first pixel, since the squares of large values would swamp a variance."""
    for pixel in loop(x.shape[0]):
        for c in loop(x.shape[1]):
            offset = x[pixel, c] - x[0, c]
            sums[0, c] += offset
            sums[1, c] += offset * offset


def _kinds(kind: Value, window: Integers) -> Iterator[tuple[bool, list[Value]]]:
    """Yield whether the ending is a SiLU, and the window's pixels."""
    for case in cases(kind, (_SILU, *WINDOWS)):
        yield case == _SILU, [window[i] for i in range(max(1, case))]


def _routed(
    smooth: bool, centred: list[Value], terms: Vectors, c: Value, gates: Masks, dy: Value
) -> list[Value]:
    """Return the gradient of each value of a window, before the ending."""
    if smooth:
        return [dy * silu_slope(centred[0] * terms[SCALE, c] + terms[BIAS, c])]
    return routed(dy, len(centred), gates.at(c))


@inlined
def _scale_window(
    kind: Value,
    x: Vectors,
    window: Integers,
    terms: Vectors,
    floor: Value,
    gates: Masks,
    y: Vectors,
) -> None:
    for smooth, pixels in _kinds(kind, window):
        for c in loop(x.shape[1]):
            mean, scale, bias = (terms[row, c] for row in (MEAN, SCALE, BIAS))
            values = [(x[pixel, c] - mean) * scale + bias for pixel in pixels]
            y[c] = silu(*values) if smooth else largest(values, floor, gates.at(c))


@inlined
def _sum_window(
    kind: Value,
    x: Vectors,
    window: Integers,
    terms: Vectors,
    gates: Masks,
    dy: Vectors,
    sums: Vectors,
) -> None:
    for smooth, pixels in _kinds(kind, window):
        for c in loop(x.shape[1]):
            centred = [x[pixel, c] - terms[MEAN, c] for pixel in pixels]
            total, product = sums[0, c], sums[1, c]
            shares = _routed(smooth, centred, terms, c, gates, dy[c])
            for value, share in zip(centred, shares, strict=True):
                total, product = total + share, product + share * value
            sums[0, c], sums[1, c] = total, product


@inlined
def _scale_window_back(
    kind: Value,
    x: Vectors,
    window: Integers,
    terms: Vectors,
    gates: Masks,
    dy: Vectors,
    sums: Vectors,
    dx: Vectors,
) -> None:
    for smooth, pixels in _kinds(kind, window):
        for c in loop(x.shape[1]):
            centred = [x[pixel, c] - terms[MEAN, c] for pixel in pixels]
            scale, shift, slope = terms[SCALE, c], sums[0, c], sums[1, c]
            shares = _routed(smooth, centred, terms, c, gates, dy[c])
            for pixel, value, share in zip(pixels, centred, shares, strict=True):
                dx[pixel, c] = share * scale + (value * slope + shift)


@kernel
def _moments(x: F32, sums: F32) -> None:
    for group in range(len(x)):
        _add_moments(x[group], sums[group])


@kernel
def _scale(
    kind: int, windows: Table, floor: np.float32, x: F32, terms: F32, gates: Bits, y: F32
) -> None:
    for g in range(len(x)):
        for w in range(len(windows)):
            _scale_window(kind, x[g], windows[w], terms[g], floor, gates[g, w], y[g, w])


@kernel
def _gated_sums(
    kind: int, windows: Table, x: F32, terms: F32, gates: Bits, dy: F32, sums: F32
) -> None:
    for g in range(len(x)):
        for w in range(len(windows)):
            _sum_window(kind, x[g], windows[w], terms[g], gates[g, w], dy[g, w], sums[g])


@kernel
def _scale_back(
    kind: int, windows: Table, x: F32, terms: F32, gates: Bits, dy: F32, sums: F32, dx: F32
) -> None:
    for g in range(len(x)):
        for w in range(len(windows)):
            window = windows[w]
            _scale_window_back(kind, x[g], window, terms[g], gates[g, w], dy[g, w], sums[g], dx[g])
