"""Run layers in lanes, and tell autograd of several at once, since it is slow to tell."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from clients.fast.lanes import layout
from clients.fast.lanes.kernels import F32
from clients.fast.lanes.tiling import Sides
from clients.fast.lanes.vectors import LANES

Gradients: TypeAlias = tuple[Any, Tensor | None, Tensor | None]
"""Of a layer's input, its weight and its bias."""
Backward: TypeAlias = Callable[[F32, bool], Gradients]
"""It takes the output's gradient, and whether the input's is wanted."""


class Layer(Protocol):
    weight: Any
    bias: Any
    output: Sides

    def forward(self, x: F32) -> tuple[F32, Backward]: ...

    def in_torch(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        """Compute the same from a batch as torch has it."""


class _Tape(NamedTuple):
    """What has been done to `source`, the last tensor that autograd knows."""

    source: Tensor
    source_is_in_lanes: bool
    examples: int
    steps: tuple[tuple[Layer, Backward], ...] = ()


class InLanes:
    """A batch of `count` examples, in lanes until a layer needs it as torch has it.

    From then on that tensor is its only copy, so that no change in place is lost.
    """

    def __init__(self, tape: _Tape, image: Sides, channels: int, array: F32 | None = None) -> None:
        self._tape, self._array = tape, array
        self.count, self.image, self.channels = tape.examples, image, channels
        self.left: Tensor | None = None

    @staticmethod
    def entering(x: Tensor) -> "InLanes":
        array = layout.entered(x.numpy(force=True))
        return InLanes(_Tape(x, False, len(x)), x.shape[2:], x.shape[1], array)

    @staticmethod
    def of(lanes: Tensor, count: int) -> "InLanes":
        return InLanes(_Tape(lanes, True, count), lanes.shape[2:], lanes.shape[1] // LANES)

    def through(self, layer: Layer) -> "InLanes":
        array, backward = layer.forward(self._values())
        tape = _Tape(*self._tape[:3], (*self._tape.steps, (layer, backward)))
        return InLanes(tape, layer.output, array.shape[2], array)

    def lanes(self) -> Tensor:
        """Return the batch as torch sees it in lanes."""
        if self._array is not None:
            self._tape, self._array = _Tape(self._recorded(True), True, self.count), None
        return self._tape.source

    def leave(self) -> Tensor:
        if self.left is None:
            self.left = self._recorded(False)
        return self.left

    def _values(self) -> F32:
        return layout.as_array(self._tape.source) if self._array is None else self._array

    def _recorded(self, in_lanes: bool) -> Tensor:
        tape = self._tape
        parameters = [p for layer, _ in tape.steps for p in (layer.weight, layer.bias)]
        result = self._values(), self.image, in_lanes
        recorded: Tensor = _Record.apply(tape, result, tape.source, *parameters)
        return recorded


def _tensor(array: F32, image: Sides, in_lanes: bool, count: int) -> Tensor:
    if in_lanes:
        return layout.as_tensor(array, image)
    return torch.from_numpy(layout.left(array, count, image))


class _Record(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: _Tape, result: tuple[F32, Sides, bool], *inputs: Tensor) -> Tensor:
        ctx.tape, ctx.in_lanes = tape, result[2]
        ctx.save_for_backward(*inputs)  # so that autograd refuses one that is changed in place
        return _tensor(*result, tape.examples)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tape, inputs, needed = ctx.tape, ctx.saved_tensors, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():  # this gradient is to be differentiated in its turn
            return None, None, *_by_torch(tape, ctx.in_lanes, gradient, inputs)
        d = layout.as_array(gradient) if ctx.in_lanes else layout.entered(gradient.numpy())
        found: list[Tensor | None] = [None] * len(needed)
        for i, (_, backward) in reversed(list(enumerate(tape.steps))):
            if any(needed[: 2 * i + 3]):
                d, found[2 * i + 1], found[2 * i + 2] = backward(d, any(needed[: 2 * i + 1]))
        if needed[0]:
            found[0] = _tensor(d, tape.source.shape[2:], tape.source_is_in_lanes, tape.examples)
        return None, None, *(g if need else None for g, need in zip(found, needed, strict=True))


def _by_torch(
    tape: _Tape, in_lanes: bool, gradient: Tensor, inputs: tuple[Tensor | None, ...]
) -> list[Tensor | None]:
    """Do the tape again in torch, and return the gradients with their graph."""
    # Each gets an alias, so that one with a second use here or upstream is not counted twice.
    x, *parameters = aliases = [None if each is None else each.view_as(each) for each in inputs]
    assert x is not None
    x = layout.left_in_torch(x, tape.examples) if tape.source_is_in_lanes else x
    for (layer, _), weight, bias in zip(tape.steps, parameters[::2], parameters[1::2], strict=True):
        x = layer.in_torch(x, weight, bias)
    y = layout.entered_in_torch(x) if in_lanes else x
    wanted = [each for each in aliases if each is not None and each.requires_grad]
    found = dict(
        zip(wanted, torch.autograd.grad(y, wanted, gradient, create_graph=True), strict=True)
    )
    return [None if each is None else found.get(each) for each in aliases]
