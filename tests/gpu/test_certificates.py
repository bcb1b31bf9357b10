"""On a real card: certificates are those of a CPU, and no attack there breaks one."""

import pytest
import torch
from scipy.stats import norm
from torch import nn

import fal_flower
from clients.voting import Vote, Voter
from fal_flower.support.compute import reproducibly


@pytest.mark.parametrize("quick", [True, False])
@pytest.mark.parametrize("model", ["mnist-cnn", "shallow-cnn"])
def test_bounds_certify_what_they_do_on_a_cpu(train, device, model, quick):
    keys = {"model": model, "width": 0.25, "partition": "iid", "rho": 1e-4, "rounds": 10}
    keys |= {"optimizer": "adam", "lr": 0.01, "smoothing": "ssa", "local-epochs": 3}
    run = fal_flower.open_run(train(**keys, eval_every=10))
    here, there = (run.certify(device=where, quick=quick) for where in ("cpu", device))
    assert there.by_radius == here.by_radius
    attacked = run.audit(device=device, quick=True, restarts=1).robust_accuracy
    assert 0.1 < there.certified_accuracy <= attacked


def test_a_vote_nears_a_linear_models_true_radius_from_below(device):
    model, x = nn.Linear(4, 2, bias=False).eval(), torch.tensor([0.8, 0.5, 0.5, 0.5], device=device)
    model.weight.data = torch.tensor([[0.0, 1, 0, 0], [1, 0, 0, 0]], device=device)
    distance = 0.3 / 2**0.5
    with reproducibly(1):
        voter = Voter(model, x[None], Vote(sigma=0.25, draws=100_000), None)
        ballot = voter(x, torch.Generator(device).manual_seed(0))
    assert ballot.winner == 1
    assert ballot.share == pytest.approx(norm.cdf(distance / 0.25), abs=0.005)
    assert 0.95 * distance < ballot.radius < distance


def test_a_run_is_certified_by_smoothing(train, device):
    keys = {"norm": "l2", "rho": 0.1, "attack": "gaussian", "partition": "iid", "width": 0.25}
    run = fal_flower.open_run(train(**keys, device=device, rounds=10, local_epochs=3))
    here, there = (run.certify(device=where).certified_accuracy for where in ("cpu", device))
    assert there == pytest.approx(here, abs=0.1)
    assert there > 0.3
