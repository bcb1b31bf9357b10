"""On a real card: layers that add in any order repeat, and a full card gives advice."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from fal_flower.support.compute import reproducibly
from tests.helpers import ROOT

LAYERS = {
    "attention": lambda x: functional.scaled_dot_product_attention(*[x.view(2, 2, -1, 32)] * 3),
    "interpolation": lambda x: functional.interpolate(x, scale_factor=3.5, mode="bilinear"),
    "indexing": lambda x: x.flatten()[torch.arange(10**6, device=x.device) % 7],
    "running sum": lambda x: x.flatten().cumsum(0),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_gradient_repeats_bit_for_bit(device, layer):
    x = torch.randn(4, 16, 64, 64, device=device, requires_grad=True)
    with reproducibly(1):
        first, *others = (torch.autograd.grad(LAYERS[layer](x).sin().sum(), x) for _ in range(4))
    assert all(first[0].equal(other[0]) for other in others)


FILLING = """
import torch
from fal_flower.support.compute import reproducibly
x, held, size = torch.ones(1, 8, 8, 8, device="cuda"), [], 2**32
while size >= 2**20:
    try:
        held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        size //= 2
with reproducibly(1):
    {}
"""


@pytest.mark.parametrize("work", ["x @ x", "torch.conv2d(x, x)"])
def test_a_full_card_gives_advice(device, work):
    if device != "cuda":
        pytest.skip("needs a GPU")
    command = [sys.executable, "-c", FILLING.format(work)]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
    assert "--gpu-share" in said.strip().rpartition("\n")[2], said
