"""Muon against the singular value decomposition, and against torch's SGD."""

import copy

import pytest
import torch
from torch import nn

from clients.muon import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (1, 5)])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_the_singular_vectors_stay_and_the_values_come_near_one(shape, scale):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    spread = scale * torch.logspace(0, -1.5, min(shape))
    inner = left.T @ orthogonalised(left * spread @ right) @ right.T
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-4, rtol=0)
    assert inner.diag().min() > 0.65
    assert inner.diag().max() < 1.25


def test_a_zero_gradient_gives_no_direction():
    assert not orthogonalised(torch.zeros(3, 4)).any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_hidden_weights_take_muons_step_and_the_rest_take_sgds(layout):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(3, 4), nn.Linear(4, 2))
    twin = copy.deepcopy(model.to(memory_format=layout))
    hidden = {twin[0].weight: 0, twin[2].weight: 0}
    muon = Muon(model.parameters(), 0.1, 0.5, 0.2)
    others = [weight for weight in twin.parameters() if weight not in hidden]
    sgd = torch.optim.SGD(others, 0.1, 0.5, weight_decay=0.2)
    for _ in range(3):
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            ours.grad = theirs.grad = torch.randn_like(ours)
        muon.step()
        sgd.step()
        for weight in hidden:
            hidden[weight] = 0.5 * hidden[weight] + weight.grad
            step = orthogonalised(hidden[weight].flatten(1)).reshape(weight.shape)
            weight.data = 0.998 * weight.data - 0.03 * step
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_weight_with_no_gradient_stays():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    before = copy.deepcopy(model.state_dict())
    Muon(model.parameters(), 0.1, 0.9, 0.1).step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
