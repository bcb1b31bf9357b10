"""Kernels that are wrong by a hundredth, or that fail."""

from clients.fast import comparison
from clients.fast.lanes.convolution import Convolution

FAULTS = ("output", "input gradient", "weight gradient", "bias gradient", "ZeroDivisionError")


def break_kernels(monkeypatch, fault, layer=Convolution):
    sound = layer.forward

    def spoilt(name, value):
        return value * 1.01 if name == fault and value is not None else value

    def forward(self, x):
        if fault == "ZeroDivisionError":
            raise ZeroDivisionError("broken")
        y, backward = sound(self, x)
        return spoilt("output", y), lambda *given: tuple(map(spoilt, FAULTS[1:], backward(*given)))

    monkeypatch.setattr(layer, "forward", forward)
    monkeypatch.setattr(comparison, "_faults", {})
