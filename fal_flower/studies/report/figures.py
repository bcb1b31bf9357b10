"""A study's figures. The gap is always beside the robust accuracy, and that beside the clean."""

import textwrap
from collections.abc import Iterator, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fal_flower.studies.collect import Results
from fal_flower.studies.columns import CLEAN, COMPUTE, GAP, TEST, TRAIN
from fal_flower.studies.index import Arm
from fal_flower.support.plots import line_style, tidy, whole_ticks

_LABELS = {
    "round": "Round",
    COMPUTE: "Training compute (TFLOP)",
    GAP: "Robust gap (points)",
    TRAIN: "Robust training accuracy (%)",
    TEST: "Robust test accuracy (%)",
    CLEAN: "Clean test accuracy (%)",
}
_BY_ROUND = (("round", GAP), ("round", TEST), ("round", CLEAN), (TRAIN, GAP))
_BY_COMPUTE = ((COMPUTE, TEST), (COMPUTE, CLEAN))
_MOST_MARKERS = 12


def study_figures(results: Results) -> Iterator[tuple[str, Figure]]:
    """Yield two figures for each factor, over rounds and over compute, with their names."""
    arms = [arm for arm in results.index.arms if (results.rows["arm"] == arm.name).any()]
    for factor in dict.fromkeys(arm.factor for arm in arms):
        own = [arm for arm in arms if arm.factor == factor]
        title = results.index.title + (f": {factor}" if factor else "")
        yield factor, _figure(results.rows, own, title, _BY_ROUND)
        if results.rows[COMPUTE].notna().any():
            yield f"{factor} compute", _figure(results.rows, own, title, _BY_COMPUTE)


def _figure(
    rows: pd.DataFrame, arms: list[Arm], title: str, views: Sequence[tuple[str, str]]
) -> Figure:
    """With a grid too, each level of the factor gets a row."""
    panels: dict[str, list[Arm]] = {}
    for arm in arms:
        panels.setdefault(arm.level if arm.series else "", []).append(arm)
    labels = list(dict.fromkeys(map(_label, arms)))
    columns = min(len(labels), max(1, min(4, 130 // (8 + max(map(len, labels))))))
    height = 0.7 + 2.7 * len(panels) + 0.22 * -(-len(labels) // columns)
    figure = Figure(figsize=(12, height), layout="constrained")
    grid = figure.subplots(len(panels), len(views), squeeze=False, sharex="col", sharey="col")
    lines = {}
    for row, (level, panel) in zip(grid, panels.items(), strict=True):
        row[0].set_title(level, loc="left", size=11)
        for arm in panel:
            for axes, (x, y) in zip(row, views, strict=True):
                _draw_arm(axes, rows[rows["arm"] == arm.name], x, y, labels.index(_label(arm)))
            lines[_label(arm)] = row[0].lines[-1]
    names = [textwrap.fill(label, 130) for label in lines]
    figure.legend(lines.values(), names, loc="outside lower center", ncols=columns, frameon=False)
    figure.suptitle(title)
    return figure


def _label(arm: Arm) -> str:
    return arm.series or arm.name


def _draw_arm(axes: Axes, rows: pd.DataFrame, x: str, y: str, number: int) -> None:
    points = pd.DataFrame({"x": rows[x] * (100 if x == TRAIN else 1), "y": 100 * rows[y]})
    by_round = points.groupby(rows["round"])
    mean, style = by_round.mean(), line_style(number)
    axes.plot(mean["x"], mean["y"], markevery=1 + len(mean) // _MOST_MARKERS, **style)
    if x != TRAIN:
        low, high = by_round["y"].min(), by_round["y"].max()
        axes.fill_between(mean["x"], low, high, color=style["color"], alpha=0.15, lw=0)
    if x == "round":
        whole_ticks(axes)
    axes.set(xlabel=_LABELS[x], ylabel=_LABELS[y])
    axes.tick_params(labelbottom=True)  # shared axes would label only the last row
    tidy(axes)
