"""The kernels against torch in float64, over random layers and shapes."""

import copy
import os
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from clients.fast.ending import Ending
from clients.fast.freezer import Freezer
from clients.fast.lanes import kernels
from clients.fast.lanes.normalisation import Normalisation
from clients.fast.lanes.tape import InLanes
from fal_flower.support.compute import reproducibly
from tests.helpers import ROOT


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


GEOMETRIES = st.one_of(
    st.fixed_dictionaries({"kernel_size": st.just(3), "padding": pairs(0, 2) | st.just("same")}),
    st.fixed_dictionaries(
        {"kernel_size": pairs(1, 5), "stride": pairs(1, 3), "padding": pairs(0, 2)},
        optional={"dilation": pairs(1, 2)},
    ),
)
NORMS = [
    nn.Identity,
    nn.BatchNorm2d,
    lambda channels: nn.BatchNorm2d(channels, affine=False, momentum=None),
    lambda channels: nn.BatchNorm2d(channels, track_running_stats=False),
    lambda channels: nn.GroupNorm(2 - channels % 2, channels),
]
ENDINGS = [
    [],
    [nn.ReLU()],
    [nn.ReLU(), nn.MaxPool2d(2)],
    [nn.MaxPool2d(2), nn.ReLU()],
    [nn.MaxPool2d(2)],
    [nn.SiLU()],
    [nn.MaxPool2d(2), nn.SiLU()],
    [nn.SiLU(), nn.MaxPool2d(3, 2, 1)],
]


def results(model, classify, x, frozen):
    x = x.clone().requires_grad_()
    output = classify(x)
    slopes = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    sources = [x] if frozen else [x, *model.parameters()]
    dx, *others = torch.autograd.grad(output, sources, slopes.to(output))
    # A bias before a norm has a gradient of zero, so the parameters are weighed together.
    return output, dx, torch.cat([each.flatten() for each in (dx[:0], *others)]), *model.buffers()


def assert_exact(model, x, frozen, remark=""):
    twin, freezer = copy.deepcopy(model).double().train(not frozen), Freezer(model, x)
    assert freezer.describe() == f"the CPU kernels cover every layer{remark}"
    if frozen:
        with freezer.frozen() as view:
            found = results(model, view, x, frozen)
    else:
        found = results(model, freezer.train, x, frozen)
    for ours, exact in zip(found, results(twin, twin, x.double(), frozen), strict=True):
        assert ours.shape == exact.shape
        assert torch.dist(ours.double(), exact.double()) <= 2e-5 * exact.double().norm()


@settings(max_examples=200)
@given(
    examples=st.integers(4, 35),
    channels=pairs(1, 11),
    image=pairs(3, 13),
    geometry=GEOMETRIES,
    bias=st.booleans(),
    norm=st.sampled_from(NORMS),
    ending=st.sampled_from(ENDINGS),
    frozen=st.booleans(),
)
def test_a_block_equals_torchs(examples, channels, image, geometry, bias, norm, ending, frozen):
    torch.manual_seed(0)
    conv, x = (
        nn.Conv2d(*channels, **geometry, bias=bias),
        torch.randn(examples, channels[0], *image),
    )
    try:
        reached = nn.functional.conv2d(torch.ones_like(x), conv.weight.abs(), None, *_shape(conv))
    except RuntimeError:
        reached = torch.zeros(1, 1)
    # A pixel that sees only padding ties with its neighbours, and a few have next to no variance.
    assume(min(reached.shape[-2:]) >= 2 and reached.all())
    model = nn.Sequential(conv, norm(channels[1]), *ending, nn.Conv2d(channels[1], 3, 3, padding=1))
    with torch.no_grad():
        for tensor in model[1].state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)
    assert_exact(model, x, frozen)


SIGNAL_NORMS = [
    nn.Identity,
    nn.BatchNorm1d,
    lambda channels: nn.BatchNorm1d(channels, affine=False, momentum=None),
    NORMS[-1],
]
SIGNAL_ENDINGS = [
    [],
    [nn.ReLU(), nn.MaxPool1d(2)],
    [nn.MaxPool1d(4), nn.ReLU()],
    [nn.ReLU(), nn.MaxPool1d(3)],
    [nn.MaxPool1d(2, 1), nn.Tanh()],
    [nn.SiLU(), nn.AvgPool1d(2, ceil_mode=True)],
    [nn.AdaptiveAvgPool1d(3)],
]


@settings(max_examples=80)
@given(
    examples=st.integers(8, 35),
    channels=pairs(1, 11),
    length=st.integers(24, 40),
    geometry=st.fixed_dictionaries(
        {"kernel_size": st.integers(3, 7), "dilation": st.integers(1, 2)},
        optional={"stride": st.integers(1, 3), "padding": st.integers(0, 2), "bias": st.booleans()},
    ),
    depthwise=st.booleans(),
    norm=st.sampled_from(SIGNAL_NORMS),
    ending=st.sampled_from(SIGNAL_ENDINGS),
    frozen=st.booleans(),
)
def test_a_block_on_signals_equals_torchs(
    examples, channels, length, geometry, depthwise, norm, ending, frozen
):
    torch.manual_seed(0)
    inputs, outputs = channels
    last = nn.Conv1d(outputs, outputs, 3, padding="same", groups=outputs if depthwise else 1)
    model = nn.Sequential(nn.Conv1d(*channels, **geometry), norm(outputs), *ending, last)
    with torch.no_grad():
        for tensor in model[1].state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)
    x = torch.randn(examples, inputs, length)
    assert_exact(model, x, frozen, "; torch runs a batch of under 8")


def _shape(conv):
    return conv.stride, conv.padding, conv.dilation


@pytest.mark.parametrize("frozen", [True, False])
def test_wide_and_depthwise_layers(frozen):
    layers = nn.Conv2d(3, 201, 3), nn.Conv2d(201, 201, 3, groups=201), nn.Conv2d(201, 170, 3)
    model = nn.Sequential(*layers, nn.Tanh(), nn.Conv2d(170, 99, 3, 2, 1), nn.BatchNorm2d(99))
    assert_exact(model, torch.randn(37, 3, 11, 12), frozen)


def test_a_variance_survives_a_large_mean():
    model, x = (
        nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1, momentum=1)),
        torch.randn(8, 1, 9, 9),
    )
    nn.init.ones_(model[0].weight)
    nn.init.constant_(model[0].bias, 1000)
    Freezer(model, x).train(x)
    assert float(model[1].running_var) == pytest.approx(float(x.var()), rel=1e-4)


def test_a_fused_silu_is_right_over_all_floats():
    sizes = torch.cat([torch.linspace(0, 100, 1000), torch.logspace(-30, 38, 24)])
    x = torch.stack([sizes, -sizes]).view(32, 1, 8, 8).requires_grad_()
    norm = Normalisation(
        None, None, 0, (8, 8), Ending(silu=True), 32, (torch.zeros(1), torch.ones(1))
    )
    found, exact = InLanes.entering(x).through(norm).leave(), nn.functional.silu(x.double())
    torch.testing.assert_close(found.double(), exact, rtol=1e-5, atol=1e-15)
    slopes = (torch.autograd.grad(each.sum(), x) for each in (found, exact))
    torch.testing.assert_close(*slopes, rtol=0, atol=2e-6)


def test_nan_passes_a_relu_and_a_pool():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2))
    nn.init.constant_(model[0].bias, torch.nan)
    x = torch.rand(5, 1, 8, 8)
    assert Freezer(model, x).train(x).isnan().all()


def test_an_examples_result_depends_on_neither_its_batch_nor_the_threads(monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_A_THREAD", 1)
    model = nn.Sequential(nn.Conv2d(3, 9, 3), nn.GroupNorm(3, 9), nn.ReLU(), nn.Conv2d(9, 4, 2))
    x = torch.randn(50, 3, 9, 9)
    with Freezer(model, x).frozen() as frozen:
        whole = frozen(x)
        assert torch.equal(frozen(x[13:20]), whole[13:20])
        with reproducibly(threads=3):
            assert torch.equal(frozen(x), whole)
    with reproducibly(threads=3):
        assert_exact(model, x, frozen=False)


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["haswell", "generic"])
def test_another_processor(processor, tmp_path):
    if processor == "haswell" and torch.backends.cpu.get_cpu_capability()[:3] != "AVX":
        pytest.skip("needs AVX2")
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": tmp_path}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    subprocess.run(command, env=os.environ | target, cwd=ROOT, check=True)


ENTER = """
import numpy, numba.core.event
from clients.fast.lanes.layout import entered
with numba.core.event.install_recorder("numba:compile") as compiling:
    assert entered(numpy.ones((5, 2, 3, 3), "f4")).sum() == 90
print("compiled" if compiling.buffer else "read")
"""


def at_once(processes, folder, **environment):
    inherited = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    options = {"cwd": folder, "env": inherited | environment, "stdout": subprocess.PIPE}
    jobs = [subprocess.Popen([sys.executable, "-c", ENTER], **options) for _ in range(processes)]
    return sorted(job.communicate()[0].decode().strip() for job in jobs)


@pytest.mark.slow
def test_one_process_compiles_for_all_until_any_source_changes(tmp_path):
    shutil.copytree(ROOT / "clients", "clients", ignore=shutil.ignore_patterns("__pycache__"))
    assert at_once(2, tmp_path) == ["compiled", "read"]
    with (tmp_path / "clients/fast/lanes/vectors.py").open("a") as file:
        file.write("\n")
    assert at_once(1, tmp_path) == ["compiled"]


@pytest.mark.slow
def test_an_install_that_cannot_be_written_to(tmp_path):
    shutil.copytree(ROOT / "clients", "clients", ignore=shutil.ignore_patterns("__pycache__"))
    blocked = tmp_path / "clients/fast/lanes/__pycache__"
    blocked.touch()  # permissions would not stop root
    for expected in ("compiled", "read"):
        assert at_once(1, tmp_path, XDG_CACHE_HOME=str(tmp_path / "home")) == [expected]
    assert at_once(1, tmp_path, XDG_CACHE_HOME=str(blocked)) == ["compiled"]
