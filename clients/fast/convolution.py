"""A convolution with fixed weights, and the BatchNorm after it folded in."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d
from torch.nn.utils.fusion import fuse_conv_bn_weights

from clients.fast import winograd


class FrozenConv:
    """What `norm(conv(x))` computes in eval mode, with the weights as they stand now."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d | None) -> None:
        weight, bias = conv.weight, conv.bias
        if norm is not None:
            assert norm.running_mean is not None
            assert norm.running_var is not None
            with torch.no_grad():
                weight, bias = fuse_conv_bn_weights(
                    weight,
                    bias,
                    norm.running_mean,
                    norm.running_var,
                    norm.eps,
                    norm.weight,
                    norm.bias,
                )
        self._weight = weight.detach().contiguous(memory_format=torch.channels_last)
        self._bias = None if bias is None else bias.detach()
        self._geometry: tuple[Any, ...] = (conv.stride, conv.padding, conv.dilation, conv.groups)
        plain = conv.kernel_size == (3, 3) and self._geometry == ((1, 1), (1, 1), (1, 1), 1)
        self._wide_3x3 = plain and min(weight.shape[:2]) >= winograd.MIN_CHANNELS

    @cached_property
    def _winograd(self) -> winograd.Winograd:
        return winograd.Winograd(self._weight, self._bias)

    def __call__(self, x: Tensor) -> Tensor:
        if self._wide_3x3 and winograd.pays(x):
            return self._winograd(x)
        return conv2d(x, self._weight, self._bias, *self._geometry)
