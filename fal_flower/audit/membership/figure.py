"""The attacker's receiver operating characteristic (ROC) curves."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from fal_flower.audit.membership.statistics import LOW_RATE, Scores, roc
from fal_flower.support.plots import GREY, line_style, save, tidy


def draw_roc(path: Path, curves: Mapping[str, Scores]) -> None:
    """The axes are logarithmic, since a few sure guesses matter most (Carlini et al. 2022)."""
    figure = Figure(figsize=(5.2, 4.8), layout="constrained")
    axes = figure.subplots()
    pairs = max(map(len, curves.values()))
    for number, (name, scores) in enumerate(curves.items()):
        style = line_style(number) | {"marker": "", "linestyle": "--" if number else "-"}
        axes.loglog(*100 * np.array(roc(scores)), label=name, **style)
    limits = (100 / max(pairs, 10), 100)
    axes.plot(limits, limits, color=GREY, linewidth=0.8, label="Guessing")
    axes.axvline(100 * LOW_RATE, color=GREY, linewidth=0.8, linestyle=":")
    axes.set(xlim=limits, xlabel="False positives (% of non-members)")
    axes.set(ylim=limits, ylabel="True positives (% of members)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.set_title(f"Telling {pairs:,} members from {pairs:,} non-members")
    axes.legend(frameon=False, loc="lower right")
    tidy(axes)
    save(figure, path)
