"""The networks that the search for `cifar10-laptop` tried, as a plug-in."""

from torch import nn

_ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}


def candidate(
    shape: tuple[int, ...], classes: int, stages: list[list[int]], activation: str = "relu"
) -> nn.Module:
    """Each stage lists its convolutions' channels, and its first one halves the image."""
    (channels, height, width), layers = shape, list[nn.Module]()
    for stage in stages:
        for place, outputs in enumerate(stage):
            layers.append(nn.Conv2d(channels, outputs, 3, padding=1, bias=False))
            if place == 0:
                layers.append(nn.MaxPool2d(2))
            layers += [nn.BatchNorm2d(outputs), _ACTIVATIONS[activation]()]
            channels = outputs
    features = channels * (height >> len(stages) + 1) * (width >> len(stages) + 1)
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(features, classes))
