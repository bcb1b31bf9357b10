"""The script that scores the published models."""

import shutil

import torch

from experiments.benchmarks import audit
from fal_flower.runs.loading import load_model


def test_it_adds_up_its_shares_and_resumes_only_for_the_same_model(
    train, digits, monkeypatch, capsys, tmp_path
):
    attacked = []

    def black_out(self, x, y):
        attacked.append(len(x))
        return torch.zeros_like(x), y

    def scored(run):
        capsys.readouterr()
        audit.standard(run, device="cpu", keep=tmp_path / "kept")
        return capsys.readouterr().out

    monkeypatch.setattr(audit.AutoAttack, "run_standard_evaluation", black_out)
    monkeypatch.setattr(audit, "_SHARE", 25)
    run, (x, y) = train(), digits[120:180]
    clean, robust = (int((load_model(run)(each).argmax(1) == y).sum()) for each in (x, 0 * x))
    first = scored(run)
    assert f"Of 60: {clean} clean and {robust} robust" in first
    assert (scored(run), attacked) == (first, [25, 25, 10])

    shutil.copy(train(lr=0.001) / "model.safetensors", run)
    scored(run)
    assert attacked == [25, 25, 10] * 2
