"""Local SGD."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from clients.borrow import trainable


@dataclass(frozen=True)
class LocalSGD:
    """A client's work in one round. The defaults are the paper's."""

    epochs: int = 3
    batch_size: int = 64
    lr: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 1e-4


class Optimiser:
    """`torch.optim.SGD`'s update, without the class.

    The class imports torch's compiler on first use, which takes seconds, and a SuperNode starts
    a new process for every message.
    """

    def __init__(self, model: nn.Module, settings: LocalSGD) -> None:
        self._weights, self._settings = trainable(model), settings
        self._velocity: dict[Tensor, Tensor | None] = {}

    def step(self) -> None:
        """Apply the gradients, and clear them."""
        gradients: dict[Tensor, Tensor] = {w: w.grad for w in self._weights if w.grad is not None}
        velocity = [self._velocity.get(weight) for weight in gradients]
        with torch.no_grad():
            sgd(
                list(gradients),
                list(gradients.values()),
                velocity,
                foreach=True,
                lr=self._settings.lr,
                momentum=self._settings.momentum,
                weight_decay=self._settings.weight_decay,
                dampening=0,
                nesterov=False,
                maximize=False,
            )
        self._velocity.update(zip(gradients, velocity, strict=True))
        for weight in gradients:
            weight.grad = None
