"""Layers that stay at each site, through whole runs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy

import fal_flower
from fal_flower import InputError, load_model
from fal_flower.assembly.client import to_examples
from fal_flower.assembly.layers import roles_of
from fal_flower.assembly.model import build_model
from fal_flower.cli.main import main
from fal_flower.config.parse import load
from fal_flower.data.shards import make_shards
from fal_flower.launch.grid import VirtualGrid
from fal_flower.runs.manifest import read_manifest
from tests.helpers import STATEFUL, TINY, outcome, rows, stores


def network():
    tied = nn.Linear(8, 8)
    layers = nn.Linear(64, 8), nn.BatchNorm1d(8), tied, nn.LayerNorm(8), tied, nn.Linear(8, 10)
    return nn.Sequential(nn.Flatten(), *layers)


@pytest.mark.parametrize(
    ("patterns", "layers"), [("norms", "24"), ("Head", "6"), ("1,head", "16"), ("5", "35")]
)
def test_which_tensors_are_local(patterns, layers):
    model = network()
    found = roles_of(model, load(None, {"local-layers": patterns}), frozen=[]).local
    assert found == [name for name in model.state_dict() if name[0] in layers]


def test_a_local_head_matches_a_plain_loop(train, tiny):
    keys = {"model": "mlp", "local-layers": "head", "attack": "none", "smoothing": "ssa"}
    keys |= {"strategy": "vfal", "fraction": 0.67, "rounds": 3, "batch-size": 40, "lr": 0.5}
    keys |= {"weight-decay": 0}
    folder, config = train(**keys), load(None, tiny | keys)
    model, manifest = build_model(config, (1, 8, 8), 10), read_manifest(folder)
    shared = {name: value.clone() for name, value in model.state_dict().items()}
    head = {name: shared.pop(name) for name in list(shared)[-2:]}
    heads, shards = [head] * 3, make_shards(config)
    for t in range(3):
        drawn = [row["status"] == "ok" for row in rows(folder, "clients.csv")[3 * t : 3 * t + 3]]
        ends = []
        for i in np.flatnonzero(drawn):
            model.load_state_dict(shared | heads[i])
            x, y = to_examples(shards[i].train, manifest)[:]
            gradients = torch.autograd.grad(cross_entropy(model(x), y), list(model.parameters()))
            pairs = zip(model.named_parameters(), gradients, strict=True)
            ends.append({name: w.detach() - 0.5 * g for (name, w), g in pairs})
            heads[i] = {name: ends[-1][name] for name in head}
        shared = {name: (ends[0][name] + ends[1][name]) / 2 for name in shared}
    torch.testing.assert_close(load_file(folder / "model.safetensors"), shared)
    for i in range(3):
        torch.testing.assert_close(dict(load_model(folder, site=i).state_dict()), shared | heads[i])


def test_with_every_layer_local_a_site_is_not_affected_by_the_others(digit_arrays):
    x, y = digit_arrays

    def north(other):
        sites = {"north": (x[:40], y[:40]), "south": (x[other], y[other])}
        keys = {key: value for key, value in TINY.items() if key != "clients"}
        result = fal_flower.run("demo", engine="inline", dataset=sites, local_layers="*", **keys)
        return result.load_model(site="north").state_dict()

    torch.testing.assert_close(north(slice(40, 80)), north(slice(80, 120)), rtol=0, atol=0)


def test_no_message_holds_a_local_tensor_or_a_sites_state(train, monkeypatch):
    seen, exchange = set(), VirtualGrid.send_and_receive

    def noted(messages):
        for message in messages:
            seen.update((key, n) for key, own in message.content.array_records.items() for n in own)
            yield message

    monkeypatch.setattr(
        VirtualGrid, "send_and_receive", lambda grid, sent, **_: noted(exchange(grid, noted(sent)))
    )
    manifest = read_manifest(train(local_layers="norms", **STATEFUL))
    assert {key for key, _ in seen} == {"arrays", "mean-state", "state-change"}
    assert "1.running_mean" in manifest.local
    assert {name for _, name in seen}.isdisjoint(manifest.local)


@pytest.fixture(scope="module")
def personal(tmp_path_factory, tiny):
    keys = {"local-layers": "norms", "rounds": 6, "eval-every": 4, "validation-share": 0.3}
    keys |= {"local-epochs": 4, "lr": 0.2, "out": tmp_path_factory.mktemp("personal")}
    return fal_flower.run("demo", engine="inline", **tiny | keys)


def test_each_site_is_scored_and_audited_with_its_own_model(personal):
    manifest, table = read_manifest(personal.path), rows(personal.path, "sites.csv")
    scored = [
        float(r["clean_accuracy"]) for r in table if (r["round"], r["split"]) == ("6", "test")
    ]
    models = [personal.load_model(site=site) for site in range(3)]
    for model, shard, accuracy in zip(models, make_shards(manifest.config), scored, strict=True):
        x, y = to_examples(shard.test, manifest)[:]
        assert (model(x).argmax(1) == y).float().mean().item() == pytest.approx(accuracy)
    assert not torch.equal(models[0][1].weight, models[1][1].weight)
    audit = personal.audit(site=2, quick=True, restarts=1)
    assert (audit.site, audit.examples, audit.clean_accuracy) == ("2", 20, scored[2])
    assert [path.parent.name for path in personal.path.rglob("audit.json")] == [
        "site-2_1-restarts_quick"
    ]


def test_the_best_model_has_the_local_layers_of_its_round(personal, train):
    manifest = read_manifest(personal.path)
    assert manifest.best_round == 4  # so that the store has had to keep a third version
    stopped = train(**manifest.keys | {"rounds": manifest.best_round, "out": "stopped"})
    best, then = personal.load_model(weights="best", site=1), load_model(stopped, site=1)
    torch.testing.assert_close(best.state_dict(), then.state_dict(), rtol=0, atol=0)
    assert len(list((personal.path / "stores/1").iterdir())) == 3


@pytest.mark.parametrize("command", ["audit", "export", "predict x.png"])
def test_a_command_says_that_it_needs_a_site(personal, command, capsys):
    name, *rest = command.split()
    for site, message in ([], "Choose one with --site"), (["--site", "7"], "no site '7'"):
        with pytest.raises(SystemExit, match="2"):
            main([name, str(personal.path), *rest, *site])
        assert message in capsys.readouterr().err


def test_prediction_takes_a_sites_name(payments):
    keys = {"site_column": "bank", "partition": "natural", "rho": 0.01, "rounds": 2}
    result = fal_flower.run("demo", engine="inline", dataset=payments, local_layers="head", **keys)
    north, again, south = (result.predict(payments, site=s) for s in ("North", 1, "south"))
    assert north.equals(again)
    assert not north.equals(south)


def test_a_run_extends_to_the_same_bytes(train):
    keys = STATEFUL | {"local_layers": "norms,head", "fraction": 0.67, "freeze": "0"}
    keys |= {"init": train(seed=1)}
    extended, whole = train(**keys, rounds=4, out=train(**keys)), train(**keys, rounds=4)
    assert (outcome(extended), stores(extended)) == (outcome(whole), stores(whole))


def test_local_layers_begin_with_the_weights_of_init(train):
    first = train(seed=1)
    folder = train(init=first, local_layers="head", lr=1e-30, model="auto")
    assert torch.equal(load_model(folder, site=0)[-1].weight, load_model(first)[-1].weight)


def test_a_new_run_can_begin_from_the_shared_layers(personal, train, capsys):
    folder = train(init=personal.path, lr=1e-30)
    assert "kept some layers at its sites" in capsys.readouterr().err
    assert torch.equal(load_model(folder)[0].weight, personal.load_model(site=0)[0].weight)


def test_a_sweep_pools_its_sites_audits(tiny):
    keys = tiny | {"local-layers": "head", "model": "mlp", "rho": 0.9, "lr": 0.3}
    result = fal_flower.sweep({"seeds": [0], "audit": True}, "study", engine="inline", **keys)
    audits = [json.loads(path.read_text()) for path in Path("study").rglob("audit.json")]
    right = sum(audit["clean_accuracy"] * audit["examples"] for audit in audits)
    assert sorted(audit["site"] for audit in audits) == ["0", "1", "2"]
    assert result.results["audited_clean_accuracy"].item() == pytest.approx(right / 60)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"local_layers": "norms", "model": "mlp"}, "norms matches no layer"),
        ({"local_layers": "haed"}, "haed matches no layer.*parts are 0, 1"),
        ({"local_layers": "0", "freeze": "0"}, "only frozen layers"),
        ({"local_layers": "head", "ema_decay": 0.5}, "never sees the local-layers"),
    ],
)
def test_what_cannot_work_is_refused_before_round_one(train, keys, reason):
    with pytest.raises(InputError, match=reason):
        train(**keys, out="out")
    assert not Path("out").exists()


def test_a_site_whose_own_model_predicts_one_class_is_named(digit_arrays, capsys):
    x, y = digit_arrays
    sites = {"ones": (x[y == 1][:30], y[y == 1][:30]), "blank": (0 * x[:30], 2 + np.arange(30) % 2)}
    keys = {key: value for key, value in TINY.items() if key != "clients"}
    keys |= {"model": "mlp", "local-epochs": 10, "lr": 0.1}
    fal_flower.run("demo", engine="inline", dataset=sites, local_layers="*", **keys)
    said = capsys.readouterr().err
    assert "the model of site blank predicts one class" in said
    assert "site ones predicts" not in said
