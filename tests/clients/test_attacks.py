import copy

import foolbox
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy

from clients.attacks import PGD, NoisyFGSM
from clients.examples import Examples
from clients.fast.freezer import Freezer
from clients.norms import BALLS
from clients.objectives import CrossEntropy
from clients.scoring import score
from fal_flower import load_model
from fal_flower.models.layers import Blueprint
from fal_flower.models.paper import small_cnn

ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1}
DUALS = {"linf": 1, "l2": 2, "l1": torch.inf}


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def lengths(delta, norm):
    return delta.flatten(1).norm(ORDERS[norm], dim=1)


@pytest.mark.parametrize("norm", BALLS)
def test_reaches_the_closed_form_optimum_of_a_linear_model(norm):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    x, y, rho = 0.4 + 0.2 * torch.rand(8, 3, 2, 2), torch.arange(8) % 2, 0.2
    x_adv = PGD(rho, norm, steps=100)(CrossEntropy().inner(model, x, y), x, rng())

    def margin(images):
        z = model(images)
        return (z[:, 1] - z[:, 0]) * (2 * y - 1)

    w = model[1].weight[1] - model[1].weight[0]
    torch.testing.assert_close(margin(x_adv), margin(x) - rho * w.norm(DUALS[norm]))


@pytest.mark.parametrize(
    ("norm", "rho", "peer"),
    [
        ("linf", 0.1, foolbox.attacks.LinfPGD),
        ("l2", 0.6, foolbox.attacks.L2PGD),
        ("l1", 2.0, foolbox.attacks.SparseL1DescentAttack),
    ],
)
def test_is_as_strong_as_foolbox(trained, digits, norm, rho, peer):
    model, (x, y) = load_model(trained), digits[:500]
    attack = peer(rel_stepsize=0.25, steps=10, random_start=False)  # which adds a point of noise
    _, theirs, _ = attack(foolbox.PyTorchModel(model, (0, 1), "cpu"), x, y, epsilons=rho)
    ours = PGD(rho, norm, start="clean")(CrossEntropy().inner(model, x, y), x, rng())
    clean, left, left_by_peer = (
        (model(i).argmax(1) == y).float().mean() for i in (x, ours, theirs)
    )
    assert 0.1 < left < clean - 0.1
    assert left <= left_by_peer + 0.01


def test_scoring_agrees_with_foolbox(trained, digits):
    model, (x, y) = load_model(trained), digits[:500]
    peer = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=10, random_start=False)
    _, x_adv, _ = peer(foolbox.PyTorchModel(model, (0, 1), "cpu"), x, y, epsilons=0.1)
    right, still_right = (model(images).argmax(1) == y for images in (x, x_adv))
    ours = score(model, Examples(x, y), PGD(0.1, start="clean"), rng(), 64)
    assert ours.clean_accuracy == int(right.sum()) / 500
    assert ours.robust_accuracy == int((right & still_right).sum()) / 500 < ours.clean_accuracy
    assert ours.robust_loss == pytest.approx(cross_entropy(model(x_adv), y).item(), rel=1e-3)


def test_n_fgsm_steps_from_noise_of_twice_the_radius_and_never_projects():
    x = torch.tensor([[0.5, 0.5, 0.95]]).expand(500, 3)
    noisy = (x + 0.2 * (2 * torch.rand(500, 3, generator=rng()) - 1)).clamp(0, 1)
    x_adv = NoisyFGSM(0.1)(lambda v: (v - x).square().sum(), x, rng())
    torch.testing.assert_close(x_adv, (noisy + 0.1 * (noisy - x).sign()).clamp(0, 1))
    assert (x_adv - x).abs().max() > 0.29


@given(
    norm=st.sampled_from(list(BALLS)),
    start=st.sampled_from(["uniform", "near", "clean"]),
    rho=st.floats(0, 3),
    scale=st.sampled_from([0, 1e-30, 1, 1e30]),
    seed=st.integers(0, 999),
)
def test_stays_in_the_ball_and_the_pixel_range(norm, start, rho, scale, seed):
    x = torch.rand(4, 2, 3, 3, generator=rng(seed)).mul(2).sub(0.5).clamp(0, 1)
    x_adv = PGD(rho, norm, 3, start=start)(lambda v: scale * (5 * v).sin().sum(), x, rng(seed))
    assert (lengths(x_adv - x, norm) <= rho + 1e-5).all()
    assert ((x_adv >= 0) & (x_adv <= 1)).all()


@given(norm=st.sampled_from(list(BALLS)), rho=st.floats(0.01, 0.4), seed=st.integers(0, 999))
def test_projection_finds_the_nearest_point_and_keeps_inner_ones(norm, rho, seed):
    centre, stream = torch.full((16, 1, 2, 3), 0.5, dtype=torch.float64), rng(seed)
    ball = BALLS[norm](centre, rho)
    far, inside = centre + ball.normal(stream), centre + rho * ball.offset(stream)
    nearest = ball.project(far)
    torch.testing.assert_close(ball.project(inside), inside)
    assert (((far - nearest) * (inside - nearest)).flatten(1).sum(1) <= 1e-6).all()


@pytest.mark.parametrize("norm", BALLS)
def test_the_start_is_uniform_in_the_ball(norm):
    offsets = BALLS[norm](torch.zeros(20_000, 1, 1, 3), 1).offset(rng())
    assert (lengths(offsets, norm) < 0.5).float().mean() == pytest.approx(1 / 8, abs=0.01)
    assert offsets.mean(0).abs().max() < 0.02


def test_an_l2_step_has_full_length_however_small_the_gradient():
    x = torch.full((1, 4), 0.5)
    x_adv = PGD(0.2, "l2", 1, 1, "clean")(lambda v: 1e-30 * v.sum(), x, rng())
    torch.testing.assert_close(x_adv, x + 0.1)


def test_an_l1_step_passes_over_pixels_at_their_bound():
    x, slopes = torch.tensor([[1.0, 0.75, 0.5]]), torch.tensor([3.0, 2.0, -1.0])
    x_adv = PGD(0.5, "l1", 1, 1, "clean")(lambda v: (v * slopes).sum(), x, rng())
    assert x_adv.tolist() == [[1.0, 1.0, 0.25]]


@pytest.mark.parametrize("fast", [True, False])
def test_changes_no_mode_buffer_or_gradient(digits, fast):
    model, (x, y) = small_cnn(Blueprint((1, 8, 8), 10, 0.125)), digits[:8]
    if not fast:
        model.register_forward_hook(lambda *_: None)
    model[1].eval()
    cross_entropy(model(x), y).backward()
    state, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    gradients = [p.grad.clone() for p in model.parameters()]
    freezer = Freezer(model, x)
    assert freezer.is_fast == fast
    with freezer.frozen() as frozen:
        PGD(0.1)(CrossEntropy().inner(frozen, x, y), x, rng())
    assert [m.training for m in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in model.parameters()], gradients, rtol=0, atol=0)
