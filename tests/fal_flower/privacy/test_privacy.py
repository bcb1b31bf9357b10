"""Private runs in a simulation: what they state, what they refuse, and what they compute."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fal_flower
from clients.examples import Examples
from clients.private.streams import SecretStreams
from clients.private.training import Sampler
from fal_flower import InputError
from fal_flower.assembly.model import build_model
from fal_flower.cli.main import main
from fal_flower.config.parse import load, split_words
from fal_flower.data.columns import with_used_categories
from fal_flower.data.holding_out import lots
from fal_flower.data.shards import make_shards, site_shard
from fal_flower.privacy.accounting import Charge, epsilon
from fal_flower.runs.checkpoint import read_checkpoint
from fal_flower.runs.ledger import read_ledger
from fal_flower.runs.stores import simulated_store
from fal_flower.theory.bounds import setting_of_run
from tests.helpers import DIGITS, TINY, outcome, rows, words

EXAMPLE = {"model": "mlp", "privacy": "example", "dp-noise": 2, "batch-size": 10} | DIGITS
SITE = {"model": "mlp", "privacy": "site", "dp-noise": 1, "strategy": "vfal"} | DIGITS
TABLE = EXAMPLE | {"classes": "fine,fraud"}
RANGES = {"amount": [0, 9000], "age": [0, 120], "hour": [0, 24]}
RANGES |= {"bank": ["north", "south", "east", "west"], "online": ["False", "True"]}


def guarantee(folder):
    return json.loads((folder / "run.json").read_text())["privacy"]


def weights(folder):
    return torch.cat(
        [w.flatten() for _, w in sorted(load_file(folder / "model.safetensors").items())]
    )


@pytest.mark.parametrize(
    ("line", "figures"),
    [
        ("smoothing=ssa strategy=vfal", 0),
        ("smoothing=rsa strategy=sfal noise-samples=2", 1),
        ("smoothing=opsa model=two-layer strategy=fedavg objective=trades", 0),
        ("objective=balanced strategy=vfal correction=scaffold", 0),
        ("proximal-mu=0.1 strategy=drift local-layers=head", 2),
        ("strategy=sfal secure-aggregation=true", 1),
    ],
)
def test_the_stated_epsilon_is_that_of_all_that_the_sites_did(
    train, digit_arrays, monkeypatch, line, figures
):
    """A site of 40 examples takes four steps a round. Each use of the data samples it afresh."""
    x, y = digit_arrays
    tested = {"x_test": x[120:180], "y_test": y[120:180], "site_test": np.arange(60) % 3}
    np.savez("even.npz", x_train=x[:120], y_train=y[:120], site_train=np.arange(120) % 3, **tested)
    draws, poisson = [], SecretStreams.poisson

    def noted(streams, purpose, count, rate):
        draws.append((count, rate))
        return poisson(streams, purpose, count, rate)

    monkeypatch.setattr(SecretStreams, "poisson", noted)
    folder = train(
        **EXAMPLE | split_words(line.split())[1],
        eval_every=1,
        dataset="even.npz",
        partition="natural",
    )
    assert draws == [(40, 0.25)] * (3 * 2 * (4 + figures))
    counts = Charge(20, 1, int("balanced" in line))
    spent = [epsilon([Charge(2, 0.25, t * (4 + figures)), counts], 1e-5) for t in (1, 2)]
    table = rows(folder, "metrics.csv")
    assert [float(row["dp_epsilon"]) for row in table] == pytest.approx(spent)
    assert guarantee(folder)["epsilon"] == spent[-1]
    assert epsilon(read_ledger(simulated_store(folder, 0)).charges, 1e-5) == spent[-1]
    assert all(math.isnan(float(table[-1][name] or "nan")) for name in table[-1] if "train" in name)
    assert {row["split"] for row in rows(folder, "sites.csv")} == {"test"}


def test_a_budget_gives_each_site_its_own_noise(digit_arrays, capsys):
    x, y = digit_arrays
    sites = {"large": (x[:100], y[:100]), "small": (x[100:125], y[100:125])}
    keys = {k: v for k, v in (TINY | EXAMPLE).items() if k not in ("clients", "dp-noise")}
    found = guarantee(
        fal_flower.run("demo", engine="inline", dataset=sites, dp_epsilon=3, **keys).path
    )
    large, small = found["sites"]
    assert large["noise"] < small["noise"]
    assert 2.9 < large["epsilon"] <= 3
    assert 2.9 < small["epsilon"] <= 3
    assert found["holds"]
    assert 4 < found["changed_epsilon"] < 7
    assert "how many people" in found["not_covered"][0]


def test_a_dry_run_shows_each_sites_noise_and_epsilon(tiny, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "demo", *words(tiny | EXAMPLE), "--dry-run"])
    size = len(make_shards(load(None, tiny | EXAMPLE))[2].train)
    steps = 2 * math.ceil(size / 10)
    spent = math.ceil(100 * epsilon([Charge(2, 10 / size, steps + 2)], 1e-5)) / 100
    said = capsys.readouterr().out
    assert re.search(r"ε = \d\.\d\d .* and \d+\.\d\d if one is changed", " ".join(said.split()))
    shown = [line.split() for line in said.splitlines()]
    assert ["2", "2", str(steps), f"{10 / size:.3g}", "2", f"{spent:.2f}"] in shown


@pytest.mark.parametrize("keys", [EXAMPLE, SITE])
def test_the_noise_is_secret_unless_a_seed_voids_the_guarantee(train, capsys, keys):
    assert not torch.equal(weights(train(**keys)), weights(train(**keys)))
    seeded = train(**keys, dp_seed=0)
    assert outcome(seeded) == outcome(train(**keys, dp_seed=0))
    assert not guarantee(seeded)["holds"]
    assert "this run gives no privacy" in capsys.readouterr().err


def test_extending_a_run_never_passes_its_budget_in_silence(train, capsys):
    keys = EXAMPLE | {"dp-seed": 0}
    train(**keys, out="noise")
    longer = train(**keys, out="noise", rounds=4)
    assert "Extending this run raises its ε" in capsys.readouterr().err
    assert outcome(longer) == outcome(whole := train(**keys, rounds=4))
    assert guarantee(longer) == guarantee(whole)
    keys = EXAMPLE | {"dp-noise": 0, "dp-epsilon": 4}
    train(**keys, out="budget")
    with pytest.raises(InputError, match="the noise for dp-epsilon=4"):
        train(**keys, out="budget", rounds=4)


@pytest.mark.parametrize(
    ("keys", "change", "fix"),
    [
        (EXAMPLE, "model=small-cnn", "normalization=group"),
        (EXAMPLE, "smoothing=awp", "use smoothing=ssa or rsa"),
        (EXAMPLE, "adversarial-penalty=1", "set it to 0"),
        (EXAMPLE, "precision=bf16", "set precision=fp32"),
        (EXAMPLE, "dp-epsilon=1", "exactly one of"),
        (EXAMPLE, "dp-clip=1e-32", "dp-clip.*0.0001"),
        (EXAMPLE, "dp-noise=1e-154", "dp-noise must be from"),
        (EXAMPLE, "dp-delta=0.01", "one example of the 120 .* such as 0.0001"),
        (SITE, "dp-delta=0.34", "one site of the 3 "),
        (EXAMPLE, "dp-noise=0", "exactly one of"),
        (EXAMPLE, "privacy=none", "add privacy=example"),
        (EXAMPLE, "epsilon=1", "rho.*dp-epsilon"),
        (SITE, "model=small-cnn", "normalization=group"),
        (SITE, "strategy=sfal", "set strategy=vfal"),
        (SITE, "aggregator=median", "set aggregator=mean"),
        (SITE, "correction=scaffold", "set correction=none"),
        (SITE, "validation-share=0.2", "set validation-share=0"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(train, tmp_path, keys, change, fix):
    with pytest.raises(InputError, match=fix):
        train(**keys | split_words(change.split())[1], out="out")
    assert not (tmp_path / "out").exists()


def test_a_tables_encoding_comes_from_declared_ranges_alone(train, payments):
    for keys in (TABLE, SITE):
        with pytest.raises(InputError, match=r'classes="fine,fraud"\s+column-ranges=.{"amount": '):
            train(**keys | {"classes": ""}, dataset=payments)
    changed = payments.assign(amount=payments.amount * 3, bank="north")
    changed.loc[3, "age"] = None
    inputs = [
        json.loads((train(**TABLE, dataset=table, column_ranges=RANGES) / "run.json").read_text())
        for table in (payments, changed)
    ]
    assert inputs[0]["input"] == inputs[1]["input"]
    assert inputs[0]["input"]["columns"][0]["high"] == 9000


def test_declared_categories_match_in_any_letter_case(train, payments):
    keys = TABLE | {"dataset": payments, "dp-seed": 0}
    shouted = {"BANK" if name == "bank" else name: given for name, given in RANGES.items()}
    shouted["BANK"] = ["North", "SOUTH", "east", "west"]
    plain, other = (train(**keys, column_ranges=each) for each in (RANGES, shouted))
    assert torch.equal(weights(plain), weights(other))


@pytest.mark.parametrize(
    ("kind", "step", "pixel_max", "odd"),
    [("f4", 1, 255, 100.5), ("f8", 1 / 255, 0, 0.5), ("u2", 257, 65535, 100)],
)
@pytest.mark.parametrize("size", [0, 6])
def test_one_training_image_changes_no_test_image(kind, step, pixel_max, odd, size):
    """All but that image are exactly bytes, which a run without privacy would notice."""
    x = (np.random.default_rng(0).integers(0, 256, (50, 8, 8)) * step).astype(kind)
    y = np.arange(50) % 2
    config = load(None, EXAMPLE | {"pixel-max": pixel_max, "image-size": size})

    def held_out(name, images):
        np.savez(name, x=images, y=y)
        return site_shard(name, config).test_fingerprint

    before, unchanged = held_out("before.npz", x), 0
    for row in range(5):  # an image may itself enter or leave the test set
        changed = x.copy()
        changed[row, 0, 0] = odd
        unchanged += held_out(f"{row}.npz", changed) == before
    assert unchanged >= 2


def test_what_is_held_out_does_not_depend_on_the_training_examples(payments):
    """Not on their order, their classes, or the categories that they bring."""

    def split(table):
        table.to_csv("table.csv", index=False)
        return site_shard("table.csv", load(None, TABLE | {"column-ranges": RANGES}))

    before = split(payments)
    trained = payments.amount.astype("float32").isin(before.train.inputs[:, 0])
    after = split(payments.drop(payments[trained].index[:2]).sort_values("label"))
    assert sorted(after.test.inputs[:, 0]) == sorted(before.test.inputs[:, 0])
    assert 30 < len(after.test) < 50
    fewer = before.test[np.flatnonzero(before.test.inputs[:, 3] == 2)]
    recoded = fewer.as_columns(with_used_categories([fewer.inputs], fewer.columns))
    assert lots(fewer, "").tolist() == lots(recoded, "").tolist()


def test_a_private_run_can_be_audited_and_reported(train):
    folder = train(**EXAMPLE, validation_share=0.2)
    for command in ("audit --quick", "audit --membership", "report"):
        with pytest.raises(SystemExit, match="0"):
            main([*command.split(), str(folder)])
    assert json.loads((folder / "audit.json").read_text())["examples"] == 60
    with pytest.raises(InputError, match="withholds"):
        setting_of_run(folder)


def start(tiny, keys):
    model = build_model(load(None, tiny | keys), (1, 8, 8), 10)
    return torch.cat([w.flatten() for _, w in sorted(model.state_dict().items())])


def test_site_privacy_clips_each_update_and_divides_by_the_expected_count(train, tiny):
    keys = SITE | {"dp-noise": 1e-4, "dp-clip": 0.01, "rounds": 1, "lr": 1}
    alone = weights(train(**keys, clients=1)) - start(tiny, keys)
    assert alone.norm().item() == pytest.approx(0.01, rel=0.01)
    halves = (train(**keys, clients=1, fraction=0.5, dp_seed=seed) for seed in (3, 4))
    norms = {round((weights(folder) - start(tiny, keys)).norm().item(), 3) for folder in halves}
    assert norms == {0, 0.02}


def test_site_privacy_adds_the_stated_noise_and_hides_who_took_part(train, tiny, capsys):
    keys = SITE | {"dp-noise": 0.5, "dp-clip": 0.2, "fraction": 0.5, "lr": 1e-9, "clients": 4}
    folder = train(**keys, rounds=9, eval_every=9, dp_seed=0)
    moved = weights(folder) - start(tiny, keys)
    assert moved.std().item() == pytest.approx(np.sqrt(9) * 0.5 * 0.2 / 2, rel=0.05)
    assert guarantee(folder)["epsilon"] == epsilon([Charge(0.5, 0.5, 9)], 1e-5)
    assert {row["status"] for row in rows(folder, "clients.csv")} == {"withheld"}
    said = capsys.readouterr().err
    assert "trusts the server" in said
    assert "too large to mean much" in said


def test_ray_gives_the_same_model_and_ledgers(train, tiny):
    keys = EXAMPLE | {"dp-seed": 0, "objective": "balanced", "correction": "scaffold"}
    inline, on_ray = train(**keys), fal_flower.run("demo", engine="ray", **tiny | keys).path
    assert outcome(on_ray) == outcome(inline)
    charges = [read_ledger(simulated_store(folder, 2)).charges for folder in (inline, on_ray)]
    assert charges[0] == charges[1] != []


def test_scores_get_noise_and_are_charged_to_the_held_out_examples(train):
    keys = EXAMPLE | {"dp-noise": 0, "dp-epsilon": 1, "dp-seed": 0, "eval-every": 1}
    noised, exact = train(**keys), train(**keys, exact_scores=True)
    assert torch.equal(weights(noised), weights(exact))
    assert rows(noised, "classes.csv") != rows(exact, "classes.csv")
    sizes = [[row["examples"] for row in rows(run, "sites.csv")] for run in (noised, exact)]
    assert sizes[0] == sizes[1]
    (account,) = read_ledger(simulated_store(noised, 0)).runs.values()
    assert [list(charge) for charge in account.score_charges] == guarantee(noised)["held_out"]
    assert 0.85 < epsilon(account.score_charges, 1e-5) <= 1
    assert "scores are exact" in str(guarantee(train(**EXAMPLE, exact_scores=True)))
    assert "scores are exact" not in str(guarantee(train(**EXAMPLE)))
    assert [rows(run, "metrics.csv")[-1]["test_auc"] == "nan" for run in (noised, exact)] == [1, 0]


def test_a_person_is_the_unit(train, payments):
    visits = payments.assign(patient_id=payments.index // 5)
    folder = train(**TABLE, dataset=visits, column_ranges=RANGES, clients=1)
    (site,), (tested,) = guarantee(folder)["sites"], rows(folder, "sites.csv")
    people = 40 - int(tested["examples"])
    assert (guarantee(folder)["unit"], site["workload"][0]) == ("person", 10 / people)
    assert rows(folder, "clients.csv")[0]["examples"] == str(people)


def test_a_step_draws_any_one_example_of_a_person():
    examples = Examples(torch.zeros(6, 1), torch.arange(6))
    people = torch.tensor([0, 1, 0, 2, 0, 1])
    sampler = Sampler(examples, 3, SecretStreams(secret=bytes(32)), people)
    drawn = torch.stack([sampler.draw("").y for _ in range(600)])
    assert (people[drawn] == torch.arange(3)).all()
    shares = drawn.flatten().bincount() / 600
    assert shares.tolist() == pytest.approx([1 / 3, 1 / 2, 1 / 3, 1, 1 / 3, 1 / 2], abs=0.06)


def test_nobody_is_both_trained_on_and_scored(payments):
    split = np.where(payments.index < 152, "train", "test")
    payments.assign(patient_id=payments.index // 5, split=split).to_csv("t.csv", index=False)
    shard = site_shard("t.csv", load(None, TABLE | {"column-ranges": RANGES}))
    assert (len(shard.train), len(shard.test)) == (152, 45)


def test_a_run_records_no_hash_of_its_data_and_still_notices_a_change(train, payments):
    keys = TABLE | {"column-ranges": RANGES}
    first, again = (train(**keys, dataset=payments) for _ in range(2))
    assert read_checkpoint(first).run != read_checkpoint(again).run
    assert 'dataset = "<python>:data1"' in (first / "config.toml").read_text()
    train(**keys, dataset=payments, out=first)
    parts = {"train": payments[:150], "test": payments[150:]}
    folder = train(**keys, dataset=parts, clients=1)
    parts["train"] = parts["train"].assign(age=20)
    with pytest.raises(InputError, match="differs from the data"):
        train(**keys, dataset=parts, clients=1, out=folder)


def test_site_privacy_tells_no_site_of_the_others_classes(train):
    folder = train(**SITE, objective="balanced")
    assert json.loads((folder / "run.json").read_text())["logit_offsets"] == {}


def test_a_sample_is_refused_unless_the_data_is_built_in(train):
    with pytest.raises(InputError, match="drop train-size"):
        train(**EXAMPLE, train_size=60)
    shards = make_shards(load(None, EXAMPLE | {"train-size": 400, "classes": ""}))
    assert 340 < sum(len(shard.train) for shard in shards) < 460


def test_a_number_is_read_as_it_would_be_alone():
    config = load(None, TABLE | {"column-ranges": {"dose": [0, 9000]}})
    Path("t.csv").write_text("dose;label\n" + "".join(f"{n},5;fine\n" for n in range(9)))
    assert site_shard("t.csv", config).train.cells[:, 0].min() % 1 == 0.5
    Path("t.csv").write_text(Path("t.csv").read_text() + "1,234;fraud\n")
    with pytest.raises(InputError, match="decimal points"):
        site_shard("t.csv", config)
