"""Every method, scoring and the audit keep to their device, and no step waits for it."""

import math

import pytest
import torch

import fal_flower
from clients.model_state import named_trainable
from clients.streams import Streams
from fal_flower.assembly.model import build_model
from fal_flower.assembly.recipe import build_correction
from fal_flower.audit.attacks.autoattack import autoattacks
from fal_flower.audit.attacks.pgd_variants import headline_methods
from fal_flower.audit.attacks.search import search_of
from fal_flower.audit.attacks.target import Target
from fal_flower.config.parse import load
from fal_flower.data.facts import combine, facts_of
from fal_flower.data.shards import make_shards
from tests.helpers import first_client
from tests.methods import METHODS
from tests.pretend_gpu import DEVICE, PretendGPU

# Tensors that pretend to be on a card are of the device `meta`, into which torch warns of copying.
pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr("clients.fast.batch.FEWEST", 10**9)  # so that the CPU rounds alike
    for module in ("assembly.client", "audit.examine"):
        pick = {"cuda": DEVICE, "cpu": torch.device("cpu")}.get
        monkeypatch.setattr(f"fal_flower.{module}.pick_device", pick)
    return PretendGPU(monkeypatch)


def a_round(keys):
    """Return what client 0 reports of training and of scoring."""
    config = load(None, keys)
    shards = make_shards(config)
    task = combine(facts_of(shards), config)
    weights = named_trainable(build_model(config, task.input.shape, len(task.labels)))
    state = {k: v.numpy() for k, v in build_correction(config).initial_state(weights).items()}
    client = first_client(config, shards[0], task)
    client.take_states(state, state)
    trained, _, report = client.fit(client.get_parameters({}), {"server-round": 1})
    return report | client.evaluate(trained, {"server-round": 1})[2]


def check_round(gpu, keys):
    waits = []
    for steps in (1, 2):
        keys |= {"local-steps": steps, "attack-steps": steps, "eval-attack-steps": steps}
        with gpu:
            gpu.waits.clear()
            figures = a_round(keys | {"device": "cuda"})
        waits.append(gpu.waits.copy())
    assert waits[0] == waits[1] != {}
    assert figures == pytest.approx(a_round(keys | {"device": "cpu"}), rel=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_round_gives_the_cpus_figures_and_more_steps_add_no_wait(gpu, tiny, method):
    check_round(gpu, tiny | {"train-size": 60, "test-size": 12} | METHODS[method])


def test_a_table_with_fixed_columns(gpu, payments):
    payments.to_csv("payments.csv", index=False)
    keys = {"dataset": "payments.csv", "rho": 0.1, "fixed-columns": "age", "partition": "iid"}
    check_round(gpu, keys)


@pytest.mark.parametrize(("norm", "rho"), [("linf", 0.3), ("l2", 2), ("l1", 8)])
def test_an_audit_gives_the_cpus_figures(gpu, trained, digits, norm, rho):
    def audit(device):
        model, options = fal_flower.load_model(trained), {"restarts": 1, "device": device}
        return fal_flower.audit_model(
            model, tuple(digits[:6]), rho=rho, norm=norm, quick=True, **options
        )

    with gpu:
        found = audit("cuda")
    expected = audit("cpu")
    assert (found.attacks, found.by_radius) == (expected.attacks, expected.by_radius)


@pytest.mark.parametrize(("norm", "rho"), [("linf", 0.9), ("l2", 9), ("l1", 60)])
@pytest.mark.parametrize("movable", [None, [0, 2, 3, 5]], ids=["images", "a table"])
def test_autoattacks_parts_keep_to_the_device(gpu, norm, rho, movable):
    shape = (6,) if movable else (1, 4, 4)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(math.prod(shape), 4, False))
    with gpu:
        model, x = model.requires_grad_(False).to(DEVICE), torch.rand(3, *shape).to(DEVICE)
        y = model(x).argmax(1)
        for attack in autoattacks(rho, norm, 4, movable, DEVICE):
            few = {"n_iter": 5, "n_iter_orig": 5, "n_queries": 5}
            vars(attack.passes[0].args[0].args[0]).update(few)
            x_adv = attack.passes[0](model, x, y)
            assert x_adv.device == DEVICE
            assert 0 <= float(x_adv.min()) <= float(x_adv.max()) <= 1


def test_an_audits_attack_does_not_wait_at_each_step(gpu, trained, digits):
    waits = []
    with gpu:
        model, examples = fal_flower.load_model(trained).to(DEVICE), digits.to(DEVICE)
        for steps in (1, 3):
            target, few = Target(model, examples, "linf"), torch.arange(len(digits)) < 8
            search = search_of(target, few.to(DEVICE), Streams(0, device=DEVICE), "test")
            gpu.waits.clear()
            search.run([m._replace(steps=steps) for m in headline_methods(4, 1)], 1e-6)
            waits.append(gpu.waits.copy())
    assert waits[0] == waits[1] != {}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(3), "tensors on two devices"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator on another device"),
        (lambda x: torch.rand(3, generator=Streams(0, device=DEVICE).generator("")), "generator"),
    ],
)
def test_the_stand_in_refuses_what_a_gpu_would(gpu, fault, message):
    with gpu, pytest.raises(RuntimeError, match=message):
        fault(torch.ones(3, device=DEVICE))


@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda x: x[x > 0], torch.Tensor.cpu])
def test_the_stand_in_notes_a_wait(gpu, wait):
    with gpu:
        wait(torch.ones(3, device=DEVICE))
    assert gpu.waits.total() == 1
