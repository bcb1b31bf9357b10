"""`fal-flower audit`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fal_flower.cli.common import console, short
from fal_flower.config.parse import absolute

Weights = StrEnum("Weights", ["latest", "averaged", "best"])
Split = StrEnum("Split", ["test", "validation"])
Device = StrEnum("Device", ["auto", "cpu", "cuda"])


def audit(
    run_dir: Annotated[Path, typer.Argument(help="A run folder.", show_default=False)],
    full: Annotated[bool, typer.Option("--full", help="Add standard AutoAttack.")] = False,
    data: Annotated[
        str | None, typer.Option(help="Audit on this data, such as a site's own.")
    ] = None,
    weights: Annotated[Weights, typer.Option(help="Which of the run's models.")] = Weights.latest,
    split: Annotated[Split, typer.Option(help="Use validation to choose among runs.")] = Split.test,
    examples: Annotated[int, typer.Option(min=0, help="A seeded sample; 0 is all.")] = 0,
    restarts: Annotated[int, typer.Option(min=1, help="Random starts of PGD.")] = 3,
    device: Annotated[Device, typer.Option(help="auto takes a GPU if there is one.")] = Device.auto,
    out: Annotated[Path | None, typer.Option(help="Write here, not into the run folder.")] = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Import the plug-in model that the run names.")
    ] = False,
) -> None:
    """Attack a trained model harder than training did, and write audit.json."""
    from fal_flower.audit.report import CURVE, EXAMPLES, Options, audit_run
    from fal_flower.runs.manifest import AUDIT

    folder, target = Path(absolute(run_dir)), Path(absolute(out or run_dir))
    options = Options(
        full=full,
        data=data,
        weights=str(weights),
        split=str(split),
        examples=examples,
        restarts=restarts,
        device=str(device),
        trust=trust,
    )
    with console.status("Loading") as status:
        report = audit_run(folder, target, options, lambda name: status.update(f"Running {name}"))
    _summarise(report)
    console.print(f"\nWrote {AUDIT}, {CURVE} and {EXAMPLES} in {short(target)}")


def _summarise(report: dict[str, Any]) -> None:
    from fal_flower.support.plots import radius_text

    def figure(entry: dict[str, Any]) -> str:
        low, high = entry["confidence_interval"]
        return f"{entry['robust_accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"

    console.print(
        f"The {report['weights']} model on {report['examples']:,} {report['split']} examples, at "
        f"{radius_text(report['rho'], report['norm'])}. Accuracy left after each attack:"
    )
    for name, accuracy in {"clean": report["clean_accuracy"], **report["attacks"]}.items():
        console.print(f"  {name:22}{accuracy:7.1%}")
    console.print(f"\nRobust accuracy: {figure(report)}", style="bold")
    for group, worst in (("site", report["worst_client"]), ("class", report["worst_class"])):
        if worst:
            console.print(f"Worst {group}: {worst[group]}, with {figure(worst)}")
    for warning in report["warnings"]:
        console.print(warning, style="yellow")
    if report["warnings"]:
        console.print("Quote the audited figure, not the one in metrics.csv, and try --full.")
