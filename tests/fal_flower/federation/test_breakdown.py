from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import RecordDict
from scipy.special import logsumexp
from sklearn import metrics

import fal_flower
from clients.examples import Examples
from clients.score_bins import Curves
from clients.scoring import DETAILED, EVALUATORS, Score, Scoring
from fal_flower.assembly.client import to_examples
from fal_flower.data.inputs import Encoded
from fal_flower.data.shards import make_shards
from fal_flower.federation.server.breakdown import break_down
from fal_flower.federation.site import recounting
from fal_flower.federation.transport.counts import (
    asking,
    counting,
    detailing,
    read_counts,
    read_details,
)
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
    z = logits.double().numpy()  # log-odds rank as probabilities do, and never round to a tie
    odds = [-logsumexp(np.delete(z, k, 1) - z[:, [k]], axis=1) for k in range(z.shape[1])]
    areas = [metrics.roc_auc_score(y == k, odds[k]) for k in present]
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


def reply_for(logits, y, shift, state=None):
    """The attack lowers the true class's logit."""
    attacked = logits - shift * torch.nn.functional.one_hot(y, logits.shape[1])
    scoring = Scoring(None, Examples(torch.zeros(len(y), 1), y), None, None, len(y), None)
    scoring.clean, scoring.attacked = logits, attacked
    found = {name: count(scoring).numpy() for name, count in (EVALUATORS | DETAILED).items()}
    curves = Curves.of(found["logits"], y.numpy())
    recounting.keep(RecordDict() if state is None else state, {"test": curves})
    record = counting({"test": Score.of(found)}, Encoded(logits.numpy(), 0, 0))
    record.update(detailing("test", found["confusion"], curves))
    return RecordDict({"counts": record}), attacked


class Evaluation:
    """Three sites, and the server's figures. `heard` has the answers to its further questions."""

    def __init__(self, logits, y, shift, change=lambda reply: reply):
        self.parts, self.heard = torch.arange(len(y)).chunk(3), []
        self.states = [RecordDict() for _ in self.parts]
        replies, attacked = zip(
            *(
                reply_for(logits[p], y[p], shift, s)
                for p, s in zip(self.parts, self.states, strict=True)
            ),
            strict=True,
        )
        self.attacked, names = torch.cat(attacked), list(map(str, range(logits.shape[1])))

        def exchange(_, contents):
            for client, content in contents:
                self.heard.append(change(recounting.recount(content, self.states[client])))
                yield client, self.heard[-1]

        data = SimpleNamespace(labels=names, class_names=names, sites="abc")
        (self.rows, _), self.failures = break_down(1, dict(enumerate(replies)), data, exchange)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("examples", [90, 2000])
@pytest.mark.parametrize(
    ("centre", "scale"),
    [
        (0, 0.05),
        (0, 1),
        (0, 5),
        (0, 1e-7),
        (-4, 0.02),
        (12, 1e-3),
        (1.3, 1e-6),
        (-300, 0.1),
        (2, 0),
    ],
)
def test_the_counts_give_scikit_learns_figures_however_the_scores_crowd(
    classes, examples, centre, scale
):
    y = torch.multinomial(0.4 ** torch.arange(classes), examples, replacement=True)
    y[:classes] = torch.arange(classes)
    logits = scale * (torch.randn(examples, classes) + torch.nn.functional.one_hot(y))
    logits[:, -1] += centre
    logits[::29] = torch.randn(classes) * torch.rand(len(y[::29]), 1)  # far from the crowd
    found = Evaluation(logits, y, scale / 2)
    assert not found.failures
    for prefix, z in (("", logits), ("robust_", found.attacked)):
        for name, expected in sklearn_figures(y.numpy(), z).items():
            pooled = [row[prefix + name] for row in found.rows["classes.csv"]]
            assert close(pooled, list(expected), name)
        for row, part in zip(found.rows["sites.csv"], found.parts, strict=True):
            assert close(
                row[prefix + "auc"],
                np.mean(sklearn_figures(y[part].numpy(), z[part])["auc"]),
                "auc",
            )


def crowded(examples):
    y = torch.arange(examples) % 2
    return torch.tensor([4.0, 0]) + 0.01 * (
        torch.randn(examples, 2) + y[:, None] * torch.arange(2)
    ), y


def test_a_crowd_is_counted_again_in_bins_that_hold_many_examples():
    found = Evaluation(*crowded(30_000), 0.01)
    cells = [len(sent) // 16 for reply in found.heard for sent in reply["counts"]["histograms"]]
    assert 0 < max(cells) < 10_000 / 5


def test_a_site_counts_again_only_a_few_times_and_in_a_few_bins():
    state, few = RecordDict(), asking({("test", 0): np.arange(3.0)}, 1)
    assert "does not hold" in recounting.recount(few, state).reason
    reply_for(*crowded(20), 0, state)
    with pytest.raises(fal_flower.InputError, match="too many bins"):
        recounting.recount(asking({("test", 0): np.arange(1e4)}, 1), state)
    for _ in range(3):
        recounting.recount(few, state)
    with pytest.raises(fal_flower.InputError, match="only 4 times"):
        recounting.recount(few, state)


@pytest.mark.parametrize("forged", [b"odd", np.array([0, 999]).tobytes()])
def test_a_false_recount_is_reported_and_the_first_counts_stand(forged):
    def change(reply):
        reply["counts"]["histograms"][0] = forged
        return reply

    found = Evaluation(*crowded(300), 0.01, change)
    assert list(found.failures) == [0, 1, 2]
    assert 0.5 < found.rows["classes.csv"][0]["auc"] < 0.7


@pytest.mark.parametrize("part", ["confusion", "histograms", "points"])
@pytest.mark.parametrize("forged", [b"odd", "text", [0, 999], [10**9, 1], [0, -4]])
def test_counts_that_disagree_are_left_out(part, forged):
    reply, _ = reply_for(torch.randn(20, 2), torch.arange(20) % 2, 1)
    assert read_details(reply, "test", read_counts(reply, "test", 2))
    if isinstance(forged, list):
        forged = forged * 2 if part == "points" else np.array(forged).tobytes()
    reply["counts"][f"test-{part}"] = forged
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


@pytest.mark.pictures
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
