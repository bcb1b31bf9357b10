"""Run a model on each example alone, and collect each example's gradient.

Under `vmap` no example can see another, whatever the model does. Each gets a view of every weight
as its own, so autograd keeps their gradients apart, however a weight is used. Linear layers and
convolutions take a short cut: they use the one weight, and note their inputs and slopes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from clients.model_state import named_trainable
from clients.objectives import Classifier
from clients.private.clipping import Gradients, Use, Window, clipped_sum

Loss: TypeAlias = Callable[..., Tensor]
"""It takes a classifier, and then tensors that each hold a batch of one."""

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)


def isolated(model: Classifier) -> Classifier:
    """Return a classifier that shows `model` each example as a batch of one."""
    each: Classifier = vmap(lambda x: model(x[None])[0], randomness="different")
    return each


class Isolated(nn.Module):
    """`isolated`, for code that wants a module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return isolated(self.model)(x)


class PerExample:
    """The gradients of one batch's examples, summed over any number of backward passes.

    With `channels_last`, convolutions leave their results in that layout, which pools faster.
    """

    def __init__(self, model: nn.Module, *, channels_last: bool = False) -> None:
        self._model, self._channels_last = model, channels_last
        self._gradients = {n: Gradients(w.detach()) for n, w in named_trainable(model).items()}

    def losses(self, loss: Loss, *batch: Tensor) -> Tensor:
        """Return each example's loss. A backward pass from them leaves `.grad` alone."""
        views = {}
        for name, gradients in self._gradients.items():
            weight = gradients.weight
            views[name] = weight.expand(len(batch[0]), *weight.shape).requires_grad_()
            views[name].register_hook(partial(_unless_none, gradients.add))

        def of_one(weights: dict[str, Tensor], *example: Tensor) -> Tensor:
            owners = {id(weight): self._gradients[name] for name, weight in weights.items()}

            def classify(*inputs: Any) -> Tensor:
                with _ShortCuts(owners, self._channels_last):
                    logits: Tensor = functional_call(self._model, weights, inputs)
                return logits

            return loss(classify, *(each[None] for each in example))

        losses: Tensor = vmap(of_one, randomness="different")(views, *batch)
        return losses

    def clipped_sum(self, clip: float) -> list[Tensor]:
        """Return a tensor for each trainable weight, in the model's order."""
        return clipped_sum(list(self._gradients.values()), clip)


def _unless_none(note: Callable[[Tensor], None], gradient: Tensor | None) -> None:
    if gradient is not None:
        note(gradient)


class _ShortCuts(TorchFunctionMode):
    def __init__(self, owners: dict[int, Gradients], channels_last: bool) -> None:
        super().__init__()
        self._owners, self._channels_last = owners, channels_last

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and len(args) >= 3 and (owner := self._owners.get(id(args[1]))):
            x, weight, bias, *geometry = args
            if func is functional.linear and weight.dim() == 2:
                return _biased(_Unwrapped.apply(x, weight, partial(_linear, owner)), bias, 0)
            if func in _CONVOLUTIONS and (window := _window(weight, geometry)):
                convolve = partial(_convolve, owner, func, window, self._channels_last)
                return _biased(_Unwrapped.apply(x, weight, convolve), bias, len(window.kernel))
        return func(*args, **kwargs or {})


def _window(weight: Tensor, geometry: Sequence[Any]) -> Window | None:
    """Return None for groups, and for settings in any form but that of torch's own layers."""
    kernel = weight.shape[2:]
    if len(geometry) != 4 or geometry[3] != 1:
        return None
    plain = all(isinstance(each, tuple) and len(each) == len(kernel) for each in geometry[:3])
    return Window(kernel, *geometry[:3]) if plain else None


def _biased(z: Tensor, bias: Tensor | None, axes: int) -> Tensor:
    # Always a new tensor: a later change in place could lose the hook on `z`.
    return z.clone() if bias is None else z + bias.view(-1, *[1] * axes)


def _linear(owner: Gradients, x: Tensor) -> Tensor:
    return _noted(owner, x, functional.linear(x, owner.weight), None)


def _convolve(
    owner: Gradients, convolution: Any, window: Window, channels_last: bool, x: Tensor
) -> Tensor:
    weight, axes = owner.weight, len(window.kernel) + 1
    if channels_last and weight.dim() == 4:
        weight = weight.clone(memory_format=torch.channels_last)
    z = convolution(x.flatten(0, -axes - 1), weight, None, *window[1:])
    return _noted(owner, x, z.unflatten(0, x.shape[:-axes]), window)


def _noted(owner: Gradients, x: Tensor, z: Tensor, window: Window | None) -> Tensor:
    if torch.is_grad_enabled():
        inputs = x.detach()
        z.requires_grad_().register_hook(
            partial(_unless_none, lambda slopes: owner.uses.append(Use(inputs, slopes, window)))
        )
    return z


class _Unwrapped(torch.autograd.Function):
    """From within `vmap`, apply a layer to all the examples, which lie along the first axis."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, layer: Classifier) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
        (x, _, layer), (axis, weight_axis, _) = args, in_dims
        if weight_axis is None:
            raise NotImplementedError("the model has a vmap of its own")
        x = x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        return layer(x), 0
