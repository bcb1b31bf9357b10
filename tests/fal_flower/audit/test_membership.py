import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, mannwhitneyu, norm
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import nn

import fal_flower
from clients.examples import Examples
from fal_flower.assembly.client import to_examples
from fal_flower.audit.attacks.target import Target
from fal_flower.audit.membership.confidence import LeastConfidence
from fal_flower.audit.membership.pairs import matched, sampled
from fal_flower.audit.membership.statistics import leakage
from fal_flower.cli.main import main
from fal_flower.data.shards import make_shards
from fal_flower.data.splitting import take_validation
from fal_flower.runs.manifest import read_manifest
from fal_flower.support.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:There are too few examples")

FIGURES = ("balanced_accuracy", "auc", "true_positive_rate")


def audit(folder, **options):
    return fal_flower.open_run(folder).audit(membership=True, **{"restarts": 1} | options)


def covers(estimate, truth):
    low, high = estimate.confidence_interval
    return low <= truth <= high


def test_the_figures_match_scikit_learn_and_scipy():
    rng = np.random.default_rng(0)
    scores = rng.normal([1, 0], size=(1000, 2))
    found, choosing, scoring = leakage(scores, rng), scores[1::2], scores[::2]
    truth = np.tile([1, 0], 500)
    best = max(choosing[:, 0], key=lambda t: ((choosing >= t).ravel() == truth).mean())
    accuracy = balanced_accuracy_score(truth, scoring.ravel() >= best)
    assert found.balanced_accuracy.value == pytest.approx(accuracy)
    exact = binomtest(round(1000 * accuracy), 1000).proportion_ci()
    assert found.balanced_accuracy.confidence_interval == pytest.approx(list(exact))
    assert found.auc.value == pytest.approx(mannwhitneyu(*scores.T).statistic / 1000**2)
    rates = (scoring > np.sort(choosing[:, 1])[-5]).mean(0)
    assert [found.true_positive_rate.value, found.false_positive_rate] == pytest.approx(rates)


@pytest.mark.parametrize("shift", [0, 2])
def test_the_intervals_cover_the_truth(shift):
    rng = np.random.default_rng(0)
    truths = norm.cdf(shift / 2), norm.cdf(shift / 2**0.5), norm.sf(norm.isf(0.01) - shift)
    trials = [leakage(rng.normal([shift, 0], size=(900, 2)), rng) for _ in range(100)]
    for name, truth in zip(FIGURES, truths, strict=True):
        assert sum(covers(getattr(each, name), truth) for each in trials) >= 92, name


def test_equal_scores_are_chance_and_few_examples_prove_little():
    rng = np.random.default_rng(0)
    tied = leakage(np.zeros((874, 2)), rng)
    assert all(map(covers, (getattr(tied, name) for name in FIGURES), (0.5, 0.5, 0.01)))
    assert tied.true_positive_rate.confidence_interval[1] < 0.1
    assert leakage(np.zeros((873, 2)), rng).true_positive_rate is None
    apart = leakage(np.array([[1.0, 0.0]] * 3), rng)
    assert apart.auc.value == 1
    assert covers(apart.auc, 0.5)


def test_the_attack_reaches_a_linear_models_least_confidence_in_the_free_columns():
    model = nn.Linear(3, 2).requires_grad_(False).eval()
    examples = Examples(0.25 + torch.rand(8, 3) / 2, torch.arange(8) % 2)
    confidence = LeastConfidence(Target(model, examples, "linf", [0, 2]), torch.Generator())
    clean = confidence.scores
    confidence.lower(0.1, restarts=1)
    loss = 0.1 * (model.weight[0] - model.weight[1])[[0, 2]].abs().sum().item()
    np.testing.assert_allclose(clean - confidence.scores, loss, atol=1e-6)


def noise(path, seed, shares=(0.5, 0.5)):
    """Random labels, which a model can only learn by heart. `shares` is of class 1, by split."""
    rng = np.random.default_rng(seed)
    x = np.uint8(255) * (rng.random((2, 1000, 16, 16)) < 0.1)
    y = (rng.random((2, 1000)) < np.array(shares)[:, None]).astype(int)
    np.savez(path, x_train=x[0], y_train=y[0], x_test=x[1], y_test=y[1])
    return str(path)


NOISE = {"model": "mlp", "clients": 1, "partition": "iid", "rho": 0.002, "rounds": 1}
NOISE |= {"attack_steps": 1, "eval_attack_steps": 1, "smoothing": "ssa", "engine": "inline"}


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overfitted")
    keys = {"dataset": noise(folder / "noise.npz", 0), "local_epochs": 40, "lr": 0.03}
    return fal_flower.run("demo", out=folder / "run", **NOISE | keys).path


def test_an_overfitted_model_leaks(overfitted):
    found, manifest = audit(overfitted, out="out"), read_manifest(overfitted)
    for each in (found.clean, found.attacked):
        assert each.balanced_accuracy.confidence_interval[0] > 0.55
        assert each.auc.confidence_interval[0] > 0.6
        assert each.true_positive_rate is not None
    pairs = matched(dict(enumerate(make_shards(manifest.config))), manifest.config)
    x, y = to_examples(pairs, manifest)[:]
    confidence = fal_flower.load_model(overfitted)(x).double().softmax(1)[range(len(y)), y]
    expected = roc_auc_score([1, 0] * found.members, confidence.detach())
    assert found.clean.auc.value == pytest.approx(expected, abs=1e-4)
    assert found.warnings == []


def test_a_model_that_never_saw_the_data_is_at_chance(overfitted):
    keys = {"dataset": noise("other.npz", 1), "local_epochs": 1}
    folder = fal_flower.run("demo", **NOISE | keys).path
    shutil.copy(overfitted / "model.safetensors", folder)
    found = audit(folder)
    for each in (found.clean, found.attacked):
        assert all(map(covers, (getattr(each, name) for name in FIGURES), (0.5, 0.5, 0.01)))


def test_a_shift_in_the_labels_is_not_leakage():
    keys = {"dataset": noise("shifted.npz", 2, (0.9, 0.1)), "local_epochs": 1, "lr": 0.003}
    result = fal_flower.run("demo", **NOISE | keys)
    last = result.metrics.iloc[-1]
    assert last.train_clean_accuracy - last.test_clean_accuracy > 0.7
    assert covers(audit(result.path).clean.auc, 0.5)


def test_pairs_share_a_site_and_a_class_and_leave_out_validation(train):
    config = read_manifest(train(validation_share=0.5)).config
    shards, roles = dict(enumerate(make_shards(config))), {}
    for client, shard in shards.items():
        parts = (*take_validation(shard, config, client), shard.test)
        for role, part in zip(("member", "validation", "test"), parts, strict=True):
            roles |= {
                x.tobytes(): (role, client, y)
                for x, y in zip(part.inputs, part.labels, strict=True)
            }
    pairs = matched(shards, config)
    for chosen in (pairs, pairs[sampled(len(pairs), 21, 0)]):
        found = [roles[x.tobytes()] for x in chosen.inputs]
        assert len({x.tobytes() for x in chosen.inputs}) == len(found) >= 20
        for member, other in zip(found[::2], found[1::2], strict=True):
            assert (member[0], other[0], member[1:]) == ("member", "test", other[1:])


def test_the_command_writes_beside_the_audit_and_says_what_it_cannot_show(train, capsys):
    folder = train()
    (folder / "audit.json").write_text("kept")
    manifest = json.loads((folder / "run.json").read_text())
    assert "guarantee" not in " ".join(audit(folder, out="plain").warnings)
    stated = {"unit": "site", "epsilon": 3, "delta": 1e-5, "noise": 1, "clip": 1, "holds": True}
    stated |= {"sites": [], "not_covered": []}
    private = manifest | {"privacy": stated}
    (folder / "run.json").write_text(json.dumps(private))
    with pytest.raises(SystemExit, match="0"):
        main(["audit", str(folder), "--membership"])
    printed = " ".join(capsys.readouterr().out.split())
    for words in ("Attacked at L∞", "weak attack", "too few examples", "does not cover them"):
        assert words in printed
    assert (folder / "audit.json").read_text() == "kept"
    assert (folder / "membership-roc.png").exists()
    written = json.loads((folder / "membership.json").read_text())
    assert set(written["clean"]) == {*FIGURES, "false_positive_rate"}
    assert [name for name, value in written.items() if isinstance(value, list)] == ["warnings"]


def test_other_settings_go_to_a_folder_of_their_own(train):
    folder = train(ema_decay=0.5)
    found = audit(folder, rho=0, weights="averaged", examples=20)
    assert (found.attacked, found.members) == (None, 10)
    (path,) = folder.rglob("membership.json")
    assert path.parent == folder / "audits/linf-0_averaged_20-examples_1-restarts"


def test_a_table_with_local_layers_is_audited_site_by_site(payments):
    payments.to_csv("all.csv", index=False)
    payments[payments.bank == "north"].to_csv("north.csv", index=False)
    keys = {"site_column": "bank", "partition": "natural", "rho": 0.01, "rounds": 1}
    keys |= {"local_layers": "head", "fixed_columns": "age", "dataset": "all.csv"}
    folder = fal_flower.run("demo", engine="inline", **keys).path
    found = audit(folder, site="north")
    assert found.members == round((payments.bank == "north").sum() / 5)
    Path("all.csv").unlink()
    alone = audit(folder, site="north", data="north.csv")
    assert (alone.clean, alone.attacked) == (found.clean, found.attacked)
    with pytest.raises(InputError, match="data of site north, not of site south"):
        audit(folder, site="south", data="north.csv")
    with pytest.raises(InputError, match="Choose one with --site"):
        audit(folder)


def test_a_real_sites_folder_finds_its_own_data(payments):
    payments[payments.bank == "north"].to_csv("north.csv", index=False)
    keys = {"site_column": "bank", "partition": "natural", "rho": 0.01, "rounds": 1}
    folder = fal_flower.run("demo", engine="inline", dataset=payments, **keys).path
    manifest = read_manifest(folder)
    manifest.own_site, manifest.fingerprints = 1, ["", manifest.fingerprints[1], ""]
    manifest.keys["dataset"] = "north.csv"
    manifest.write(folder)
    found = audit(folder, restarts=3)
    assert (found.site, found.variant) == ("north", "")
    assert audit(folder, restarts=3, data="north.csv").attacked == found.attacked


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"data": "other.npz"}, "does not match this run's data fingerprints"),
        ({"data": "missing.npz"}, "missing.npz"),
        ({"quick": True}, "leave out --quick"),
        ({"split": "validation"}, "leave out --split"),
        ({"examples": 3}, "4 examples or more"),
    ],
)
def test_what_cannot_work_is_refused(overfitted, options, reason):
    noise("other.npz", 1)
    with pytest.raises(InputError, match=reason):
        audit(overfitted, **options)
