"""What the subcommands share."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from fal_flower.config import parse
from fal_flower.config.schema import Config

console = Console(markup=False, highlight=False, soft_wrap=True)

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PRESET | FILE.toml] [key=value ...]",
        help=f"Presets: {', '.join(parse.PRESETS)}. With none, the embedded demo.",
        show_default=False,
    ),
]


def config_from(words: list[str] | None) -> Config:
    return parse.load(*parse.split_words(words or ()))


def short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
