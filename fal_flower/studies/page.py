"""The report as one self-contained HTML page."""

import base64
import math
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

import pandas as pd

from fal_flower.studies.compare import GAP, TEST, TRAIN
from fal_flower.support.wording import duration

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>fal-flower report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 70rem;
       margin: 2rem auto; padding: 0 1rem }
img { max-width: 100% }
div { overflow-x: auto }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: right }
td { white-space: nowrap }
th:first-child, td:first-child { text-align: left; white-space: pre-line }
li { color: #9a3b00 }
</style>
<h1>Robust generalization</h1>
<p>Figures are in percent: means over seeds at the last round, ± the 95% t interval. In the plots,
a line is the mean and its band is the range over seeds. A model that learns little has a small
gap, so read the gap beside the robust test accuracy.</p>
"""
_CLAIMS = """<h3>Claims</h3>
<p>Each difference is the first arm minus the second, paired by seed. A claim is supported if the
whole interval of the gap's difference is above zero, and contradicted if it is below. The
intervals are not corrected for the number of claims.</p>
"""
_COLUMNS = {
    TRAIN: "Robust train",
    TEST: "Robust test",
    GAP: "Gap",
    "validation_robust_accuracy": "Robust validation",
    "audited_robust_accuracy": "Audited test",
}


def page(sections: Iterable[str]) -> str:
    return _HEAD + "".join(sections) + "</html>\n"


def section(
    title: str,
    notes: Sequence[str],
    summary: pd.DataFrame,
    claims: pd.DataFrame,
    figures: list[Path],
) -> str:
    parts = [f"<h2>{escape(title)}</h2>"]
    if notes:
        parts.append("<ul>" + "".join(f"<li>{escape(note)}</li>" for note in notes) + "</ul>")
    if len(summary):
        parts.append(_table(summary_cells(summary)))
    if len(claims):
        parts += [_CLAIMS, _table(claim_cells(claims))]
    for path in figures:
        source = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
        parts.append(f'<p><img alt="The gap and the robust test accuracy" src="{source}"></p>')
    return "\n".join(parts) + "\n"


def summary_cells(summary: pd.DataFrame) -> list[list[str]]:
    shown = [column for column in _COLUMNS if column in summary]
    timed = "elapsed_seconds" in summary
    cells = [["Arm", "Seeds", *(_COLUMNS[column] for column in shown), *["Time"] * timed]]
    for arm in summary.to_dict("records"):
        figures = (_with_margin(arm[column], arm[f"{column}_margin"]) for column in shown)
        time = [duration(arm["elapsed_seconds"])] if timed else []
        cells.append([arm["arm"], str(arm["seeds"]), *figures, *time])
    return cells


def claim_cells(claims: pd.DataFrame) -> list[list[str]]:
    cells = [["Claim", "At equal", "Seeds", "Δ gap", "95% interval", "Δ robust test", "Verdict"]]
    for row in claims.to_dict("records"):
        gap, low, high, test = (
            "" if math.isnan(row[name]) else f"{100 * row[name]:+.1f}"
            for name in ("gap_difference", "low", "high", "test_robust_accuracy_difference")
        )
        first = row["at_equal"] == "rounds"
        claim = row["claim"] if first else f"({_contrast(row['larger'], row['smaller'])})"
        interval = low and f"{low} to {high}"
        cells.append(
            [claim, row["at_equal"], str(row["seeds"]), gap, interval, test, row["verdict"]]
        )
    return cells


def _contrast(larger: str, smaller: str) -> str:
    """Name two arms by the keys in which they differ.

    >>> _contrast("rho=0.2 clients=5", "rho=0.1 clients=5")
    'rho=0.2 minus rho=0.1'
    """
    shared = {word for word in larger.split() if "=" in word} & set(smaller.split())
    names = (" ".join(w for w in n.split() if w not in shared) or n for n in (larger, smaller))
    return " minus ".join(names)


def _with_margin(mean: float, margin: float) -> str:
    if math.isnan(mean):
        return ""
    return f"{100 * mean:.1f}" + ("" if math.isnan(margin) else f" ± {100 * margin:.1f}")


def _table(cells: list[list[str]]) -> str:
    tags = ["th"] + ["td"] * (len(cells) - 1)
    lines = (
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(tags, cells, strict=True)
    )
    return "<div><table>\n" + "\n".join(lines) + "\n</table></div>"
