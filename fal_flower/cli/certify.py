"""`fal-flower certify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fal_flower.cli.audit import (
    Device,
    Out,
    Rho,
    Sample,
    Split,
    Threads,
    WhichDevice,
    WhichSplit,
    show_both_bounds,
    subject_text,
)
from fal_flower.cli.common import (
    Confidence,
    Draws,
    RunDir,
    Sigma,
    Site,
    Trust,
    Weights,
    WhichWeights,
    console,
    note_people,
    resumable,
    short,
)
from fal_flower.config.parse import absolute
from fal_flower.support.progress import showing_tasks

if TYPE_CHECKING:
    from fal_flower.audit.certificates.record import Certificate


def certify(
    run_dir: RunDir,
    rho: Rho = None,
    norm: Annotated[
        str | None,
        typer.Option(
            help="The attack's norm: linf (proved by bound propagation) or l2 (by randomized "
            "smoothing). By default, the run's."
        ),
    ] = None,
    quick: Annotated[
        bool,
        typer.Option(
            "--quick",
            help="For linf, use interval bounds only. This is faster, but may prove less.",
        ),
    ] = False,
    sigma: Sigma = None,
    draws: Draws = None,
    confidence: Confidence = None,
    data: Annotated[
        str | None,
        typer.Option(
            help="Certify on the data at this path, such as one site's. By default, the run's data."
        ),
    ] = None,
    weights: WhichWeights = Weights.latest,
    split: WhichSplit = Split.test,
    examples: Sample = 0,
    device: WhichDevice = Device.auto,
    threads: Threads = 0,
    out: Out = None,
    trust: Trust = False,
    site: Site = None,
) -> None:
    """Prove a lower bound on a model's accuracy under attack, and write certificate.json."""
    with resumable(), showing_tasks() as show:
        from fal_flower.audit.certificates.record import PLOT
        from fal_flower.audit.certificates.run_certificate import CertifyOptions, certify_run

        options = CertifyOptions(
            rho=rho,
            norm=norm,
            quick=quick,
            sigma=sigma,
            draws=draws,
            confidence=confidence,
            data=data,
            weights=str(weights),
            split=str(split),
            examples=examples,
            device=str(device),
            threads=threads,
            trust=trust,
            site=site,
        )
        target = Path(absolute(out)) if out else None
        record, target = certify_run(Path(absolute(run_dir)), target, options, show)
    _summarise(record)
    if record.method == "smoothing":
        console.print(
            f"This certifies the vote that `fal-flower predict --vote` takes, and not the network "
            f"alone. Each example's certificate holds with {100 * (record.confidence or 0):g}% "
            f"confidence."
        )
    elif not show_both_bounds(target):
        console.print("The true robust accuracy is at least this. An audit bounds it from above.")
    for warning in record.warnings:
        console.print(warning, style="yellow")
    console.print(f"\nWrote {record.FILE} and {PLOT} in {short(target)}")


def _summarise(record: "Certificate") -> None:
    heading, figure = subject_text(record), "Certified accuracy"
    if record.draws:
        heading += f" Its vote has {record.draws:,} draws with sigma {record.sigma:g}."
        figure += " of the vote"
    console.print(heading)
    lines = {
        "clean": record.clean_accuracy,
        "abstained": record.abstained,
        "interval bounds": record.interval_accuracy,
        "with linear bounds": record.certified_accuracy if record.method == "crown" else None,
    }
    for name, share in lines.items():
        if share is not None:
            console.print(f"  {name:22}{share:7.1%}")
    low, high = record.confidence_interval
    console.print(
        f"\n{figure}: {record.certified_accuracy:.1%} (95% interval {low:.1%} to {high:.1%})",
        style="bold",
    )
    note_people(record.people, record.examples)
    console.print(f"Balanced over classes: {record.balanced_certified_accuracy:.1%}")
    for group, entries in (("site", record.by_client), ("class", record.by_class)):
        if len(entries) > 1:
            worst = min(entries, key=lambda entry: entry["certified_accuracy"])
            console.print(f"Worst {group}: {worst[group]}, with {worst['certified_accuracy']:.1%}")
