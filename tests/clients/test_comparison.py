"""The fast path computes what the model computes, or leaves the work to torch and says why."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torch import nn

from clients.fast import comparison
from clients.fast.ending import Ending
from clients.fast.fallbacks import collecting_fallbacks
from clients.fast.freezer import Freezer
from clients.fast.lanes import layout
from clients.fast.lanes.convolution import Convolution
from clients.fast.lanes.normalisation import Normalisation
from clients.fast.lanes.tiling import Geometry
from clients.fast.rewrite import Rewritten
from tests.broken_kernels import FAULTS, break_kernels
from tests.helpers import ROOT


def results(model, classify, x, training):
    x = x.clone().requires_grad_()
    logits = classify(x)
    slopes = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    sources = [x, *model.parameters()] if training else [x]
    dx, *others = torch.autograd.grad(logits, sources, slopes.to(logits), materialize_grads=True)
    return logits, dx, torch.cat([each.flatten() for each in (dx[:0], *others)]), *model.buffers()


def fallbacks_on_the_way_to_torchs_results(model, x, training):
    twin = copy.deepcopy(model).double().train(training)
    with collecting_fallbacks() as reasons:
        freezer = Freezer(model, x)
        if training:
            found = results(model, freezer.train, x, training)
        else:
            with freezer.frozen() as view:
                found = results(model, view, x, training)
    for ours, exact in zip(found, results(twin, twin, x.double(), training), strict=True):
        assert ours.shape == exact.shape
        size = max(exact.double().norm(), 0.1)  # a mean after a norm is exactly zero
        assert torch.dist(ours.double(), exact.double()) <= 1e-4 * size
    return reasons


def sizes(low, high):
    """Each way in which torch lets a size be written."""
    number = st.integers(low, high)
    return number | st.tuples(number, number) | st.lists(number, min_size=1, max_size=2)


def edited(draw, layer, **attributes):
    vars(layer).update(draw(st.fixed_dictionaries({}, optional=attributes)))
    return layer


def convolution(draw, inputs):
    groups = draw(st.sampled_from([1, 1, 1, inputs]))
    outputs = draw(st.integers(1, 6) if groups == 1 else st.sampled_from([inputs, 2 * inputs]))
    conv = nn.Conv2d(draw(st.integers(1, 4)), 2, draw(st.integers(1, 5)), bias=False)
    kernel = draw(st.just((3, 3)) | st.tuples(st.integers(1, 4), st.integers(1, 4)))
    conv.weight = nn.Parameter(torch.randn(outputs, inputs // groups, *kernel) / 3)
    conv.groups = groups
    if draw(st.booleans()):
        conv.bias = nn.Parameter(torch.randn(outputs))
    padding = sizes(0, 2) | st.sampled_from(["same", "valid"])
    return edited(draw, conv, stride=sizes(1, 2), padding=padding, dilation=sizes(1, 2))


def norm(draw, channels):
    wrong = st.integers(1, 7)
    if draw(st.booleans()):
        return edited(draw, nn.GroupNorm(1, channels), num_channels=wrong, affine=st.booleans())
    edits = {"momentum": st.sampled_from([None, 0.5]), "track_running_stats": st.booleans()}
    return edited(draw, nn.BatchNorm2d(channels), num_features=wrong, eps=st.just(0.1), **edits)


def pool(draw, _):
    layer = draw(st.sampled_from([nn.MaxPool2d, nn.AvgPool2d]))(2)
    edits = {"kernel_size": sizes(2, 3), "stride": sizes(1, 2), "padding": sizes(0, 1)}
    return edited(draw, layer, ceil_mode=st.booleans(), **edits)


def padding(draw, _):
    """Of the width, the height, the channels and, by nothing, the batch."""
    sides = [*draw(st.lists(st.integers(0, 2), min_size=6, max_size=6)), 0, 0]
    return nn.ZeroPad2d(tuple(sides[: draw(st.sampled_from([2, 4, 6, 8]))]))


def activation(draw, _):
    return draw(st.sampled_from([nn.ReLU, nn.ReLU, nn.Tanh, nn.SiLU]))()


class Wrapped(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=80, phases=[Phase.generate])
@given(data=st.data(), examples=st.integers(2, 20), training=st.booleans(), flat=st.booleans())
def test_a_random_network_with_edited_attributes(data, examples, training, flat):
    torch.manual_seed(0)
    draw, model = data.draw, nn.Sequential()
    x = y = torch.randn(examples, draw(st.integers(1, 3)), draw(st.integers(7, 12)), 9)
    kinds = st.lists(st.sampled_from([convolution, norm, pool, padding, activation]), max_size=4)
    for kind in (convolution, *draw(kinds)):
        layer = kind(draw, y.shape[1])
        try:
            y = copy.deepcopy(layer)(y)
        except (RuntimeError, ValueError):  # torch refuses it too
            continue
        model.append(layer)
    assume(len(model))
    model = model if flat else Wrapped(model)
    assert fallbacks_on_the_way_to_torchs_results(model, x, training) == []


ON_SIGNALS = {
    "pool across channels": lambda: [nn.Conv1d(2, 4, 3), nn.MaxPool2d(2)],
    "the same after a norm": lambda: [nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.MaxPool2d(2)],
    "mean across channels": lambda: [nn.Conv1d(2, 4, 3), nn.AvgPool2d(2)],
    "padded channels": lambda: [nn.Conv1d(2, 4, 3), nn.ZeroPad2d(1)],
    "grouped": lambda: [nn.Conv1d(2, 8, 3), nn.Conv1d(8, 8, 1, groups=2), nn.Tanh()],
    "signals as images": lambda: [nn.Unflatten(1, (1, 2)), nn.Conv2d(1, 3, (2, 5))],
    "images as signals": lambda: [
        *(nn.Unflatten(2, (3, 7)), nn.Conv2d(2, 3, 3), nn.Flatten(2), nn.Conv1d(3, 2, 3))
    ],
    "even kernel": lambda: [nn.Conv1d(2, 4, 4, padding="same"), nn.BatchNorm1d(4)],
    "norm of features": lambda: [nn.Conv1d(2, 2, 9), nn.Tanh(), nn.Flatten(), nn.BatchNorm1d(26)],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ON_SIGNALS)
def test_an_unusual_layer_on_signals_fails_no_check(name, training):
    model, x = nn.Sequential(*ON_SIGNALS[name]()), torch.randn(8, 2, 21)
    assert fallbacks_on_the_way_to_torchs_results(model, x, training) == []


@pytest.mark.parametrize("layer", [Convolution, Normalisation])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_left_out_for_signals_too(monkeypatch, fault, layer):
    break_kernels(monkeypatch, fault, layer)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool1d(2))
    (reason,) = fallbacks_on_the_way_to_torchs_results(model, torch.randn(8, 2, 20), True)
    assert fault in reason


def small_network():
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv2d(4, 3, 3), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 3))


@pytest.mark.parametrize("flat", [True, False])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layer", [Convolution, Normalisation])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_left_out_and_named(monkeypatch, fault, layer, training, flat):
    break_kernels(monkeypatch, fault, layer)
    model, x = small_network() if flat else Wrapped(small_network()), torch.randn(6, 2, 8, 8)
    reasons = fallbacks_on_the_way_to_torchs_results(model, x, training)
    matters = training or fault not in ("weight gradient", "bias gradient")
    assert len(reasons) == matters * (2 if layer is Convolution else 1)
    assert all(fault in reason for reason in reasons)
    assert fault in Freezer(model, x).describe()


def test_a_pool_that_is_mistaken_for_the_plain_one_is_noticed(monkeypatch):
    monkeypatch.setattr(
        Rewritten, "_window", lambda self, node: (2, 2) if node.target == "1" else ()
    )
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AvgPool2d(2))
    for examples in (2, 6):
        x = torch.randn(examples, 1, 8, 8)
        assert fallbacks_on_the_way_to_torchs_results(model, x, training=False) == [
            "torch runs layer 0 (Conv2d), because its fast output differs from torch's"
        ]


EDITS = {
    "pool": lambda model: setattr(model[4], "padding", 1) or setattr(model[4], "stride", 3),
    "layer": lambda model: model.add_module("2", nn.Tanh()),
    "weight": lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(4, 2, 2, 2))),
    "hook": lambda model: model[0].register_forward_hook(lambda _, __, y: y.tanh()),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_a_model_that_is_edited_between_rounds_is_rewritten(edit, training):
    model, x = small_network(), torch.randn(6, 2, 8, 8)
    fallbacks_on_the_way_to_torchs_results(model, x, training)
    EDITS[edit](model)
    assert fallbacks_on_the_way_to_torchs_results(model, x, training) == []


def test_a_hook_on_every_module_is_obeyed():
    def doubled(module, inputs, output):
        return 2 * output

    with nn.modules.module.register_module_forward_hook(doubled):
        fallbacks_on_the_way_to_torchs_results(small_network(), torch.randn(6, 2, 8, 8), False)


def test_a_layer_is_checked_once_and_without_a_trace_whatever_the_callers_modes(monkeypatch):
    monkeypatch.setattr(comparison, "_faults", {})
    model, x = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)), torch.randn(6, 2, 8, 8)
    twin, draws = copy.deepcopy(model), torch.get_rng_state()
    with torch.no_grad(), torch.device("meta"), collecting_fallbacks() as reasons:
        first = Freezer(model, x).train(x)
    assert not reasons
    assert torch.equal(torch.get_rng_state(), draws)
    monkeypatch.delattr(comparison, "_fault")
    assert torch.equal(Freezer(twin, x).train(x), first)
    assert all(map(torch.equal, model.state_dict().values(), twin.state_dict().values()))


def lanes(groups=1, pixels=16, channels=2, dtype=np.float32):
    return np.zeros((groups, pixels, channels, 16), dtype)


def conv_kernel(side=3, biases=5, **geometry):
    geometry = Geometry((side, side), **geometry)
    return Convolution(torch.ones(5, 2, 3, 3), torch.ones(biases), geometry, (4, 4), Ending())


def norm_kernel(channels=2, image=(4, 4), pool=(2, 2)):
    return Normalisation(torch.ones(channels), None, 1e-5, image, Ending(pool=pool), 5)


MISFITS = {
    "kernel size": lambda: conv_kernel(side=2),
    "bias": lambda: conv_kernel(biases=4),
    "image under the kernel": lambda: conv_kernel(dilation=(2, 2)),
    "stride": lambda: conv_kernel(stride=(0, 1)),
    "pixels": lambda: conv_kernel().forward(lanes(pixels=17)),
    "channels": lambda: conv_kernel().forward(lanes(channels=1)),
    "type": lambda: conv_kernel().forward(lanes(dtype=np.float64)),
    "gradient": lambda: conv_kernel().forward(lanes())[1](lanes(1, 5, 5), True),
    "norm's channels": lambda: norm_kernel(1).forward(lanes()),
    "norm's pixels": lambda: norm_kernel().forward(lanes(pixels=17)),
    "norm's examples": lambda: norm_kernel().forward(lanes(groups=2)),
    "norm's pool": lambda: norm_kernel(image=(3, 4)),
    "norm's window": lambda: norm_kernel(image=(9,), pool=(3,)),
    "norm's gradient": lambda: norm_kernel().forward(lanes())[1](lanes(), True),
    "entering": lambda: layout.entered(np.zeros((5, 1, 2, 2))),
    "leaving": lambda: layout.left(lanes(), 17, (4, 4)),
}


@pytest.mark.parametrize("name", MISFITS)
def test_a_kernel_refuses_what_does_not_fit(name):
    with pytest.raises(ValueError, match="a kernel"):
        MISFITS[name]()


CACHED = """
import resource, signal, sys
from pathlib import Path
import numba.core.event, numpy
from clients.fast.lanes.compilation import kernel

def outcome():
    def double(x):
        x[0] *= 2

    with numba.core.event.install_recorder("numba:compile") as compiling:
        kernel(double)(x := numpy.ones(1))
    assert x[0] == 2
    return {0: "read", 2: "compiled"}[len(compiling.buffer)]  # a start and an end

def half_zeroed(data):
    return data[:999] + bytes(len(data) // 2) + data[999 + len(data) // 2 :]

def damage(pattern, change):
    (path,) = Path("cache").rglob(pattern)
    path.write_bytes(change(path.read_bytes()))

assert [outcome(), outcome()] == ["compiled", "read"]
for pattern in ("*.nbi", "*.nbc", "*.sha256"):
    for change in (lambda data: data[: len(data) // 2], lambda _: b"", half_zeroed):
        damage(pattern, change)
        assert [outcome(), outcome()] == ["compiled", "read"]

damage("*.nbc", half_zeroed)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
for room in (0, 2000):  # as on a full disk
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    assert outcome() == "compiled"
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
assert [outcome(), outcome()] == ["compiled", "read"]

for pattern in ("*.nbi", "*.lock"):  # permissions would not stop root
    folder = next(Path("cache").iterdir())
    path = next(folder.glob(pattern), folder / "kernels.lock")
    path.unlink(missing_ok=True)
    path.mkdir()
    assert outcome() == "compiled"
"""


def test_a_damaged_full_or_unwritable_cache_costs_one_compilation(tmp_path):
    (tmp_path / "script.py").write_text(CACHED)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "script.py"], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
