"""Prove that no input of an L-infinity ball changes a model's answer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from clients.bounds.crown import Crown
from clients.bounds.intervals import input_box, propagate, worst_logits
from clients.bounds.operations import Box
from clients.bounds.rules import UnboundedError
from clients.bounds.trace_check import checked_network

_INPUT_ROUNDING = 2.0**-22  # covers float32's x + rho, and a byte's division by 255
_LARGEST = 1e30  # beyond which float32 could overflow
_AGREEMENT = 1e-3


class Verifier:
    """Bounds, computed in float64, on what `model` computes in float32. It is in eval mode."""

    def __init__(self, model: nn.Module, sample: Tensor, movable: Sequence[int] | None) -> None:
        self._model = model
        self._movable = None if movable is None else torch.tensor(movable, device=sample.device)
        with torch.no_grad():
            self._steps = checked_network(model, sample).steps(torch.float64)

    @torch.no_grad()
    def answers(self, x: Tensor) -> Tensor:
        """Return the model's own classes, having checked that its trace computes the same."""
        own: Tensor = self._model(x.clone())
        if not torch.equal(own.nan_to_num(), self._model(x.clone()).nan_to_num()):
            raise UnboundedError("it is random in eval mode")
        values = [x.double()]
        for operation, inputs in self._steps:
            values.append(operation(*(values[place] for place in inputs)))
        low, high = propagate(self._steps, Box(values[0], values[0]), rounding=True)[-1]
        far = (own - values[-1]).abs() > _AGREEMENT * (1 + own.abs().max())
        if (far | (own < low) | (own > high)).any():
            raise UnboundedError("its trace computes something other than the model does")
        return own.argmax(1)

    @torch.no_grad()
    def interval_margins(self, x: Tensor, y: Tensor, rho: float) -> Tensor:
        """Bound each z_y - z_k from below, with infinity for k = y."""
        boxes = propagate(self._steps, self._box(x, rho), rounding=True)
        return _checked(-worst_logits(self._steps, boxes, y, rounding=True), y, boxes)

    @torch.no_grad()
    def linear_margins(self, x: Tensor, y: Tensor, rho: float) -> Tensor:
        """As `interval_margins`, by CROWN."""
        return torch.cat(
            [self._crown(*one, rho) for one in zip(x[:, None], y[:, None], strict=True)]
        )

    def proves(self, x: Tensor, y: Tensor, rho: float, *, linear: bool) -> tuple[Tensor, Tensor]:
        """Say which examples intervals prove, and which are proved once CROWN has had the rest."""
        margins = self.interval_margins(x, y, rho)
        by_intervals = (margins > 0).all(1)
        rest = ~by_intervals
        if linear and rest.any():
            margins[rest] = margins[rest].maximum(self.linear_margins(x[rest], y[rest], rho))
        return by_intervals, (margins > 0).all(1)

    def _crown(self, x: Tensor, y: Tensor, rho: float) -> Tensor:
        crown = Crown(self._steps, self._box(x, rho))
        classes = torch.eye(crown.boxes[-1].low.shape[1], dtype=torch.float64, device=x.device)
        return _checked(crown.least(classes[y] - classes, len(self._steps))[None], y, crown.boxes)

    def _box(self, x: Tensor, rho: float) -> Box:
        return input_box(x.double(), rho + _INPUT_ROUNDING, self._movable)


def _checked(margins: Tensor, y: Tensor, boxes: Sequence[Box]) -> Tensor:
    """Prove nothing where a value could overflow, or a bound is NaN."""
    sizes = torch.stack([box.size.flatten(1).amax(1) for box in boxes]).amax(0)
    sound = (sizes < _LARGEST)[:, None] & ~margins.isnan()
    return margins.where(sound, -torch.inf).scatter(1, y[:, None], torch.inf)
