"""The layers that have kernels. Each runs in lanes where it can, and otherwise in torch."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from clients.fast.batch import to_lanes, to_torch
from clients.fast.ending import Ending
from clients.fast.lanes.convolution import Convolution, convolve
from clients.fast.lanes.normalisation import Normalisation
from clients.fast.lanes.tape import InLanes
from clients.fast.lanes.tiling import Geometry, Sides
from clients.fast.lanes.vectors import LANES

AnyConv = nn.Conv1d | nn.Conv2d
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d
Norm = BatchNorm | nn.GroupNorm
CONVS, NORMS = get_args(AnyConv), get_args(Norm)


class Conv:
    """`ending(norm(conv(x)))`, for the weights as they stand at its first call.

    A `frozen` one gives them no gradient, and only such a one has a `norm`, in eval mode.
    As in torch, the sizes are the weight's, whatever the layer's attributes say.
    """

    def __init__(
        self, ending: Ending, frozen: bool, conv: AnyConv, norm: BatchNorm | None = None
    ) -> None:
        self._conv, self._norm, self._ending, self._frozen = conv, norm, ending, frozen
        self._geometry = _geometry(conv)
        self._kernels: dict[Sides, Convolution | None] = {}

    def __call__(self, value: Any) -> Any:
        conv, (weight, bias) = self._conv, self._parameters
        outputs, inputs = weight.shape[0], weight.shape[1] * conv.groups
        depthwise = 1 < conv.groups == inputs == outputs
        axes = weight.dim() - 2
        covered = (depthwise or conv.groups == 1) and len(self._ending.pool) in (0, axes)
        if covered and (x := _if_it_fits(value, inputs, axes, weight)):
            if depthwise:  # which in lanes is one of 16 times the channels
                return InLanes.of(self._in_torch(x.lanes(), *self._repeated, LANES), x.count)
            if kernel := self._kernel(x.image):
                return x.through(kernel)
        return self._in_torch(to_torch(value), self._channels_last, bias, 1)

    def _in_torch(self, x: Tensor, weight: Tensor, bias: Tensor | None, copies: int) -> Tensor:
        return self._ending(convolve(x, weight, bias, self._geometry, self._conv.groups * copies))

    def _kernel(self, image: Sides) -> Convolution | None:
        if image not in self._kernels:
            geometry = self._geometry
            fits = geometry.fits(image, self._ending.window(image))  # or else torch says why not
            self._kernels[image] = (
                Convolution(*self._parameters, geometry, image, self._ending) if fits else None
            )
        return self._kernels[image]

    @cached_property
    def _parameters(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._conv.weight, self._conv.bias
        if not self._frozen:
            return weight, bias
        if self._norm:
            return _folded([self])[0]
        return weight.detach(), None if bias is None else bias.detach()

    @cached_property
    def _channels_last(self) -> Tensor:
        weight = self._parameters[0]
        return weight.contiguous(memory_format=torch.channels_last) if weight.dim() == 4 else weight

    @cached_property
    def _repeated(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._parameters
        repeated = weight.repeat_interleave(LANES, 0)
        return repeated, None if bias is None else bias.repeat_interleave(LANES)


def has_kernel(conv: Any) -> bool:
    return (
        type(conv) in CONVS
        and conv.padding_mode == "zeros"
        and (conv.padding != "same" or all(side % 2 for side in conv.weight.shape[2:]))
    )


def _geometry(conv: AnyConv) -> Geometry:
    kernel = tuple(conv.weight.shape[2:])

    def each_axis(size: Any) -> Sides:
        """torch takes one number, alone or in a sequence, for every axis."""
        sizes = tuple(map(operator.index, size if isinstance(size, Sequence) else [size]))
        return sizes * len(kernel) if len(sizes) == 1 else sizes

    dilation = each_axis(conv.dilation)
    if isinstance(conv.padding, str):
        sides = zip(kernel, dilation, strict=True)
        padding = tuple(side // 2 * step * (conv.padding == "same") for side, step in sides)
    else:
        padding = each_axis(conv.padding)
    return Geometry(kernel, each_axis(conv.stride), padding, dilation)


def fold_together(convs: Iterable[Conv]) -> None:
    """Fold every norm now, in a few operations for all, where each would launch as many."""
    if normed := [each for each in convs if each._norm]:
        for each, parameters in zip(normed, _folded(normed), strict=True):
            each._parameters = parameters


@torch.no_grad()
def _folded(convs: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
    norms, layers = [each._norm for each in convs], [each._conv for each in convs]
    means = [norm.running_mean for norm in norms]

    def filled(tensors: Iterable[Tensor | None], value: float) -> list[Tensor]:
        pairs = zip(tensors, means, strict=True)
        return [torch.full_like(like, value) if own is None else own for own, like in pairs]

    scales = torch._foreach_add([n.running_var for n in norms], [n.eps for n in norms])
    torch._foreach_rsqrt_(scales)
    torch._foreach_mul_(scales, filled((norm.weight for norm in norms), 1))
    shifts = torch._foreach_sub(filled((layer.bias for layer in layers), 0), means)
    torch._foreach_mul_(shifts, scales)
    torch._foreach_add_(shifts, filled((norm.bias for norm in norms), 0))
    return [
        (layer.weight * scale.view(-1, *[1] * (layer.weight.dim() - 1)), shift)
        for layer, scale, shift in zip(layers, scales, shifts, strict=True)
    ]


def normalise(ending: Ending, frozen: bool, norm: Norm, value: Any) -> Any:
    """`ending(norm(x))`. A `frozen` norm's parameters get no gradient."""
    weight, bias = (p.detach() if frozen and p is not None else p for p in (norm.weight, norm.bias))
    if not (x := _if_it_fits(value, None, len(ending.pool) or None, weight)):
        return ending(norm.forward(to_torch(value)))
    odd = any(map(operator.mod, x.image, ending.pool))
    fused = ending._replace(pool=()) if odd else ending
    kernel = Normalisation(weight, bias, norm.eps, x.image, fused, x.count, **_statistics(norm))
    y = x.through(kernel)
    if isinstance(norm, BatchNorm) and norm.training and norm.track_running_stats:
        _track(norm, kernel, x.count * math.prod(x.image))
    return InLanes.of(Ending(pool=ending.pool)(y.lanes()), x.count) if odd else y


def uses_running_statistics(norm: Any) -> bool:
    return type(norm) in get_args(BatchNorm) and not norm.training and norm.running_mean is not None


def _statistics(norm: Norm) -> dict[str, Any]:
    if isinstance(norm, nn.GroupNorm):
        return {"groups": norm.num_groups}
    running = norm.running_mean, norm.running_var
    return {"running": running} if uses_running_statistics(norm) else {}


@np.errstate(all="ignore")  # a diverged run is reported by its loss
def _track(norm: Any, batch: Normalisation, values: int) -> None:
    """Move the running statistics as torch's BatchNorm does."""
    # In NumPy, since an earlier pass in torch may hold them for its backward pass.
    seen, mean, variance = (
        each.numpy() for each in (norm.num_batches_tracked, norm.running_mean, norm.running_var)
    )
    seen += 1
    share = 1 / int(seen) if norm.momentum is None else norm.momentum
    mean += share * (batch.mean - mean)
    variance += share * (batch.variance * (values / (values - 1)) - variance)


def _if_it_fits(
    value: Any, channels: int | None, axes: int | None, weight: Tensor | None
) -> InLanes | None:
    if weight is not None and not (weight.is_cpu and weight.dtype == torch.float32):
        return None
    return to_lanes(value, channels, axes)
