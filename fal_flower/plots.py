"""Figures. They use no global matplotlib state, and colours that are colour-blind safe."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fal_flower.config.schema import Config
from fal_flower.errors import InputError
from fal_flower.files import replacing

BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#444444"

_PALETTE = (BLUE, ORANGE, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito
_NORMS = {"linf": "L∞", "l2": "L2", "l1": "L1"}
_MOST_TICKS = 25


def radius_text(rho: float, norm: str) -> str:
    """Spell a radius as papers do.

    >>> radius_text(8 / 255, "linf"), radius_text(0.5, "l2")
    ('L∞ ρ = 8/255', 'L2 ρ = 0.5')
    """
    steps = rho * 255
    whole = norm == "linf" and 0 < steps < 50 and abs(steps - round(steps)) < 1e-6
    return f"{_NORMS[norm]} ρ = " + (f"{steps:.0f}/255" if whole else f"{rho:.3g}")


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    axes.set_axisbelow(True)


def whole_ticks(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))


def line_style(number: int) -> dict[str, Any]:
    """Tell lines apart by marker and dashes too, for print in grey."""
    turn, place = divmod(number, len(_PALETTE))
    return {
        "color": _PALETTE[place],
        "marker": "os^vDPX"[(place + turn) % 7],
        "linestyle": ("-", "--", ":", "-.")[turn % 4],
        "markersize": 4,
    }


def save(figure: Figure, path: Path) -> None:
    if path.suffix not in (".png", ".pdf"):
        raise InputError(f"{path} must end in .png or .pdf")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Journals refuse Type 3 fonts. Without a date, the same figure has the same bytes.
    with replacing(path) as file, rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format=path.suffix[1:], dpi=150, metadata={"CreationDate": None})


def draw_gap(path: Path, rows: Sequence[Mapping[str, float]], config: Config) -> None:
    """Draw the gap over rounds, beside the two accuracies that make it."""
    rounds = [row["round"] for row in rows]
    train, test, gap = (
        [100 * row[name] for row in rows]
        for name in ("train_robust_accuracy", "test_robust_accuracy", "robust_gap")
    )
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    size = 3.5 if len(rows) <= 40 else 0
    left.axhline(0, color="#999999", linewidth=0.8)
    left.plot(rounds, gap, "o-", color=GREY, markersize=size)
    left.set(
        title=f"Robust generalization gap: {gap[-1]:.1f} points", ylabel="Train − test (points)"
    )
    right.fill_between(rounds, train, test, color=GREY, alpha=0.1, linewidth=0)
    right.plot(rounds, train, "s--", color=BLUE, markersize=size, label=f"Train: {train[-1]:.1f}%")
    right.plot(rounds, test, "o-", color=ORANGE, markersize=size, label=f"Test: {test[-1]:.1f}%")
    right.set(title="Robust accuracy", ylabel="Accuracy (%)")
    right.legend(frameon=False)
    for axes in (left, right):
        tidy(axes)
        axes.set(xlabel="Round", xlim=(0, rounds[-1] * 1.03))
        whole_ticks(axes)
    strategy, smoothing = (
        n if ":" in n else n.upper() for n in (config.strategy, config.smoothing)
    )
    figure.suptitle(
        f"{Path(config.dataset).name}: {strategy} with {smoothing}, {config.clients} clients, "
        f"PGD-{config.eval_attack_steps} at {radius_text(config.radius, config.norm)}",
        parse_math=False,
    )
    save(figure, path)


def draw_split(path: Path, counts: Sequence[Sequence[int]], classes: Sequence[str]) -> None:
    """Draw a heat map of training examples, by client and class."""
    table = np.array(counts)
    figure = Figure(figsize=(7, 4.8), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(table, cmap="Blues", aspect="auto", vmin=0, interpolation="nearest")
    figure.colorbar(image, label="Training examples", ticks=MaxNLocator(integer=True))
    axes.set(xlabel="Class", ylabel="Client", title="Training examples by client and class")
    axes.yaxis.set_major_locator(MaxNLocator(_MOST_TICKS, integer=True))
    if len(classes) <= _MOST_TICKS:
        turn = 90 if max(map(len, classes)) > 3 else 0
        axes.set_xticks(range(len(classes)), classes, rotation=turn, parse_math=False)
    if max(table.shape) <= 12:
        for (client, label), count in np.ndenumerate(table):
            colour = "white" if count > table.max() / 2 else "black"
            axes.text(label, client, str(count), ha="center", va="center", color=colour, size=8)
    save(figure, path)
