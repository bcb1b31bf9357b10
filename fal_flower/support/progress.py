"""Show a run's events: a bar with the time left on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from fal_flower.support.events import Emit, Event, Show
from fal_flower.support.wording import duration

_PRINT_EVERY = 15  # seconds


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        _console().print(f"Warning: {warning}", style="yellow")


def _console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def showing_progress() -> Iterator[Emit]:
    console = _console()
    bar = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}"),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[left]}"),
        TextColumn("{task.fields[scores]}"),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_interactive,
    )
    task = bar.add_task("Loading", total=None, left="", scores="")
    clock = _Clock()

    def show(event: Event) -> None:
        if event.kind == "round":
            left = clock.left(event)
            bar.update(task, completed=event.done, left=left)
            if event.text:
                bar.update(task, scores=event.text)
                if bar.disable:
                    console.print(f"{event} ({left})" if left else str(event))
        elif event.kind == "warning":
            console.print(f"Warning: {event}", style="yellow")
        else:
            if event.text:
                console.print(str(event))
            if event.kind == "opened":
                bar.update(task, description="Round", completed=event.done, total=event.total)
                clock.left(event)

    with nullcontext() if bar.disable else bar:
        yield show


@contextmanager
def showing_tasks() -> Iterator[Show]:
    """Yield a function that shows the share done of a named task, and its time left."""
    console = _console()
    columns = TextColumn("{task.description}"), BarColumn(20), TextColumn("{task.fields[left]}")
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_interactive)
    task, current = bar.add_task("Loading", total=1, left=""), ""
    began = printed = time.monotonic()

    def show(name: str, done: float) -> None:
        nonlocal current, began, printed
        now = time.monotonic()
        if name != current:
            current, began = name, now
        known = done > 0 and now - began > 1
        left = f"{done:.0%}, {duration((now - began) * (1 - done) / done)} left" if known else ""
        bar.update(task, description=name, completed=done, left=left)
        if bar.disable and known and now - printed > _PRINT_EVERY:
            console.print(f"{name}: {left}")
            printed = now

    with nullcontext() if bar.disable else bar:
        yield show


class _Clock:
    """The time left, at the pace so far. The first round includes start-up, and is soon dropped."""

    def __init__(self) -> None:
        self._marks: list[tuple[int, float]] = []

    def left(self, event: Event) -> str:
        now = time.monotonic()
        if event.kind == "opened":
            self._marks = []
        done, then = self._marks[-1] if self._marks else (event.done, now)
        if len(self._marks) < 2:
            self._marks.append((event.done, now))
        if event.done in (done, event.total):
            return ""
        return f"{duration((now - then) / (event.done - done) * (event.total - event.done))} left"
