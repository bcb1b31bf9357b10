"""The pictures in a run folder."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from matplotlib.figure import Figure

from fal_flower.config.schema import Config
from fal_flower.runs.folder import RunFolder
from fal_flower.runs.tables import read_metrics
from fal_flower.support.events import Emit, Event
from fal_flower.support.plots import BLUE, GREY, ORANGE, radius_text, save, tidy, whole_ticks
from fal_flower.support.wording import counted

_DRAW_EVERY = 60  # seconds


@contextmanager
def drawing(folder: RunFolder, config: Config) -> Iterator[Emit]:
    """Yield a listener that redraws now and then. The last drawing is made however the run ends."""
    drawn = time.monotonic()

    def draw() -> None:
        nonlocal drawn
        if folder.last_evaluated:
            draw_gap(folder.path / "gap.png", read_metrics(folder.path), config)
        drawn = time.monotonic()

    def redraw(event: Event) -> None:
        if event.kind == "round" and event.text and time.monotonic() - drawn > _DRAW_EVERY:
            draw()

    try:
        yield redraw
    except BaseException:
        with suppress(OSError, ValueError, TypeError):  # the disk is full, or a row is torn
            draw()
        raise
    draw()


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
    if config.aggregator != "mean":
        strategy = f"{strategy} and {config.aggregator}" if config.weighs else config.aggregator
    clients = counted(config.clients, "client")
    figure.suptitle(
        f"{Path(config.dataset).name}: {strategy} with {smoothing}, {clients}, "
        f"PGD-{config.eval_attack_steps} at {radius_text(config.radius, config.norm)}",
        parse_math=False,
    )
    save(figure, path)
