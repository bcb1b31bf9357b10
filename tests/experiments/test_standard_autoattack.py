"""The script that scores the published models."""

import numpy as np
import pandas as pd
import pytest
import torch
import typer

from experiments.benchmarks import audit
from fal_flower.audit.examine import Effort
from fal_flower.runs.loading import load_model
from fal_flower.runs.manifest import read_manifest
from fal_flower.support.errors import InputError


@pytest.fixture
def attacked(monkeypatch):
    """The size of each share that a stand-in attack, which blacks images out, is given."""
    sizes = []

    def black_out(self, x, y):
        sizes.append(len(x))
        return torch.zeros_like(x), y

    monkeypatch.setattr(audit.AutoAttack, "run_standard_evaluation", black_out)
    monkeypatch.setattr(audit, "_SHARE", 25)
    return sizes


def test_it_keeps_a_verdict_on_each_example_and_adds_them_up(
    train, digits, attacked, capsys, tmp_path
):
    run, (x, y), kept = train(), digits[120:180], tmp_path / "kept.csv"
    clean, blacked = (load_model(run)(each).argmax(1) == y for each in (x, 0 * x))
    audit.standard(run, device="cpu", keep=kept)
    assert f"Of 60: {clean.sum()} clean and {(clean & blacked).sum()} " in capsys.readouterr().out
    verdicts = pd.read_csv(kept)[["label", "clean", "robust"]]
    expected = torch.stack([y, clean, clean & blacked], dim=1)
    assert sorted(verdicts.to_numpy().tolist()) == sorted(expected.tolist())


def test_it_takes_the_examples_that_an_audit_takes(train, attacked, tmp_path):
    run, kept = train(), tmp_path / "kept.csv"
    audit.standard(run, examples=30, device="cpu", keep=kept)
    audited = Effort(examples=30).rows(60, read_manifest(run).config.seed)
    assert sorted(pd.read_csv(kept)["example"]) == audited.tolist()


def test_it_resumes_where_it_stopped(train, attacked, tmp_path):
    run, kept = train(), tmp_path / "kept.csv"
    audit.standard(run, device="cpu", keep=kept)
    whole = kept.read_text()
    kept.write_text("".join(whole.splitlines(keepends=True)[:26]))
    for _ in range(2):
        audit.standard(run, device="cpu", keep=kept)
    assert (kept.read_text(), attacked) == (whole, [25, 25, 10, 25, 10])


def test_it_refuses_the_verdicts_on_another_model(train, attacked, tmp_path):
    kept = tmp_path / "kept.csv"
    audit.standard(train(), device="cpu", keep=kept)
    with pytest.raises(typer.BadParameter, match="no verdicts on this model"):
        audit.standard(train(lr=0.001), device="cpu", keep=kept)


def test_it_takes_a_copy_of_the_runs_data_and_no_other(train, attacked, tmp_path):
    run, copy = train(), tmp_path / "copy.npz"
    arrays = dict(np.load(read_manifest(run).config.dataset))
    np.savez(copy, **arrays)
    audit.standard(run, data=str(copy), device="cpu")
    assert sum(attacked) == 60
    np.savez(copy, **{name: array[1:] for name, array in arrays.items()})
    with pytest.raises(InputError, match="not the run's data"):
        audit.standard(run, data=str(copy), device="cpu")
