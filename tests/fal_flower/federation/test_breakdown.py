import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import RecordDict
from sklearn import metrics

import fal_flower
from clients.examples import Examples
from clients.scoring import DETAILED, EVALUATORS, Score, Scoring
from fal_flower.assembly.client import to_examples
from fal_flower.data.inputs import Encoded
from fal_flower.data.shards import make_shards
from fal_flower.federation.transport.counts import counting, read_counts, read_details
from fal_flower.runs.classification import auc, confusion_figures
from fal_flower.runs.manifest import read_manifest


def test_the_figures_by_site_and_class_are_the_models_own(trained):
    manifest, model = read_manifest(trained), fal_flower.load_model(trained)
    results = []
    for client, shard in enumerate(make_shards(manifest.config)):
        x, y = to_examples(shard.test, manifest)[:]
        right = (model(x).argmax(1) == y).numpy()
        results.append(pd.DataFrame({"site": client, "class": y.numpy(), "right": right}))
    results, last = pd.concat(results), pd.read_csv(trained / "metrics.csv").iloc[-1]
    for group, file, column, summary in (
        ("site", "sites.csv", "test_worst_site", np.min),
        ("class", "classes.csv", "test_balanced", np.mean),
    ):
        table = pd.read_csv(trained / file).query("split == 'test'")
        expected = results.groupby(group).right
        assert table.examples.tolist() == expected.size().tolist()
        assert table.clean_accuracy.tolist() == pytest.approx(expected.mean().tolist())
        assert table.robust_accuracy.sum() < table.clean_accuracy.sum()
        for kind in ("clean_accuracy", "robust_accuracy"):
            assert last[f"{column}_{kind}"] == pytest.approx(summary(table[kind]))


def sklearn_figures(y, logits):
    """For each class that has examples."""
    present, chances = np.unique(y), logits.double().softmax(1).numpy()
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        y, chances.argmax(1), labels=present, zero_division=0
    )
    areas = [metrics.roc_auc_score(y == k, chances[:, k]) for k in present]
    return {"auc": areas, "precision": precision, "recall": recall, "f1": f1}


def close(found, expected, name):
    """Two scores in one bin are a tie, so the AUC is not exact."""
    return found == pytest.approx(expected, abs=0.002 if name == "auc" else 1e-9)


def test_a_runs_auc_and_confusion_matrices_are_scikit_learns(trained):
    manifest, model = read_manifest(trained), fal_flower.load_model(trained)
    sites, classes, cells = (
        pd.read_csv(trained / f"{name}.csv").query("split == 'test'")
        for name in ("sites", "classes", "confusion")
    )
    held = [to_examples(shard.test, manifest)[:] for shard in make_shards(manifest.config)]
    for client, (x, y) in enumerate(held):
        logits, own = model(x).detach(), cells[cells.client == client]
        for name, expected in sklearn_figures(y.numpy(), logits).items():
            assert close(sites[name].iloc[client], np.mean(expected), name)
        matrix = metrics.confusion_matrix(own["class"], own.predicted, sample_weight=own.clean)
        assert (matrix == metrics.confusion_matrix(y, logits.argmax(1))).all()
    x, y = map(torch.cat, zip(*held, strict=True))
    pooled, last = sklearn_figures(y.numpy(), model(x).detach()), fal_flower.open_run(trained)
    for name, expected in pooled.items():
        assert close(classes[name].tolist(), list(expected), name)
    last = last.metrics.iloc[-1]
    assert close(last.test_auc, np.mean(pooled["auc"]), "auc")
    assert close(last.test_macro_f1, np.mean(pooled["f1"]), "f1")
    assert last.test_pooled_clean_accuracy == pytest.approx(
        (model(x).argmax(1) == y).numpy().mean()
    )
    right = cells[cells["class"] == cells.predicted].attacked.sum()
    assert last.test_pooled_robust_accuracy == pytest.approx(right / len(y))
    assert last.test_robust_auc < last.test_auc


def reply_for(logits, y, shift):
    """The attack lowers the true class's logit."""
    attacked = logits - shift * torch.nn.functional.one_hot(y, logits.shape[1])
    scoring = Scoring(None, Examples(torch.zeros(len(y), 1), y), None, None, len(y), None)
    scoring.clean, scoring.attacked = logits, attacked
    found = Score.of(
        {name: count(scoring).numpy() for name, count in (EVALUATORS | DETAILED).items()}
    )
    record = counting({"test": found}, Encoded(logits.numpy(), 0, 0))
    return RecordDict({"counts": record}), attacked


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("scale", [0.05, 1, 5])
def test_the_counts_give_scikit_learns_figures_for_timid_and_for_sure_models(classes, scale):
    y = torch.multinomial(0.4 ** torch.arange(classes), 2000, replacement=True)
    logits = scale * (torch.randn(2000, classes) + torch.nn.functional.one_hot(y))
    reply, attacked = reply_for(logits, y, scale / 2)
    details = read_details(reply, "test", read_counts(reply, "test", classes))
    for z, confusion, histograms in zip((logits, attacked), *details, strict=True):
        found = {"auc": auc(histograms), **confusion_figures(confusion)}
        for name, expected in sklearn_figures(y.numpy(), z).items():
            assert close(found[name].tolist(), list(expected), name)


@pytest.mark.parametrize("part", ["confusion", "histograms"])
@pytest.mark.parametrize("forged", [b"odd", "text", [0, 999], [10**9, 1], [0, -4]])
def test_counts_that_disagree_are_left_out(part, forged):
    reply, _ = reply_for(torch.randn(20, 2), torch.arange(20) % 2, 1)
    pairs = np.array(forged).tobytes() if isinstance(forged, list) else forged
    reply["counts"][f"test-{part}"] = pairs
    assert read_details(reply, "test", read_counts(reply, "test", 2)) is None


def test_best_by_names_the_column_that_chooses(train):
    keys, chosen = (
        {"validation_share": 0.3, "rounds": 5, "eval_every": 1, "model": "mlp", "lr": 0.5},
        set(),
    )
    for column, best in (("validation_robust_loss", "idxmin"), ("validation_auc", "idxmax")):
        folder = train(**keys, best_by=column)
        scores = pd.read_csv(folder / "metrics.csv", index_col="round")[column]
        assert read_manifest(folder).best_round == getattr(scores, best)()
        chosen.add(read_manifest(folder).best_round)
    assert len(chosen) == 2


def test_a_runs_page_shows_each_site_and_captions_everything(payments):
    rows = payments.assign(site=np.where(payments.index < 150, "<b>north</b>", "south"))
    keys = {"rho": 0.05, "rounds": 1, "partition": "natural"}
    path = fal_flower.run("demo", dataset=rows, engine="inline", **keys).path
    for page in (path / "report.html", fal_flower.report(path).path / "report.html"):
        text = page.read_text()
        assert "Site &lt;b&gt;north" in text
        assert "Site south" in text
        assert "fewer than 10 test examples at site south," in text
        assert "<b>" not in text
        assert text.count("<figcaption>") == text.count("<table>") + text.count("<img") > 5
