"""Small models that do what real ones do, and that a plain training loop gets wrong."""

import math
import warnings

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune


def mlp(shape, classes):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), 32), nn.ReLU(), nn.Linear(32, classes)
    )


class Around(nn.Module):
    def __init__(self, net, function):
        super().__init__()
        self.net, self.function = net, function

    def forward(self, x):
        return self.function(self, x)


def around(function):
    return lambda shape, classes: Around(mlp(shape, classes), function)


class Adapter(nn.Linear):
    """A trainable addition to a frozen weight, which `eval` may merge into it."""

    def __init__(self, inputs, outputs, merges):
        super().__init__(inputs, outputs, bias=False)
        self.weight.requires_grad_(False)
        self.extra = nn.Parameter(torch.zeros(outputs, inputs))
        self.merges, self.merged = merges, False

    def train(self, mode=True):
        if self.merges and self.merged == mode:
            self.weight.data += self.extra.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight if self.merged else self.weight + self.extra).T


def adapted(merges):
    return lambda shape, classes: nn.Sequential(nn.Flatten(), Adapter(64, classes, merges))


def with_backbone(shape, classes):
    backbone = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    return nn.Sequential(backbone, nn.Linear(144, classes))


def masked(shape, classes):
    model = around(lambda self, x: self.net((x @ x.mT + self.mask).softmax(-1) @ x))(shape, classes)
    model.register_buffer("mask", torch.full((8, 8), -math.inf).triu(1))
    return model


def scripted(shape, classes):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(mlp(shape, classes))


class Recurrent(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.lstm = nn.LSTM(8, 16, 2, batch_first=True, dropout=0.5)
        self.head = nn.Linear(16, classes)

    def forward(self, x):
        return self.head(self.lstm(x[:, 0])[0][:, -1])


def attention(shape, classes):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(64, classes))


def lazy(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(classes))


def tied(shape, classes):
    shared = nn.Linear(64, 64)
    return nn.Sequential(nn.Flatten(), shared, nn.ReLU(), shared, nn.Linear(64, classes))


def zero_head(shape, classes):
    model = mlp(shape, classes)
    nn.init.zeros_(model[3].weight)
    return model


def reparameterised(shape, classes):
    layers = [nn.Linear(64, 16), *(nn.Linear(16, 16) for _ in range(3)), nn.Linear(16, classes)]
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(layers[0])
    nn.utils.spectral_norm(layers[1])
    parametrizations.spectral_norm(layers[2])
    parametrizations.weight_norm(layers[3])
    prune.l1_unstructured(layers[4], "weight", 0.5)
    return nn.Sequential(nn.Flatten(), *layers)


def with_buffer(value, function=lambda self, x: self.net(x), **options):
    def factory(shape, classes):
        model = around(function)(shape, classes)
        model.register_buffer("kept", value.clone(), **options)
        return model

    return factory


def growing(self, x):
    if self.training:
        self.kept = torch.cat([self.kept, x.detach().mean().view(1)])
    return self.net(x)


def counting(self, x):
    self.kept += self.training
    return self.net(x)


def in_a_list(shape, classes):
    model = around(lambda self, x: self.net(self.layers[0](x)))(shape, classes)
    model.layers = [nn.Linear(8, 8)]
    return model


def smooth_cnn(shape, classes):
    """It has no kink at which rounding could choose another gradient."""
    first = nn.Conv2d(shape[0], 6, 3, padding=1), nn.BatchNorm2d(6), nn.SiLU()
    second = nn.Conv2d(6, 10, 3, padding=1), nn.BatchNorm2d(10), nn.Tanh(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(40, classes))
