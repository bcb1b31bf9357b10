"""From a norm's sums over the pixels to the terms that its kernels apply.

Both are tables of [groups, rows, channels, lanes], with a value for each channel of each example.
BatchNorm and GroupNorm differ only in which of those values they average together.
"""

import math

import numpy as np
from numba.extending import register_jitable

from clients.fast.lanes.compilation import kernel
from clients.fast.lanes.kernels import F32
from clients.fast.lanes.vectors import LANES

MEAN, SCALE, BIAS, INVERSE = TERMS = range(4)
"""The output is (x - mean) scale + bias. `INVERSE` is 1 / deviation, and 0 in an empty lane."""


@register_jitable
def _average(table: F32, row: int, count: int, groups: int) -> None:
    """Replace each value by the mean of its example's group of channels, or else of the batch."""
    channels = table.shape[2]
    size = channels // groups if groups else 1
    for first in range(0, channels, size):
        examples = 1 if groups else count
        for start in range(0, count, examples):
            total = 0.0
            for e in range(start, start + examples):
                for c in range(first, first + size):
                    total += table[e // LANES, row, c, e % LANES]
            for e in range(start, start + examples):
                for c in range(first, first + size):
                    table[e // LANES, row, c, e % LANES] = total / (examples * size)


@kernel
def measure(x: F32, count: int, groups: int, terms: F32) -> None:
    """From the sums of x - x[0] and of its square in rows 0 and 1, to the mean and the variance."""
    share = np.float32(1 / x.shape[1])
    for g, c in np.ndindex(len(x), x.shape[2]):
        for lane in range(LANES):
            offset = terms[g, 0, c, lane] * share
            terms[g, 0, c, lane] = terms[g, 2, c, lane] = x[g, 0, c, lane] + offset
            terms[g, 1, c, lane] = terms[g, 1, c, lane] * share - offset * offset
    _average(terms, 0, count, groups)
    for g, c in np.ndindex(len(x), x.shape[2]):
        for lane in range(LANES):
            offset = terms[g, 2, c, lane] - terms[g, 0, c, lane]
            terms[g, 1, c, lane] += offset * offset
    _average(terms, 1, count, groups)


@kernel
def complete(weight: F32, bias: F32, eps: float, count: int, terms: F32) -> None:
    """From the mean and the variance in rows 0 and 1, to the `TERMS`."""
    for g, c in np.ndindex(len(terms), len(weight)):
        for lane in range(LANES):
            inverse = np.float32(1) / math.sqrt(terms[g, 1, c, lane] + np.float32(eps))
            terms[g, INVERSE, c, lane] = inverse if g * LANES + lane < count else 0
            terms[g, SCALE, c, lane] = weight[c] * terms[g, INVERSE, c, lane]
            terms[g, BIAS, c, lane] = bias[c]


@kernel
def differentiate(
    weight: F32, terms: F32, pixels: int, count: int, groups: int, sums: F32, gradients: F32
) -> None:
    """From the sums of dy and of dy (x - mean), to the `gradients` of the bias and the weight.

    With u = (x - mean) / deviation and g = weight dy, the input's gradient is
    (g - mean(g) - u mean(g u)) / deviation. The sums are replaced by what its last two terms come
    to: a shift, and a slope in x - mean.
    """
    for c in range(len(weight)):
        of_bias = of_weight = 0.0
        for e in range(count):
            g, lane = e // LANES, e % LANES
            sums[g, 1, c, lane] *= terms[g, INVERSE, c, lane]
            of_bias, of_weight = of_bias + sums[g, 0, c, lane], of_weight + sums[g, 1, c, lane]
            sums[g, 0, c, lane] *= weight[c]
            sums[g, 1, c, lane] *= weight[c]
        gradients[0, c], gradients[1, c] = of_bias, of_weight
    _average(sums, 0, count, groups)
    _average(sums, 1, count, groups)
    for g, c in np.ndindex(len(terms), len(weight)):
        for lane in range(LANES):
            inverse = terms[g, INVERSE, c, lane]
            sums[g, 0, c, lane] *= -inverse / np.float32(pixels)
            sums[g, 1, c, lane] *= -inverse * inverse / np.float32(pixels)
