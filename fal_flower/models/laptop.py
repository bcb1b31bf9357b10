"""A network that learns much for its arithmetic."""

from collections.abc import Callable, Sequence

from torch import nn

from fal_flower.models.layers import Blueprint


def laptop_cnn(
    blueprint: Blueprint,
    stages: Sequence[Sequence[int]] = ((32,), (64, 64), (128, 128)),
    activation: Callable[[], nn.Module] = nn.SiLU,
) -> nn.Module:
    """Each stage lists its convolutions' channels.

    The first is pooled at once, which leaves its norm and activation a quarter of the work.
    """
    blueprint.require_side(2 ** len(stages))
    channels, height, width = blueprint.shape
    layers: list[nn.Module] = []
    for stage in stages:
        for place, outputs in enumerate(map(blueprint.scaled, stage)):
            layers.append(nn.Conv2d(channels, outputs, 3, padding=1, bias=False))
            layers += [nn.MaxPool2d(2)] if place == 0 else []
            layers += [blueprint.norm(outputs), activation()]
            channels = outputs
        height, width = height // 2, width // 2
    features = channels * ((height + 1) // 2) * ((width + 1) // 2)
    head = [nn.AvgPool2d(2, ceil_mode=True), nn.Flatten(), nn.Linear(features, blueprint.classes)]
    return nn.Sequential(*layers, *head)
