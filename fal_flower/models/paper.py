"""The paper's three networks."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fal_flower.models.layers import Blueprint

TWO_LAYER_UNITS = 2048


def small_cnn(plan: Blueprint) -> nn.Module:
    """Three blocks of two convolutions, then two linear layers."""
    return _cnn(plan, convolutions=2)


def shallow_cnn(plan: Blueprint) -> nn.Module:
    """`small_cnn` with one convolution a block (Appendix C)."""
    return _cnn(plan, convolutions=1)


class TwoLayer(nn.Module):
    """Eq. 7 with an output per class: s tanh units, read out by fixed weights of +-1/sqrt(s)."""

    readout: Tensor

    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        units = plan.scaled(TWO_LAYER_UNITS)
        self.hidden = nn.Linear(plan.inputs, units, bias=False)
        signs = 2 * torch.randint(2, (plan.classes, units)) - 1
        self.register_buffer("readout", signs / units**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return linear(self.hidden(2 * x.flatten(1) - 1).tanh(), self.readout)


def _cnn(plan: Blueprint, convolutions: int) -> nn.Module:
    plan.require_side(8)
    channels, height, width = plan.shape
    layers: list[nn.Module] = []
    for outputs in map(plan.scaled, (64, 128, 196)):
        for _ in range(convolutions):
            layers += [nn.Conv2d(channels, outputs, 3, padding=1), plan.norm(outputs), nn.ReLU()]
            channels = outputs
        layers.append(nn.MaxPool2d(2))
    features, hidden = channels * (height // 8) * (width // 8), plan.scaled(256)
    head = [nn.Flatten(), nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, plan.classes)]
    return nn.Sequential(*layers, *head)
