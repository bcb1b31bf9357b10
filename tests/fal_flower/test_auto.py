from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fal_flower
from fal_flower import auto
from fal_flower.assembly.model_checks import build_checked_model
from fal_flower.config.parse import load, read_toml, split_words
from fal_flower.config.schema import Config
from fal_flower.data.shards import make_shards
from fal_flower.federation.server.collapse import Sites, likely_cause
from fal_flower.runs.manifest import read_manifest
from fal_flower.studies.plan import plan_study
from tests.helpers import cli, outcome


@pytest.fixture
def chosen(tmp_path):
    """Return what `auto` makes of 240 examples, or of other arrays, under the keys in `line`."""

    def choose(line="", shape=(8, 8), **arrays):
        x = np.random.default_rng(0).integers(0, 256, (240, *shape), np.uint8)
        np.savez(tmp_path / "data.npz", **{"x": x, "y": np.arange(240) % 3} | arrays)
        keys = split_words(f"dataset={tmp_path}/data.npz rho=0.05 {line}".split())[1]
        if "privacy" in keys:
            keys["classes"] = "0,1,2"
        return auto.configure("Auto", keys)

    return choose


def test_a_run_says_what_it_chose_and_is_then_like_any_other(payments, capsys):
    payments.assign(site=np.where(payments.index < 150, "north", "south")).to_csv(
        "p.csv", index=False
    )
    keys = {"dataset": "p.csv", "rho": 0.05, "rounds": 12, "engine": "inline"}
    result = fal_flower.run("auto", **keys)
    said = capsys.readouterr().err
    assert "partition=natural\n      The data names its own 2 sites." in said
    assert "strategy=fedavg\n      Sites have 40 to 120 examples" in said
    assert "no effect" not in said
    assert result.metrics.test_balanced_robust_accuracy.iloc[-1] > 0.75
    assert fal_flower.run("auto", **keys).path == result.path
    again = fal_flower.run(result.path / "config.toml", engine="inline", out="again")
    assert outcome(again.path) == outcome(result.path)


def test_the_loss_and_the_weighting_follow_the_facts(chosen):
    def picked(*arguments, **arrays):
        config = chosen(*arguments, **arrays).config
        return config.objective, config.strategy, config.partition

    rows = np.arange(240)
    assert picked("partition=iid clients=2") == ("ce", "vfal", "iid")
    assert picked("clients=3") == ("balanced", "vfal", "skew")
    assert picked("partition=iid clients=2", y=rows < 30) == ("balanced", "vfal", "iid")
    assert picked(site=rows < 60) == ("ce", "fedavg", "natural")
    assert picked("clients=2", site=rows < 60)[2] == "natural"
    assert picked("clients=3", site=rows < 60)[2] == "skew"


def test_a_wide_table_gets_a_network_and_a_rate_that_do_not_diverge(payments, tmp_path):
    def picked(columns):
        pd.concat([payments, pd.DataFrame(columns)], axis=1).to_csv("t.csv", index=False)
        config = auto.configure("auto", {"dataset": "t.csv", "rho": 0.1}).config
        return config.model, config.lr

    assert picked({}) == ("shallow-mlp", 0.1)
    assert picked({c: [f"town {n % 50}" for n in range(200)] for c in "abc"}) == ("mlp", 0.1)
    assert picked({f"gene {n}": np.sin(np.arange(n, n + 200)) for n in range(633)})[1] == 0.05


def test_muon_gets_the_rate_of_sgd(chosen):
    rates = [chosen(f"optimizer={name}").config.lr for name in ("sgd", "muon", "adam")]
    assert rates == [0.3, 0.3, 0.001]


def test_a_file_for_each_site_needs_no_key(payments, tmp_path):
    for name, rows in (("a", payments[:100]), ("b", payments[100:])):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    assert auto.configure("auto", {"dataset": tmp_path, "rho": 0.1}).config.partition == "natural"


@pytest.mark.parametrize(
    "line",
    [
        "lr=0.5 rounds=3 batch-size=7 objective=trades strategy=sfal",
        "local-epochs=2 optimizer=adam model=resnet18 attack-steps=3 gamma=2",
        "aggregator=median norm=l2 rho=1",
        "rho=0",
        "rho=0.3 smoothing=opsa",
        "objective=ibp",
        "objective=ibp rounds=3 privacy=example dp-noise=1",
        "attack=gaussian norm=l2 rho=0.25",
        "secure-aggregation=true correction=scaffold",
        "privacy=example dp-epsilon=3",
        "privacy=example dp-noise=1 local-epochs=1",
        "privacy=site dp-noise=1",
    ],
)
def test_the_users_keys_win_and_the_rest_fit_them(chosen, line):
    config, warnings, choices = chosen(line)
    own = split_words(line.split())[1]
    typed = load(None, config.flat() | own).flat()
    assert config.flat() == typed
    assert warnings == []
    assert not [key for key in own for said in choices if f" {key}=" in said.split("\n")[0]]
    assert ("local-epochs" in own) == (not config.local_steps)


@pytest.mark.parametrize("line", ["", "privacy=example dp-noise=1"])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [("image", (4, 4)), ("image", (3, 16, 16)), ("signal", (2, 40)), ("volume", (1, 4, 8, 8))],
)
def test_every_kind_of_input_gets_a_network_that_takes_it(chosen, kind, shape, line):
    ends = "value-range=0,255" * (kind != "image")
    config = chosen(f"input-kind={kind} {ends} {line}", shape).config
    model = build_checked_model(config, (1, 4, 4) if shape == (4, 4) else shape, 3)
    assert ("BatchNorm" in repr(model)) == (not line and shape != (4, 4))


def test_the_test_data_changes_no_choice(chosen):
    x = np.zeros((900, 8, 8), np.uint8)
    few, many = ({"x_test": x[:n], "y_test": np.arange(n) % k} for n, k in ((30, 3), (900, 7)))
    assert chosen("partition=iid", **few) == chosen("partition=iid", **many)


@pytest.mark.parametrize("unit", ["example", "site"])
def test_under_privacy_only_public_facts_count(chosen, unit):
    rows, line = np.arange(240), f"privacy={unit} dp-noise=1"
    arrays = {"site": rows % 2, "x_test": np.zeros((8, 8, 8), np.uint8)}
    arrays |= {"y_test": rows[:8] % 3, "site_test": rows[:8] % 2}
    other = {"y": rows < 9} | ({"site": (rows < 20).astype(int)} if unit == "site" else {})
    assert chosen(line, **arrays) == chosen(line, **arrays | other)
    assert chosen(**arrays) != chosen(**arrays | other)


def test_an_init_brings_its_network_and_the_fine_tuning_recipe(chosen, trained):
    config, first = chosen(f"init={trained}").config, read_manifest(trained).config
    assert (config.model, config.width) == (first.network, first.width)
    published = chosen("init=pretrained", (3, 32, 32)).config
    assert (published.model, published.upsample) == ("timm:resnet18.a1_in1k", 2)
    for tuned in (config, published):
        assert (tuned.optimizer, tuned.attack_steps, tuned.rho_delay) == ("adam", 2, 1)


def test_a_study_may_be_based_on_it(tmp_path):
    entries = {"base": "auto", "vary": {"lr": [0.5]}}
    (config,) = plan_study(tmp_path / "study", {}, tmp_path, entries).configs.values()
    assert (config.lr, config.model) == (0.5, "laptop-cnn")


def test_it_is_the_default_for_the_users_own_data_alone(payments):
    payments.assign(site=payments.index % 4).to_csv("p.csv", index=False)
    keys = {"dataset": "p.csv", "rho": 0.1}
    assert auto.configure(None, keys) == auto.configure("auto", keys)
    assert auto.configure("demo", keys).config.flat() == load(None, keys).flat()
    for built_in in ({}, {"dataset": "CIFAR-10", "rho": 0.1}):
        assert auto.configure(None, built_in) == (load(None, built_in), [], [])
    assert cli("deploy", "dataset=p.csv", "rho=0.1", "--host", "127.0.0.1").returncode == 0
    deployed = read_toml(Path("federation/operator/app/pyproject.toml"))["tool"]["flwr"]["app"]
    assert (deployed["config"]["clients"], deployed["config"]["model"]) == (4, "shallow-mlp")


def test_few_rounds_are_a_short_run(chosen, trained):
    assert chosen("rounds=2 clients=1").config.local_steps == 3
    assert chosen(f"rounds=2 init={trained}").config.local_steps == 3


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("alpha=0.3", "strategy", "sfal"),
        ("shared-attack=true", "smoothing", "rsa"),
        ("smoothing=opsa", "model", "shallow-cnn"),
    ],
)
def test_a_key_keeps_its_effect(chosen, line, key, value):
    assert chosen(line).config.value(key) == value


@pytest.mark.parametrize("private", [{}, {"privacy": "example", "dp_noise": 1, "classes": "0,1"}])
@pytest.mark.parametrize("shape", [(1,), (8, 8)])
def test_local_norms_get_a_network_that_has_norms(private, shape):
    x = np.random.default_rng(0).random((66, *shape))
    keys = {"dataset": (x, np.arange(66) % 2), "rho": 0.1, "clients": 2, "rounds": 2} | private
    if private and len(shape) == 1:
        keys["column_ranges"] = {"0": [0, 1]}
    assert read_manifest(fal_flower.run(local_layers="norms", engine="inline", **keys).path).local


@pytest.mark.parametrize(
    "varied",
    [
        {"rho": [0, 0.05, 0.2]},
        {"clients": [2, 8]},
        {"rounds": [2, 90]},
        {"gamma": [0.1, 1]},
        {"local-epochs": [1, 2]},
        {"secure-aggregation": [False, True]},
    ],
)
def test_a_sweep_chooses_once(chosen, tmp_path, varied):
    entries = {"keys": {"dataset": chosen().config.dataset, "rho": 0.1}, "seeds": [0, 1]}
    study = plan_study(tmp_path / "study", {}, tmp_path, entries | {"vary": varied})
    keys = pd.DataFrame(config.flat() for config in study.configs.values())
    assert set(keys.columns[keys.nunique() > 1]) == {"seed", "out", *varied}
    assert (set(keys.model), study.warnings) == ({"laptop-cnn"}, [])
    assert "none" not in set(keys.attack)


def test_a_sweep_keeps_the_sites_of_one_arm_and_pools_those_of_another(payments, tmp_path):
    Path("sites").mkdir()
    for site in range(2):
        payments[site::2].to_csv(f"sites/{site}.csv", index=False)
    keys = {"dataset": "sites", "rho": 0.1}
    entries = {"keys": keys, "arms": {"federated": {}, "pooled": {"clients": 1}}}
    study = plan_study(tmp_path / "study", {}, tmp_path, entries)
    assert [len(make_shards(config)) for config in study.configs.values()] == [2, 1]
    assert len(make_shards(auto.configure(None, keys | {"clients": 1}).config)) == 1


def test_an_opsa_arm_keeps_its_network(chosen, tmp_path):
    entries = {"keys": {"dataset": chosen().config.dataset, "rho": 0.1}}
    entries["grid"] = {"smoothing": ["opsa", "ssa"]}
    configs = plan_study(tmp_path / "study", {}, tmp_path, entries).configs.values()
    assert [config.network for config in configs] == ["shallow-cnn", "laptop-cnn"]


@pytest.mark.parametrize(
    ("keys", "facts", "fix"),
    [
        ({}, {"loss": 80}, "diverged: lower lr"),
        ({"privacy": "site", "dp-noise": 9, "strategy": "vfal"}, {}, "raise batch-size"),
        ({}, {"common": 9000}, "class well has 90% of the examples: set objective=balanced"),
        ({"local-steps": 2}, {}, "about 20 steps. If it lasts, raise rounds"),
        (
            {"local-epochs": 1, "batch-size": 128, "eval-train-size": 200},
            {"examples": 300},
            "about 30 steps",
        ),
        ({}, {"skew": 0.8}, "different classes: set objective=balanced"),
        ({"rho": 0.3, "objective": "balanced"}, {"skew": 0.8, "common": 9000}, "rho-warmup"),
        ({"objective": "ibp"}, {"skew": 0.8}, "set balanced-softmax=true"),
        ({"objective": "ibp"}, {}, "interval bounds are too loose"),
        ({}, {}, "lower lr, or else rho"),
    ],
)
def test_a_collapse_comes_with_its_likely_cause(keys, facts, fix):
    classes = [
        {"split": "train", "class": name, "examples": size, "clean_accuracy": recall}
        for name, size, recall in (("ill", 1000, 0), ("well", facts.get("common", 1000), 1))
    ]
    sites = Sites(facts.get("examples", 1000), facts.get("skew", 0))
    cause = likely_cause(Config(**keys), sites, 10, classes, facts.get("loss", 0.7))
    assert fix in cause


def test_training_for_a_certificate_learns_images():
    keys = {"dataset": "digits", "clients": 2, "partition": "iid", "rounds": 80, "test-size": 100}
    run = fal_flower.run("auto", objective="ibp", rho=0.05, engine="inline", **keys)
    assert run.certify(quick=True).certified_accuracy > 0.5
