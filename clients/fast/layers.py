"""The layers that have kernels. Each runs in lanes where it can, and otherwise in torch."""

import math
import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, max_pool2d

from clients.fast.batch import to_lanes, to_torch
from clients.fast.ending import Ending
from clients.fast.lanes.convolution import Convolution
from clients.fast.lanes.normalisation import Normalisation
from clients.fast.lanes.tape import InLanes
from clients.fast.lanes.tiling import Geometry, Pair
from clients.fast.lanes.vectors import LANES

Norm = nn.BatchNorm2d | nn.GroupNorm
NORMS = get_args(Norm)


class Conv:
    """`ending(norm(conv(x)))`, for the weights as they stand at its first call.

    A `frozen` one gives them no gradient, and only such a one has a `norm`, in eval mode.
    As in torch, the sizes are the weight's, whatever the layer's attributes say.
    """

    def __init__(
        self, ending: Ending, frozen: bool, conv: nn.Conv2d, norm: nn.BatchNorm2d | None = None
    ) -> None:
        self._conv, self._norm, self._ending, self._frozen = conv, norm, ending, frozen
        self._kernels: dict[Pair, Convolution | None] = {}

    def __call__(self, value: Any) -> Any:
        conv, (weight, bias) = self._conv, self._parameters
        outputs, inputs = weight.shape[0], weight.shape[1] * conv.groups
        depthwise = 1 < conv.groups == inputs == outputs
        if (depthwise or conv.groups == 1) and (x := _if_it_fits(value, inputs, weight)):
            if depthwise:  # which in lanes is one of 16 times the channels
                return InLanes.of(self._in_torch(x.lanes(), *self._repeated, LANES), x.count)
            if kernel := self._kernel(x.image):
                return x.through(kernel)
        return self._in_torch(to_torch(value), self._channels_last, bias, 1)

    def _in_torch(self, x: Tensor, weight: Tensor, bias: Tensor | None, copies: int) -> Tensor:
        conv = self._conv
        geometry: Any = conv.stride, conv.padding, conv.dilation, conv.groups * copies
        return self._ending(conv2d(x, weight, bias, *geometry))

    def _kernel(self, image: Pair) -> Convolution | None:
        if image not in self._kernels:
            geometry = _geometry(self._conv)
            fits = min(geometry.output(image)) >= self._ending.pool  # or else torch says why not
            self._kernels[image] = (
                Convolution(*self._parameters, geometry, image, self._ending) if fits else None
            )
        return self._kernels[image]

    @cached_property
    def _parameters(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._conv.weight, self._conv.bias
        if not self._frozen:
            return weight, bias
        weight, bias = weight.detach(), None if bias is None else bias.detach()
        return _folded(weight, bias, self._norm) if self._norm else (weight, bias)

    @cached_property
    def _channels_last(self) -> Tensor:
        return self._parameters[0].contiguous(memory_format=torch.channels_last)

    @cached_property
    def _repeated(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._parameters
        repeated = weight.repeat_interleave(LANES, 0)
        return repeated, None if bias is None else bias.repeat_interleave(LANES)


def has_kernel(conv: Any) -> bool:
    return (
        type(conv) is nn.Conv2d
        and conv.padding_mode == "zeros"
        and (conv.padding != "same" or all(side % 2 for side in conv.weight.shape[2:]))
    )


def _geometry(conv: nn.Conv2d) -> Geometry:
    kernel, dilation = tuple(conv.weight.shape[2:]), _pair(conv.dilation)
    if isinstance(conv.padding, str):
        sides = zip(kernel, dilation, strict=True)
        padding = tuple(side // 2 * step * (conv.padding == "same") for side, step in sides)
    else:
        padding = _pair(conv.padding)
    return Geometry(kernel, _pair(conv.stride), padding, dilation)


def _pair(size: Any) -> Pair:
    """torch takes one number, alone or in a sequence, for both axes."""
    sizes = tuple(map(operator.index, size if isinstance(size, Sequence) else [size]))
    return sizes * 2 if len(sizes) == 1 else sizes


@torch.no_grad()
def _folded(weight: Tensor, bias: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    """torch's `fuse_conv_bn_weights` takes as long as a narrow layer's whole pass."""
    scale = (norm.running_var + norm.eps).rsqrt_()
    if norm.weight is not None:
        scale *= norm.weight
    shift = scale * (-norm.running_mean if bias is None else bias - norm.running_mean)
    return weight * scale.view(-1, 1, 1, 1), shift if norm.bias is None else shift + norm.bias


def normalise(ending: Ending, frozen: bool, norm: Norm, value: Any) -> Any:
    """`ending(norm(x))`. A `frozen` norm's parameters get no gradient."""
    weight, bias = (p.detach() if frozen and p is not None else p for p in (norm.weight, norm.bias))
    if not (x := _if_it_fits(value, None, weight)):
        return ending(norm.forward(to_torch(value)))
    odd = any(side % ending.pool for side in x.image)
    fused = ending._replace(pool=1) if odd else ending
    kernel = Normalisation(weight, bias, norm.eps, x.image, fused, x.count, **_statistics(norm))
    y = x.through(kernel)
    if isinstance(norm, nn.BatchNorm2d) and norm.training and norm.track_running_stats:
        _track(norm, kernel, x.count * math.prod(x.image))
    return InLanes.of(max_pool2d(y.lanes(), ending.pool), x.count) if odd else y


def uses_running_statistics(norm: Any) -> bool:
    return type(norm) is nn.BatchNorm2d and not norm.training and norm.running_mean is not None


def _statistics(norm: Norm) -> dict[str, Any]:
    if isinstance(norm, nn.GroupNorm):
        return {"groups": norm.num_groups}
    running = norm.running_mean, norm.running_var
    return {"running": running} if uses_running_statistics(norm) else {}


def _track(norm: Any, batch: Normalisation, values: int) -> None:
    """Move the running statistics as `BatchNorm2d` does."""
    seen = norm.num_batches_tracked.add_(1)
    share = 1 / int(seen) if norm.momentum is None else norm.momentum
    # Through `.data`, since an earlier pass in torch may hold them for its backward pass.
    norm.running_mean.data.lerp_(torch.from_numpy(batch.mean[:, 0]), share)
    unbiased = batch.variance[:, 0] * (values / (values - 1))
    norm.running_var.data.lerp_(torch.from_numpy(unbiased), share)


def _if_it_fits(value: Any, channels: int | None, weight: Tensor | None) -> InLanes | None:
    if weight is not None and not (weight.is_cpu and weight.dtype == torch.float32):
        return None
    return to_lanes(value, channels)
