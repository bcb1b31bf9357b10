"""The tables of `docs/results.md`, from the rows in `experiments/results`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from experiments.cost import training_flops
from fal_flower.studies import page
from fal_flower.studies.compare import GAP, TEST, TRAIN, estimate
from fal_flower.studies.plan import Study, plan_study

Cells: TypeAlias = list[list[str]]

RESULTS = Path(__file__).with_name("results")
AUDITED, VALIDATION = "audited_robust_accuracy", "validation_robust_accuracy"


def study_of(name: str) -> Study:
    return plan_study(RESULTS.with_name("studies") / f"{name}.toml", {}, Path())


def last_rounds(name: str) -> pd.DataFrame:
    """Return each run's last row, by arm and seed."""
    rows = pd.read_csv(RESULTS / name / "results.csv")
    return rows.groupby(["arm", "seed"], sort=False).tail(1).set_index(["arm", "seed"])


def summary(*names: str) -> Cells:
    return page.summary_cells(_read("summary", names))


def claims(*names: str) -> Cells:
    return page.claim_cells(_read("claims", names))


def validation(*names: str) -> Cells:
    """Show no test figure, and take the gap to the validation data."""
    cells = [["Arm", "Robust train", "Robust validation", "Gap", "TFLOP"]]
    for name in names:
        costs = _teraflops(name)
        for arm, runs in last_rounds(name).groupby("arm", sort=False):
            train, held_out = runs[TRAIN].mean(), runs[VALIDATION].mean()
            figures = (f"{100 * share:.1f}" for share in (train, held_out, train - held_out))
            cells.append([str(arm), *figures, costs[str(arm)]])
    return cells


def ranking(name: str) -> Cells:
    """Sort by audited accuracy. Each Δ is from the study's first arm, paired by seed."""
    runs, costs = last_rounds(name), _teraflops(name)
    by_arm = {arm: runs.xs(arm) for arm in costs}
    first = next(iter(by_arm.values()))
    cells = [["Arm", "Audited test", "Δ audited", "Robust test", "Gap", "Δ gap", "TFLOP"]]
    for arm, own in sorted(by_arm.items(), key=lambda item: -item[1][AUDITED].mean()):
        audited, test, gap = (_points(own[column]) for column in (AUDITED, TEST, GAP))
        gain, widening = (
            "" if own is first else _points(own[column] - first[column], sign="+")
            for column in (AUDITED, GAP)
        )
        cells.append([arm, audited, gain, test, gap, widening, costs[arm]])
    return cells


_KINDS: dict[str, Callable[..., Cells]] = {
    "summary": summary,
    "claims": claims,
    "validation": validation,
    "ranking": ranking,
}
_TABLE = re.compile(rf"(<!-- ({'|'.join(_KINDS)}): ([\w -]+?) -->\n)(?:\|.*\n)*")


def with_tables(text: str) -> str:
    """Put a table under each comment such as `<!-- claims: STUDY STUDY -->`."""

    def table(marker: re.Match[str]) -> str:
        comment, kind, names = marker.groups()
        head, *body = _KINDS[kind](*names.split())
        rows = (head, ["---"] * len(head), *body)
        return comment + "".join(f"| {' | '.join(row)} |\n" for row in rows)

    return _TABLE.sub(table, text)


def _read(table: str, names: tuple[str, ...]) -> pd.DataFrame:
    return pd.concat(pd.read_csv(RESULTS / name / f"{table}.csv") for name in names)


def _teraflops(name: str) -> dict[str, str]:
    study = study_of(name)
    return {
        arm.name: f"{training_flops(study.configs[arm.runs[0]]) / 1e12:.2f}"
        for arm in study.index.arms
    }


def _points(shares: "pd.Series[float]", sign: str = "") -> str:
    found = estimate(100 * shares)
    return f"{found.mean:{sign}.1f} ± {found.high - found.mean:.1f}"
