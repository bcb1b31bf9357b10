"""Mixing against ByzFL's results, and each thing that a liar sends against each defence."""

import tracemalloc

import numpy as np
import pytest

from fal_flower.federation.server.update_store import update_store
from strategies import aggregators
from strategies.aggregators import Krum, TrimmedMean, mean, median
from strategies.defences import NearestMixing
from strategies.step import ServerState, ServerStep, Update
from strategies.weighting import Report, Slack, by_drift, by_examples, by_inverse_drift, equal
from tests.byzfl import AFTER_MIXING, MIXED, MODELS, flat

AGGREGATORS = {"mean": mean, "median": median, "trimmed-mean": TrimmedMean(0.3), "krum": Krum(0.3)}
DEFENCES = {name: {"aggregator": a, "guard": a} for name, a in AGGREGATORS.items() if a is not mean}
DEFENCES["clipping"] = {"clip_norm": 5, "guard": mean}


def updates(models):
    return [Update(Report(client, 1, 1.0), model, {}) for client, model in enumerate(models)]


def test_mixing_is_byzfls():
    mixed = NearestMixing(0.3)(MODELS, [["w", "b"]])
    np.testing.assert_allclose([flat(model) for model in mixed], MIXED)


@pytest.mark.parametrize("name", AFTER_MIXING)
def test_an_aggregate_after_mixing_is_byzfls(name, monkeypatch):
    monkeypatch.setattr(aggregators, "_SLICE", 1)
    monkeypatch.setattr("fal_flower.federation.server.update_store._IN_MEMORY", 1)
    step = ServerStep(equal, AGGREGATORS[name], parameters=["w", "b"], mixing=NearestMixing(0.3))
    with update_store() as hold:
        state, weights = step(ServerState(MODELS[0]), updates(map(hold, MODELS)))
    np.testing.assert_allclose(flat(state.model), AFTER_MIXING[name], atol=1e-9)
    if name in ("mean", "krum"):  # the result is a weighted mean of what the clients sent
        np.testing.assert_allclose(weights @ [*map(flat, MODELS)], AFTER_MIXING[name], atol=1e-9)


@pytest.mark.parametrize("mixing", [None, NearestMixing(0.3)], ids=["alone", "after mixing"])
@pytest.mark.parametrize("defence", DEFENCES)
@pytest.mark.parametrize("lie", ["weight", "running_mean", "state"])
def test_no_array_that_a_liar_sends_moves_the_server_far(lie, defence, mixing):
    names, rng = ("weight", "running_mean", "state"), np.random.default_rng(0)
    sent = [{name: rng.uniform(0.5, 1, 4) for name in names} for _ in range(7)]
    sent[0][lie] = sent[4][lie] = np.full(4, 1e30)
    before = ServerState(dict.fromkeys(names[:2], np.zeros(4)), {}, {"weight": np.zeros(4)})
    step = ServerStep(
        equal, parameters=["weight"], population=7, mixing=mixing, **DEFENCES[defence]
    )
    after, _ = step(
        before,
        [
            Update(Report(c, 1, 1.0), {n: own[n] for n in names[:2]}, {"weight": own["state"]})
            for c, own in enumerate(sent)
        ],
    )
    moved = np.array([*after.model.values(), after.mean_state["weight"]])
    assert moved.min() > 0.3
    assert moved.max() < 2


def test_large_running_statistics_do_not_hide_a_lie_in_the_parameters():
    models = [{"w": np.array([w]), "var": np.array([v])} for w, v in ((1.0, 0.0), (1.0, 900.0))]
    mixed = NearestMixing(1 / 3)(
        [*models, {"w": np.array([-9.0]), "var": np.zeros(1)}], [["w"], ["var"]]
    )
    assert [model["w"].item() for model in mixed[:2]] == [1, 1]


@pytest.mark.parametrize(
    ("rule", "claim", "most"),
    [
        (Slack("auto"), {"adversarial_loss": 0.0}, 0.2),
        (by_examples, {"examples": 10**9}, 0.5),
        (by_drift, {"drift": 1e9}, 0.21),
        (by_inverse_drift, {"drift": 0.0}, 0.21),
    ],
)
def test_a_defence_bounds_what_a_false_report_wins(rule, claim, most):
    honest = [Report(client, 10, 1 + client / 10, 1 + client / 10) for client in range(5)]
    told = [Update(report, {}, {}) for report in (*honest[:4], honest[4]._replace(**claim))]
    assert ServerStep(rule).weigh(told)[4] > 0.95
    assert ServerStep(rule, guard=mean).weigh(told)[4] <= most
    truth = [Update(report, {}, {}) for report in honest]
    assert np.array_equal(ServerStep(rule, guard=mean).weigh(truth), ServerStep(rule).weigh(truth))


def test_the_weight_of_a_client_that_is_always_trimmed_is_zero():
    models = [{"w": np.array(values, float)} for values in ([1, 2], [2, 1], [3, 3], [50, -50])]
    step = ServerStep(equal, TrimmedMean(0.25), parameters=["w"], trims=0.25)
    assert step(ServerState(models[0]), updates(models))[1].tolist() == [0.25, 0.5, 0.25, 0]


def test_the_memory_of_mixing_does_not_grow_with_the_clients(monkeypatch):
    monkeypatch.setattr(aggregators, "_ALL_SLICES", 2**15)
    monkeypatch.setattr("fal_flower.federation.server.update_store._IN_MEMORY", 1)
    rng, size = np.random.default_rng(0), 2**16
    parts = {"parameters": ["w"], "clip_norm": 1, "mixing": NearestMixing(), "trims": 0.2}
    step = ServerStep(equal, TrimmedMean(), **parts)

    def peak(clients):
        with update_store() as hold:
            sent = updates([hold({"w": rng.normal(size=size)}) for _ in range(clients)])
            tracemalloc.start()
            step(ServerState({"w": np.zeros(size)}), sent)
            _, most = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        return most

    peak(3)  # imports
    assert peak(25) < peak(5) + 8 * size  # twenty more models cost less than one
