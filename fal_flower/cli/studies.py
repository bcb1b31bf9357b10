"""`fal-flower sweep` and `fal-flower report`."""

from pathlib import Path
from typing import Annotated

import typer

from fal_flower.cli.common import (
    Engine,
    GpuShare,
    RayAddress,
    Workers,
    console,
    print_table,
    resumable,
    short,
    warn,
)
from fal_flower.config.parse import absolute, split_words
from fal_flower.launch.placement import Placement
from fal_flower.support.errors import InputError, RunError
from fal_flower.support.wording import duration


def sweep(
    study_file: Annotated[Path, typer.Argument(metavar="STUDY.toml", show_default=False)],
    out: Annotated[Path, typer.Option(help="A folder for the runs. Studies may share one.")],
    keys: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value ...]", help="Over the study's keys.")
    ] = None,
    workers: Workers = None,
    gpu_share: GpuShare = None,
    ray_address: RayAddress = None,
    engine: Engine = "ray",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check every run, estimate the time, and stop.")
    ] = False,
) -> None:
    """Run every arm of a study with the same seeds, then report. The same command resumes it."""
    from fal_flower.studies.plan import plan_study

    stray, overrides = split_words(keys or ())
    if stray:
        raise InputError(f"cannot read {stray!r}: give one study file, and then key=value")
    placement, folder = Placement(engine, workers, gpu_share, ray_address), Path(absolute(out))
    study = plan_study(Path(absolute(study_file)), overrides, folder)
    warn(study.warnings)
    from fal_flower.studies.sweep import check_study, run_study
    from fal_flower.support.progress import showing_progress

    with console.status("Checking every run"):
        seconds = check_study(study, placement)
    console.print(
        f"{len(study.index.arms)} arms and {len(study.configs)} runs, with about "
        f"{duration(seconds)} of training left" + (", and their audits" if study.audit else "")
    )
    if dry_run:
        return
    with resumable():
        failures = run_study(study, folder, placement, showing_progress)
    if len(failures) < len(study.configs):
        report([folder])
    if failures:
        lines = (f"  {name}: {reason}" for name, reason in failures.items())
        raise RunError("\n".join([f"{len(failures)} of {len(study.configs)} runs failed:", *lines]))


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(
            metavar="DIR ...",
            help="A sweep's folder or one NAME.study.json in it, a run, or a folder of runs.",
            show_default=False,
        ),
    ],
    out: Annotated[Path | None, typer.Option(help="By default, report/ in the first DIR.")] = None,
) -> None:
    """Write tables, figures and a page that compare runs."""
    from fal_flower.studies import page
    from fal_flower.studies.report import PAGE, write_report

    paths = [Path(absolute(folder)) for folder in folders]
    home = paths[0].parent if paths[0].is_file() else paths[0]
    target = Path(absolute(out or home / "report"))
    for study, tables in write_report(paths, target):
        console.print(f"\n{study.index.title}", style="bold")
        if len(tables.summary):
            print_table(page.summary_cells(tables.summary))
        if len(tables.claims):
            _print_claims(page.claim_cells(tables.claims)[1:])
        for note in study.notes:
            console.print(note, style="yellow")
    console.print(f"\nWrote {short(target / PAGE)}, with its tables and figures beside it")


def _print_claims(cells: list[list[str]]) -> None:
    """As lines, since the page's table is too wide for a terminal."""
    for pair in zip(cells[::2], cells[1::2], strict=True):
        console.print(f"\n{pair[0][0]} {pair[1][0]}")
        for _, basis, _, gap, interval, test, verdict in pair:
            figures = f"gap {gap} ({interval or 'one seed'}), robust test {test}"
            console.print(f"  at equal {basis:18}{verdict:13} {figures if gap else 'no pairs'}")
