"""The table of docs/auto.md, from `results.csv`."""

import re
from pathlib import Path

import pandas as pd

from fal_flower.studies.report.markup import markdown_table

RESULTS = Path(__file__).with_name("results.csv")
DOCUMENT = RESULTS.parents[2] / "docs/auto.md"
ROBUST = "balanced_robust_accuracy"


def table() -> str:
    means = 100 * pd.read_csv(RESULTS).groupby(["task", "arm"], sort=False).mean()
    cells = [["Task", "auto, clean", "auto, robust", "Best change", "Its robust", "Its lead"]]
    for task in means.index.unique("task"):
        arms = means.loc[task]
        best = arms[f"validation_{ROBUST}"].drop("auto").idxmax()
        ours, theirs = (arms.loc[arm, f"test_{ROBUST}"] for arm in ("auto", best))
        clean = arms.loc["auto", "test_balanced_clean_accuracy"]
        cells.append(
            [task, f"{clean:.1f}", f"{ours:.1f}", best, f"{theirs:.1f}", f"{theirs - ours:+.1f}"]
        )
    return markdown_table(cells)


def write_table() -> None:
    text = re.sub(r"(?<=<!-- study -->\n)(\|.*\n)*", table(), DOCUMENT.read_text("utf-8"))
    DOCUMENT.write_text(text, "utf-8")
