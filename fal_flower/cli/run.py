"""`fal-flower run`."""

import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from fal_flower.cli.common import Words, config_from, console, short
from fal_flower.config.identity import run_path
from fal_flower.config.parse import to_toml, validate
from fal_flower.config.schema import Config
from fal_flower.errors import RunError
from fal_flower.launch.placement import Placement
from fal_flower.wording import duration

_FILES = {
    "gap.png": "the gap over rounds",
    "metrics.csv": "a row per evaluated round",
    "clients.csv": "each client's loss and weight",
    "model.safetensors": "the latest global model",
    "averaged.safetensors": "its moving average",
    "best.safetensors": "the best on validation data",
    "run.log": "the log",
}


def run(
    words: Words = None,
    workers: Annotated[
        int | None, typer.Option(help="Clients that work at once. By default, as many as fit.")
    ] = None,
    gpu_share: Annotated[
        float | None, typer.Option(help="The part of one GPU that each worker gets.")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="HOST:PORT of a Ray cluster to run on.")
    ] = None,
    engine: Annotated[str, typer.Option(help="ray, or inline for one process.")] = "ray",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the config, the split and a time estimate.")
    ] = False,
) -> None:
    """Train a model. The same command again resumes it."""
    config, placement = config_from(words), Placement(engine, workers, gpu_share, ray_address)
    path = run_path(config, Path.cwd())
    if dry_run:
        _describe(config, placement, path)
        return
    from fal_flower.launch.supervisor import launch
    from fal_flower.progress import showing_progress

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with showing_progress() as emit:
            launch(config, placement, emit)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes the run.", file=sys.stderr)
        raise typer.Exit(130) from None
    except RunError as error:
        if (log := short(path) / "run.log").exists():
            error.add_note(f"The finished rounds are kept, and {log} has the details.")
        raise
    _summarise(path)


def _describe(config: Config, placement: Placement, path: Path) -> None:
    from fal_flower.cli.sites import show_split
    from fal_flower.data.shards import make_shards
    from fal_flower.launch.estimate import estimate_seconds
    from fal_flower.runs.resuming import check_resumable

    known = check_resumable(path, config)
    if placement.ray_address:  # the estimate takes the cluster's nodes to be like this machine
        placement = Placement(workers=placement.workers)
    plan, shards = placement.plan_here(config), make_shards(config)
    console.print(to_toml(validate(config.flat() | config.resolved())))
    show_split(shards)
    seconds = estimate_seconds(config, shards, placement)
    done = f" ({known.rounds_completed} rounds are done)" if known else ""
    console.print(f"Run folder: {short(path)}{done}")
    console.print(f"Estimated time: {duration(seconds)} in all, with {plan.workers} worker(s)")


def _summarise(path: Path) -> None:
    from fal_flower.runs.tables import read_metrics

    last = read_metrics(path)[-1]
    console.print(f"\nFinished round {last['round']:.0f} in {duration(last['elapsed_seconds'])}.")
    console.print(f"  {'':16}{'train':>8}{'test':>8}{'gap':>8}", style="bold")
    for kind in ("robust", "clean"):
        train, test = last[f"train_{kind}_accuracy"], last[f"test_{kind}_accuracy"]
        console.print(f"  {kind + ' accuracy':16}{train:8.1%}{test:8.1%}{train - test:8.1%}")
    console.print(f"\nIn {short(path)}:")
    for name, meaning in _FILES.items():
        if (path / name).exists():
            console.print(f"  {name:22}{meaning}")
    console.print(f"\nFor stronger attacks: fal-flower audit {shlex.quote(str(short(path)))}")
