"""A study's figures: the gap, always beside the robust test accuracy."""

import textwrap
from collections.abc import Iterator, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fal_flower.studies.collect import Results
from fal_flower.studies.compare import GAP, TEST, TRAIN
from fal_flower.studies.index import Arm
from fal_flower.support.plots import line_style, tidy, whole_ticks

_GAP_LABEL = "Robust gap (points)"
_MOST_MARKERS = 12


def study_figures(results: Results) -> Iterator[tuple[str, Figure]]:
    """Yield a figure for each factor. With a grid too, each level of the factor gets a row."""
    arms = [arm for arm in results.index.arms if (results.rows["arm"] == arm.name).any()]
    for factor in dict.fromkeys(arm.factor for arm in arms):
        panels: dict[str, list[Arm]] = {}
        for arm in (arm for arm in arms if arm.factor == factor):
            panels.setdefault(arm.level if arm.series else "", []).append(arm)
        labels = list(dict.fromkeys(_label(arm) for panel in panels.values() for arm in panel))
        columns = min(len(labels), max(1, min(4, 130 // (8 + max(map(len, labels))))))
        height = 0.7 + 2.7 * len(panels) + 0.22 * -(-len(labels) // columns)
        figure = Figure(figsize=(11, height), layout="constrained")
        grid = figure.subplots(len(panels), 3, squeeze=False, sharex="col", sharey="col")
        lines = {}
        for row, (level, panel) in zip(grid, panels.items(), strict=True):
            row[0].set_title(level, loc="left", size=11)
            for arm in panel:
                _draw_arm(
                    row, results.rows[results.rows["arm"] == arm.name], labels.index(_label(arm))
                )
                lines[_label(arm)] = row[0].lines[-1]
        names = [textwrap.fill(label, 130) for label in lines]
        figure.legend(
            lines.values(), names, loc="outside lower center", ncols=columns, frameon=False
        )
        figure.suptitle(results.index.title + (f": {factor}" if factor else ""))
        yield factor, figure


def _label(arm: Arm) -> str:
    return arm.series or arm.name


def _draw_arm(row: Sequence[Axes], rows: pd.DataFrame, number: int) -> None:
    by_round = (100 * rows.set_index("round")[[TRAIN, TEST, GAP]]).groupby("round")
    style = line_style(number)
    style["markevery"] = 1 + len(by_round) // _MOST_MARKERS
    mean, low, high = by_round.mean(), by_round.min(), by_round.max()
    for axes, column, label in (
        (row[0], GAP, _GAP_LABEL),
        (row[1], TEST, "Robust test accuracy (%)"),
    ):
        axes.plot(mean.index, mean[column], **style)
        axes.fill_between(
            mean.index, low[column], high[column], color=style["color"], alpha=0.15, lw=0
        )
        axes.set(xlabel="Round", ylabel=label)
        whole_ticks(axes)
    row[2].plot(mean[TRAIN], mean[GAP], **style)
    row[2].set(xlabel="Robust training accuracy (%)", ylabel=_GAP_LABEL)
    for axes in row:
        axes.tick_params(labelbottom=True)  # shared axes would label only the last row
        tidy(axes)
