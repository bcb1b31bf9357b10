"""What the subcommands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fal_flower import auto
from fal_flower.config import parse
from fal_flower.config.schema import Config
from fal_flower.support.errors import InputError
from fal_flower.support.progress import note, warn
from fal_flower.support.signals import as_interrupts

console = Console(markup=False, highlight=False, soft_wrap=True)

EPILOG = (
    f"Presets: {', '.join(parse.PRESET_NAMES)}. With none, the embedded demo. "
    "auto chooses keys that suit your data.\n\n"
    "`fal-flower keys` lists every key."
)

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PRESET | FILE.toml] [key=value ...]",
        help="What to compute: a preset or a file, and keys to lay over it.",
        show_default=False,
    ),
]
Workers = Annotated[
    int | None, typer.Option(help="Clients that work at once. By default, as many as fit.")
]
GpuShare = Annotated[float | None, typer.Option(help="The part of one GPU that each worker gets.")]
RayAddress = Annotated[str | None, typer.Option(help="HOST:PORT of a Ray cluster to run on.")]
Engine = Annotated[str, typer.Option(help="ray, or inline for one process.")]

Weights = StrEnum("Weights", ["latest", "averaged", "best"])
RunDir = Annotated[Path, typer.Argument(help="A run folder.", show_default=False)]
WhichWeights = Annotated[Weights, typer.Option(help="Which of the run's models.")]
Site = Annotated[
    str | None, typer.Option(help="A site's name or number. A run with local-layers needs one.")
]
Sigma = Annotated[
    float | None, typer.Option(help="The vote's noise. By default, the run's noise-sigma.")
]
Draws = Annotated[
    int | None, typer.Option(help="The vote's draws for each input. By default, 1000.")
]
Confidence = Annotated[
    float | None, typer.Option(help="The confidence of each vote. By default, 0.999.")
]
Trust = Annotated[
    bool, typer.Option("--trust", help="Import the plug-in model that the run names.")
]


def config_from(words: list[str] | None, *, writes_run: bool = True) -> Config:
    source, keys = parse.split_words(words or ())
    if "out" in keys and not writes_run:
        raise InputError("out= names a run folder, and this command writes none; give --out")
    config, warnings, choices = auto.configure(source, keys)
    note([*choices, *(auto.advice(source, config) if writes_run else ())])
    warn(warnings)
    return config


@contextmanager
def resumable(advice: str = "The same command resumes.") -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C, and say how to go on."""
    try:
        with as_interrupts():
            yield
    except KeyboardInterrupt:
        with suppress(OSError):  # the terminal may be gone
            print(f"Interrupted. {advice}", file=sys.stderr)
        raise typer.Exit(130) from None


def print_table(cells: list[list[str]], *, wrap_last: bool = False) -> None:
    """The first row holds the headings, and the first column the names."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    table.add_column(cells[0][0], overflow="fold")
    for heading, *column in list(zip(*cells, strict=True))[1:]:
        width = max(map(len, [*heading.split(), *column]))  # only names and headings may wrap
        table.add_column(heading, justify="right", width=width)
    if wrap_last:
        table.columns[-1].width = None
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    console.print(table)


def short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
