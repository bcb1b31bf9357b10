"""The networks that the search for `cifar10-laptop` tried, as a plug-in."""

from torch import nn

from fal_flower.models.baselines import laptop_cnn
from fal_flower.models.layers import Blueprint

_ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}


def candidate(
    shape: tuple[int, ...], classes: int, stages: list[list[int]], activation: str = "relu"
) -> nn.Module:
    return laptop_cnn(Blueprint(shape, classes), stages, _ACTIVATIONS[activation])
