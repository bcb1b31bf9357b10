"""The frozen model's logits and input gradients equal the plain model's."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

from clients.attacks import input_gradient
from clients.fast import winograd
from clients.fast.freezer import Freezer
from fal_flower.assembly.model import NETWORKS
from fal_flower.models.layers import Blueprint


class Net(nn.Module):
    def __init__(self, body, **conv):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1, **conv), nn.BatchNorm2d(3)
        self.other, self.relu = nn.BatchNorm2d(3, affine=False), nn.ReLU(inplace=True)
        self.head, self.body = nn.LazyLinear(4), body

    def forward(self, x):
        x = self.body(self, x)
        return self.head(x.view(x.size(0), -1))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def read_twice(net, x):
    x = net.conv(x)
    return net.norm(x).relu() + x


def relu_read_twice(net, x):
    x = net.relu(net.norm(net.conv(x)))
    return functional.max_pool2d(x, 2) + functional.avg_pool2d(x, 2)


def without_gradient(net, x):
    with torch.no_grad():
        gate = net.conv(x)
    return x * gate


def doubled_by_hook():
    net = Net(lambda n, x: n.norm(n.conv(x)))
    net.conv.register_forward_hook(lambda module, inputs, output: 2 * output)
    return net


FAST = {
    "functional": lambda: Net(lambda n, x: functional.max_pool2d(n.norm(n.conv(x)).relu(), 2)),
    "residual": lambda: Net(lambda n, x: n.relu(n.norm(n.conv(x))) + x),
    "convolution read twice": lambda: Net(read_twice),
    "relu read twice": lambda: Net(relu_read_twice),
    "shared layers": lambda: Net(lambda n, x: n.other(n.conv(n.norm(n.conv(x))))),
    "reflected padding": lambda: Net(lambda n, x: n.norm(n.conv(x)), padding_mode="reflect"),
    "grouped": lambda: Net(lambda n, x: n.other(n.conv(x)), groups=3, bias=False),
    "reads a buffer": lambda: Net(lambda n, x: n.norm(x) / n.norm.running_var.sqrt().sum()),
    "asks its mode": lambda: Net(lambda n, x: functional.dropout(n.conv(x), 0.5, n.training)),
}
PLAIN = {
    "branches on data": lambda: Net(lambda n, x: n.conv(x) if x.sum() > 0 else x),
    "no_grad block": lambda: Net(without_gradient),
    "custom backward": lambda: Net(lambda n, x: StraightThrough.apply(n.conv(x))),
    "computes from weights": lambda: Net(lambda n, x: n.conv(x) * next(n.parameters()).norm()),
    "hook": doubled_by_hook,
}


def check_after_training(model, x, fast):
    """Freeze first and train afterwards, so that anything stale in the trace shows."""
    model(x)
    freezer = Freezer(model, x)
    assert freezer.is_fast == fast
    sgd = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(2):
        sgd.zero_grad()
        model(freezer.lay_out(x)).sin().mean().backward()
        sgd.step()
    with freezer.frozen() as frozen:
        logits = frozen(freezer.lay_out(x))
        gradient = input_gradient(lambda v: frozen(v).sin().sum(), freezer.lay_out(x))
    torch.testing.assert_close(logits, model.eval()(x), rtol=1e-4, atol=1e-5)
    plain = input_gradient(lambda v: model(v).sin().sum(), x)
    # Rounding can flip a ReLU or a pool in a wide network, which moves one example's gradient.
    errors = (gradient - plain).flatten(1).norm(dim=1) / plain.flatten(1).norm(dim=1)
    assert errors.median() < 1e-5
    assert errors.max() < 0.05


@pytest.mark.parametrize("name", FAST | PLAIN)
def test_a_users_model(name):
    check_after_training((FAST | PLAIN)[name](), torch.rand(6, 3, 8, 8), fast=name in FAST)


@pytest.mark.parametrize("normalization", ["batch", "group"])
@pytest.mark.parametrize("name", NETWORKS)
def test_every_network_takes_the_fast_path(name, normalization):
    model = NETWORKS[name](Blueprint((3, 10, 17), 5, 0.125, normalization))
    check_after_training(model, torch.rand(6, 3, 10, 17), fast=True)


def test_a_model_is_freed_without_the_cycle_collector():
    model = NETWORKS["resnet18"](Blueprint((3, 8, 8), 5, 0.125))
    weight = weakref.ref(next(model.parameters()))
    gc.disable()
    try:
        assert Freezer(model, torch.rand(2, 3, 8, 8)).is_fast
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_wide_network_uses_winograd(monkeypatch):
    calls, convolve = [], winograd._convolve
    monkeypatch.setattr(winograd, "_convolve", lambda *a: calls.append(1) or convolve(*a))
    model = NETWORKS["small-cnn"](Blueprint((3, 16, 16), 10))
    check_after_training(model, torch.rand(17, 3, 16, 16), fast=True)
    assert calls


@pytest.mark.parametrize("biased", [True, False])
def test_winograd_is_a_convolution(biased):
    weight, bias = torch.randn(5, 7, 3, 3), torch.randn(5) if biased else None
    x, slopes = torch.randn(25, 7, 8, 12, requires_grad=True), torch.randn(25, 5, 8, 12)
    results = winograd.Winograd(weight, bias)(x), functional.conv2d(x, weight, bias, padding=1)
    torch.testing.assert_close(*results, rtol=0, atol=3e-4)
    gradients = [torch.autograd.grad(result, x, slopes)[0] for result in results]
    torch.testing.assert_close(*gradients, rtol=0, atol=3e-4)
