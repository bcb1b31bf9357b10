"""Whole runs through the ServerApp and the ClientApp, inline."""

import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import fal_flower
from clients.attacks import PGD, NoisyFGSM
from clients.streams import Streams
from fal_flower.assembly.model import build_model
from fal_flower.assembly.recipe import build_recipe, lr_share
from fal_flower.config.parse import load
from fal_flower.data.shards import make_shards
from fal_flower.launch.grid import VirtualGrid, in_this_process, simulate
from fal_flower.support.compute import reproducibly
from fal_flower.support.errors import InputError, RunError
from tests.helpers import STATEFUL, outcome, rows


def facts(folder):
    return json.loads((folder / "run.json").read_text())


def plain_pgd(loss, x, noise):
    x_adv = (x + 0.05 * (2 * torch.rand(x.shape, generator=noise) - 1)).clamp(0, 1)
    for _ in range(2):
        gradient = torch.autograd.grad(loss(x_adv.requires_grad_()), x_adv)[0]
        x_adv = (x_adv.detach() + 0.05 / 4 * gradient.sign()).clamp(x - 0.05, x + 0.05).clamp(0, 1)
    return x_adv


@pytest.mark.parametrize("in_lanes", [False, True])
def test_a_round_matches_a_plain_loop(train, tiny, monkeypatch, in_lanes):
    keys = {"rounds": 1, "smoothing": "ssa", "alpha": 0.5, "local-epochs": 2, "batch-size": 20}
    if in_lanes:
        # The kernels round differently. The sign of a gradient near zero, or a ReLU near its kink,
        # would turn that into a whole step.
        keys |= {"model": "tests.odd_models:smooth_cnn", "norm": "l2"}
    else:
        monkeypatch.setattr("clients.fast.batch.FEWEST", 100)
    attack = PGD(0.05, "l2", steps=2) if in_lanes else plain_pgd
    config, states, losses = load(None, tiny | keys), [], []
    for client, shard in enumerate(make_shards(config)):
        model, streams = build_model(config, (1, 8, 8), 10), Streams(0, 1, client)
        order, noise = streams.generator("order"), streams.generator("attack")
        sgd = torch.optim.SGD(model.parameters(), 0.03, 0.9, weight_decay=1e-4)
        images = torch.tensor(shard.train.inputs) / 255
        labels = torch.tensor(shard.train.labels.astype(int))
        for _ in range(2):
            epoch = []
            for batch in torch.randperm(40, generator=order).split(20):
                x, y = images[batch], labels[batch]
                x_adv = attack(lambda v, m=model, y=y: cross_entropy(m.eval()(v), y), x, noise)
                sgd.zero_grad()
                epoch.append(cross_entropy(model.train()(x_adv), y))
                epoch[-1].backward()
                sgd.step()
        states.append(model.state_dict())
        losses.append(torch.stack(epoch).mean().item())
    weights = [0.6 if loss == min(losses) else 0.2 for loss in losses]

    folder = train(**keys)
    recorded = rows(folder, "clients.csv")
    assert [float(row["weight"]) for row in recorded] == weights
    assert [float(row["adversarial_loss"]) for row in recorded] == pytest.approx(losses, rel=1e-4)
    for name, found in load_file(folder / "model.safetensors").items():
        mean = sum(w * state[name].double() for w, state in zip(weights, states, strict=True))
        torch.testing.assert_close(found.double(), mean, rtol=1e-3, atol=1e-4)


def test_the_figures_are_unweighted_means_over_all_clients(train, tiny):
    keys = {"partition": "dirichlet", "concentration": 2, "fraction": 0.34, "rho": 0}
    folder = train(**keys, local_epochs=20)
    model, (row,) = fal_flower.load_model(folder), rows(folder, "metrics.csv")
    assert row["clients_evaluated"] == "3"
    for split in ("train", "test"):
        accuracies, losses = [], []
        for shard in make_shards(load(None, tiny | keys)):
            images = getattr(shard, split)
            z, y = model(torch.tensor(images.inputs) / 255), torch.tensor(images.labels.astype(int))
            accuracies.append((z.argmax(1) == y).float().mean().item())
            losses.append(cross_entropy(z, y).item())
        assert float(row[f"{split}_robust_accuracy"]) == pytest.approx(np.mean(accuracies))
        assert float(row[f"{split}_robust_loss"]) == pytest.approx(np.mean(losses), rel=1e-4)
    statuses = [row["status"] for row in rows(folder, "clients.csv")]
    assert sorted(statuses) == ["idle"] * 4 + ["ok"] * 2


def test_no_slack_is_vfal_and_no_noise_is_ssa(train):
    assert outcome(train(alpha=0)) == outcome(train(strategy="vfal"))
    assert outcome(train(gamma=0)) == outcome(train(smoothing="ssa"))


def test_shuffled_replies_change_nothing(train, monkeypatch):
    expected, exchange = outcome(train(**STATEFUL)), VirtualGrid.send_and_receive
    rng = random.Random(1)

    def shuffled(*arguments, **options):
        return sorted(exchange(*arguments, **options), key=lambda _: rng.random())

    monkeypatch.setattr(VirtualGrid, "send_and_receive", shuffled)
    assert outcome(train(**STATEFUL)) == expected


def test_the_app_runs_through_the_strategy_that_is_exported(train, monkeypatch):
    calls = []
    steps = ["train_round", "evaluation_round"]
    for name in steps:

        def spy(*arguments, name=name):
            calls.append(name)
            return getattr(fal_flower.WeightedFedAvg, name)(*arguments)

        monkeypatch.setattr(fal_flower.SlackFedAvg, name, spy)
    train(rounds=1)
    assert calls == steps


def test_updates_that_lie_on_a_disk_give_the_same_bytes(train, monkeypatch):
    keys = STATEFUL | {"aggregator": "median", "clip_norm": 0.1}
    expected = outcome(train(**keys))
    monkeypatch.setattr("fal_flower.federation.server.update_store._IN_MEMORY", 1)
    assert outcome(train(**keys)) == expected


def test_the_attacks_and_schedules_that_keys_name():
    def attack(**keys):
        return build_recipe(load(None, keys), 1, torch.ones(3)).attack

    assert attack(rho_warmup=4) == fal_flower.PGD(0.025)
    assert attack(attack="fast", objective="trades") == fal_flower.PGD(0.1, steps=1, step_size=1.25)
    assert {attack(objective=name).start for name in ("trades", "mart", "calfat")} == {"near"}
    assert attack(attack="n-fgsm", attack_step_size=0.5) == NoisyFGSM(0.1, 0.5)
    assert attack(attack="none").rho == 0

    def shares(schedule, rounds, warmup=0):
        return [lr_share(schedule, warmup, rounds, t + 1, 0.5) for t in range(rounds)]

    assert shares("step", 4) == [1, 1, 0.1, 0.01]
    assert shares("cosine", 3) == pytest.approx([1, 0.75, 0.25])
    assert shares("linear", 4) == [7 / 8, 5 / 8, 3 / 8, 1 / 8]
    assert shares("inverse", 4, warmup=0.5) == [0.25, 0.75, 1, 0.5]


def test_the_moving_average_follows_its_formula(train):
    first, second = train(rounds=1), train(ema_decay=0.75)
    one, two = (load_file(folder / "model.safetensors")["0.weight"] for folder in (first, second))
    averaged = fal_flower.load_model(second, weights="averaged")[0].weight
    torch.testing.assert_close(averaged, 0.75 * one + 0.25 * two)


def test_the_best_model_is_chosen_on_validation_data_and_on_schedule(train):
    keys = {"validation_share": 0.3, "local_epochs": 4, "lr": 0.1}
    folder = train(**keys, rounds=7)
    scheduled = rows(folder, "metrics.csv")[:-1]
    best = int(max(scheduled, key=lambda row: float(row["validation_robust_accuracy"]))["round"])
    assert facts(folder)["best_round"] == best
    stopped = train(**keys, rounds=best) / "model.safetensors"
    assert (folder / "best.safetensors").read_bytes() == stopped.read_bytes()
    with pytest.raises(InputError, match=r"no best\.safetensors"):
        fal_flower.load_model(train(**keys, rounds=1), weights="best")


def test_run_json_records_what_auto_became(train):
    folder = train(alpha="auto", smoothing="rsa", shared_percent=0)
    found = facts(folder)
    low, *rest = sorted(float(row["adversarial_loss"]) for row in rows(folder, "clients.csv")[3:])
    assert found["resolved"]["alpha"] == pytest.approx(1 - low / sum(rest))
    assert (found["resolved"]["model"], found["resolved"]["device"]) == ("small-cnn", "cpu")
    assert (found["status"], found["classes"]) == ("finished", list(range(10)))
    assert found["heterogeneity"] > 0.55
    norm = torch.nn.utils.parameters_to_vector(fal_flower.load_model(folder).parameters()).norm()
    assert found["gamma_over_weight_norm"] == pytest.approx(0.2 / norm.item())


def test_a_diverged_run_stops_with_a_finite_model(train, tmp_path):
    with pytest.raises(RunError, match=r"diverged in round \d; lower lr"):
        train(lr=1e12, local_epochs=3, out=tmp_path / "out")
    assert facts(tmp_path / "out")["status"] == "failed"
    assert all(t.isfinite().all() for t in load_file(tmp_path / "out/model.safetensors").values())


def test_a_collapsed_model_gets_a_warning(tiny, trained):
    events = []
    simulate(load(None, tiny | {"lr": 1e-9, "out": "out"}), in_this_process, events.append)
    assert any(e.kind == "warning" and "predicts one class" in e.text for e in events)
    assert not facts(trained)["collapsed"]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    ],
)
def test_running_out_of_gpu_memory_gives_advice(train, monkeypatch, error):
    def exhaust(*_):
        raise error

    monkeypatch.setattr("clients.client.train", exhaust)
    with pytest.raises(RunError, match=r"--gpu-share.*batch-size"):
        train()


@pytest.mark.parametrize(("free", "said"), [(2**21, "--gpu-share"), (2**33, "INTERNAL_ERROR")])
def test_cudnns_internal_error_is_put_down_to_memory_only_on_a_full_card(monkeypatch, free, said):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (free, 2**36))
    with pytest.raises((RunError, RuntimeError), match=said), reproducibly(1):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")


def test_shards_of_one_example_train(train):
    folder = train(clients=12, train_size=12, partition="iid", model="resnet18", rounds=1)
    assert {(row["status"], row["examples"]) for row in rows(folder, "clients.csv")} == {
        ("ok", "1")
    }


@pytest.mark.parametrize(
    ("classes", "allowed"), [(1, False), (2, True), (1000, True), (1001, False)]
)
def test_two_to_a_thousand_classes(train, classes, allowed):
    x, y = np.full((1001, 8, 8), 9, np.uint8), np.arange(1001) % classes
    np.savez("data.npz", x_train=x, y_train=y, x_test=x[:3], y_test=y[:3])
    if allowed:
        assert (
            len(facts(train(dataset="data.npz", rounds=1, task="classification"))["classes"])
            == classes
        )
    else:
        with pytest.raises(InputError, match="2 to 1,000 classes"):
            train(dataset="data.npz")


def test_a_share_of_the_clients_is_evaluated_and_it_is_the_same_each_time(train):
    keys = {"clients": 6, "eval_every": 1, "rounds": 3, "model": "mlp"}
    some, every = train(**keys, eval_fraction=0.5), train(**keys)
    table = rows(some, "sites.csv")
    assert len(scored := {row["client"] for row in table}) == 3
    assert table == [row for row in rows(every, "sites.csv") if row["client"] in scored]
    assert {row["clients_evaluated"] for row in rows(some, "metrics.csv")} == {"3"}
    assert outcome(some)[0] == outcome(every)[0]


def test_a_client_that_hangs_is_named(tiny):
    told, events = threading.Event(), []

    def hanging(jobs):
        for job in jobs:
            if job.client == 1:
                assert told.wait(60)
            yield from in_this_process([job])

    def listen(event):
        events.append(event.text)
        if event.text.endswith("Waiting for client 1"):
            told.set()

    simulate(load(None, tiny | {"round-timeout": 0.05, "rounds": 1, "out": "out"}), hanging, listen)
    assert "Waiting for client 1" in Path("out/run.log").read_text()
