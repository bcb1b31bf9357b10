"""The report as one self-contained HTML page."""

import base64
from collections.abc import Iterable
from html import escape
from pathlib import Path

import pandas as pd

from fal_flower.studies.collect import Results
from fal_flower.studies.report import table_text
from fal_flower.studies.report.markup import html_table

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
td:not(:last-child) { white-space: nowrap }
tr > :first-child:is(th, td) { text-align: left; white-space: pre-line }
code { overflow-wrap: anywhere }
li { color: #9a3b00 }
</style>
<h1>Robust generalization</h1>
<p>Figures are in percent: means over seeds at the last round. In the plots, a line is the mean and
its band is the range over seeds. A model that learns little has a small gap, so read the gap beside
the accuracies. TFLOP counts the convolutions and matrix products of training.</p>
"""
_CLAIMS = """<h3>Claims</h3>
<p>Δ is the first arm minus the second, paired by seed, in the gap or the column in brackets. {}
An inconclusive claim shows the Δ that its interval rules out, and the seeds that would settle it
four times in five if the Δ and spread seen here are the true ones.</p>
"""


def page(sections: Iterable[str]) -> str:
    return _HEAD + "".join(sections) + "</html>\n"


def correction(claims: pd.DataFrame) -> str:
    tests = claims["tests"].iloc[0]
    if tests < 2:
        return "Verdicts are at the 5% level."
    return f"Verdicts are corrected for {tests} tests by Holm's method, at 5%; intervals are not."


def section(
    study: Results, summary: pd.DataFrame, claims: pd.DataFrame, figures: list[Path]
) -> str:
    parts = [f"<h2>{escape(study.index.title)}</h2>"]
    if study.notes:
        parts.append("<ul>" + "".join(f"<li>{escape(note)}</li>" for note in study.notes) + "</ul>")
    if len(summary):
        parts += ["<h3>Mean ± 95% t interval</h3>", html_table(table_text.summary_cells(summary))]
        if summary["seeds"].max() > 1:
            deviations = html_table(table_text.summary_cells(summary, "std"))
            parts += ["<h3>Mean ± standard deviation</h3>", deviations]
        shared = escape(table_text.shared_settings(study.settings))
        parts.append(
            f"<h3>Settings</h3><p>Every arm has <code>{shared}</code>, and the defaults.</p>"
        )
        if len((differing := table_text.settings_cells(study.settings))[0]) > 1:
            parts.append(html_table(differing))
        parts += ["<h3>Cost</h3>", html_table(table_text.cost_cells(summary))]
    if len(claims):
        parts += [_CLAIMS.format(correction(claims)), html_table(table_text.claim_cells(claims))]
    for path in figures:
        source = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
        parts.append(
            f'<p><img alt="The gap, and the robust and clean accuracy" src="{source}"></p>'
        )
    return "\n".join(parts) + "\n"
