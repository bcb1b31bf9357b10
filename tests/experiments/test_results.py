"""The published tables follow from the published rows, and those from the study files."""

from pathlib import Path

import pandas as pd
import pytest

from experiments.publish import DOCUMENT, RESULTS, with_tables
from fal_flower.config.parse import load
from fal_flower.studies.compare import summarise, weigh_claims
from fal_flower.studies.plan import plan_study


@pytest.mark.parametrize("folder", sorted(RESULTS.iterdir()), ids=lambda folder: folder.name)
def test_a_study_is_whole_and_its_tables_follow_from_its_rows(folder):
    study = plan_study(RESULTS.with_name("studies") / f"{folder.name}.toml", {}, Path("out"))
    rows = pd.read_csv(folder / "results.csv").assign(elapsed_seconds=0)
    assert set(zip(rows["arm"], rows["seed"], strict=True)) == {
        (arm.name, study.configs[run].seed) for arm in study.index.arms for run in arm.runs
    }
    tables = {"summary": summarise(rows).drop(columns="elapsed_seconds")}
    if study.index.claims:
        tables["claims"] = weigh_claims(rows, study.index.claims)
    for name, table in tables.items():
        pd.testing.assert_frame_equal(pd.read_csv(folder / f"{name}.csv"), table, atol=1e-4)


def test_the_page_shows_those_tables():
    text = DOCUMENT.read_text("utf-8")
    bare = "".join(line for line in text.splitlines(keepends=True) if not line.startswith("|"))
    assert with_tables(bare) == text != bare


def test_the_presets_gamma_is_the_best_on_validation_data():
    summary = pd.read_csv(RESULTS / "gamma/summary.csv").set_index("arm")
    best = summary["validation_robust_accuracy"].idxmax()
    assert best == f"gamma={load('cifar10-small').gamma:g}"
