"""The paper's three networks."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fal_flower.models.layers import Blueprint

TWO_LAYER_UNITS = 2048


def small_cnn(blueprint: Blueprint) -> nn.Module:
    """Three blocks of two convolutions, then two linear layers."""
    return _cnn(blueprint, convolutions=2)


def shallow_cnn(blueprint: Blueprint) -> nn.Module:
    """`small_cnn` with one convolution a block (Appendix C)."""
    return _cnn(blueprint, convolutions=1)


class TwoLayer(nn.Module):
    """Eq. 7 with an output per class: s tanh units, read out by fixed weights of +-1/sqrt(s)."""

    readout: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        units = blueprint.scaled(TWO_LAYER_UNITS)
        self.hidden = nn.Linear(blueprint.inputs, units, bias=False)
        signs = 2 * torch.randint(2, (blueprint.classes, units)) - 1
        self.register_buffer("readout", signs / units**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return linear(self.hidden(2 * x.flatten(1) - 1).tanh(), self.readout)


def _cnn(blueprint: Blueprint, convolutions: int) -> nn.Module:
    channels, (pools, sides) = blueprint.shape[0], blueprint.pools(3)
    layers: list[nn.Module] = []
    for outputs, pool in zip(map(blueprint.scaled, (64, 128, 196)), pools, strict=True):
        for _ in range(convolutions):
            layers += [blueprint.conv(channels, outputs, 3), blueprint.norm(outputs), nn.ReLU()]
            channels = outputs
        layers.append(pool)
    features, hidden = channels * math.prod(sides), blueprint.scaled(256)
    head = [
        nn.Flatten(),
        nn.Linear(features, hidden),
        nn.ReLU(),
        nn.Linear(hidden, blueprint.classes),
    ]
    return nn.Sequential(*layers, *head)
