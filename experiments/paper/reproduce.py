"""What the seven scripts share."""

from pathlib import Path
from typing import Annotated

import typer

from fal_flower.cli.main import main

_CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


def reproduce(script: str) -> None:
    """Sweep the study that lies beside `script` under the same name, and draw its figure."""
    app = typer.Typer(add_completion=False)

    @app.command(context_settings=_CONTEXT)
    def sweep(
        context: typer.Context,
        small: Annotated[bool, typer.Option("--small", help="The scale for a CPU.")] = False,
    ) -> None:
        """Other arguments go to `fal-flower sweep`. The figures share a folder, and so runs."""
        study = Path(script).with_suffix(".small.toml" if small else ".toml")
        out = "runs/paper-small" if small else "runs/paper"
        main(["sweep", str(study), "--out", out, *context.args])

    app()
