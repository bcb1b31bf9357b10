"""The audit's two figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fal_flower.support.plots import BLUE, GREY, ORANGE, save, tidy
from fal_flower.support.wording import radius_text, shortened


class Pair(NamedTuple):
    clean: NDArray[np.float32]
    attacked: NDArray[np.float32]
    label: str
    mistaken_for: str


def draw_curve(path: Path, curve: dict[float, float], rho: float, norm: str) -> None:
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(curve), [100 * value for value in curve.values()], "o-", color=BLUE)
    axes.axvline(rho, color=GREY, linewidth=0.8, linestyle=":")
    axes.plot(rho, 100 * curve[rho], "o", color=ORANGE, label=f"All attacks: {curve[rho]:.1%}")
    axes.plot(0, 100 * curve[0], "s", color=GREY, label=f"Clean: {curve[0]:.1%}")
    ticks = [multiple * rho for multiple in range(round(max(curve) / rho) + 1)]
    axes.set_xticks(ticks, [radius_text(tick, norm).partition("= ")[2] for tick in ticks])
    axes.set(xlabel="Radius", ylabel="Accuracy (%)", ylim=(0, None))
    axes.set_title(f"Accuracy against radius (audited at {radius_text(rho, norm)})")
    axes.legend(frameon=False)
    tidy(axes)
    save(figure, path)


def draw_examples(path: Path, pairs: Sequence[Pair], rho: float, norm: str) -> None:
    figure = Figure(figsize=(max(6, 1.25 * len(pairs)), 4.4), layout="constrained")
    verdict = "Examples broken" if pairs else "No correctly classified example was broken"
    figure.suptitle(f"{verdict} at {radius_text(rho, norm)}")
    grid = figure.subplots(3, len(pairs), squeeze=False).T if pairs else ()
    for column, pair in zip(grid, pairs, strict=True):
        change = pair.attacked - pair.clean
        rows = (
            ("Clean", pair.clean, pair.label, GREY),
            ("Attacked", pair.attacked, pair.mistaken_for, ORANGE),
            ("Change,\nmagnified", 0.5 + change / (2 * np.abs(change).max() + 1e-9), "", GREY),
        )
        for axes, (name, image, title, colour) in zip(column, rows, strict=True):
            shown = image[:3].transpose(1, 2, 0) if len(image) >= 3 else image[0]
            axes.imshow(shown, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axes.set_title(title[:14], color=colour, size=10, parse_math=False)
            axes.set(xticks=[], yticks=[], ylabel=name if pair is pairs[0] else "")
    save(figure, path)


def draw_changes(path: Path, changes: Mapping[str, float], rho: float, norm: str) -> None:
    """For a table: the columns that the attack moved most."""
    most = sorted(changes, key=lambda name: -abs(changes[name]))[:15]
    figure = Figure(figsize=(7, 1.6 + 0.25 * len(most)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(most)), [100 * changes[name] for name in most], color=ORANGE)
    axes.set_yticks(range(len(most)), [shortened(name, 30) for name in most], parse_math=False)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("Mean change (% of the column's range)")
    verdict = "How rows were broken" if most else "No correctly classified row was broken"
    figure.suptitle(f"{verdict} at {radius_text(rho, norm)}")
    tidy(axes, grid="x")
    axes.set_visible(bool(most))
    save(figure, path)
