"""Certify a run folder, and write `certificate.json` with its plot."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clients.voting import Vote
from fal_flower.assembly.client import to_examples
from fal_flower.audit.certificates.both import check_against_audits, write_certificate
from fal_flower.audit.certificates.journal import Journal
from fal_flower.audit.certificates.proving import Method, prove
from fal_flower.audit.certificates.record import PROGRESS, Certificate
from fal_flower.audit.run_audit import Options, Subject, run_threat, subject_of
from fal_flower.runs.manifest import CERTIFICATE, OTHER_AUDITS, read_manifest
from fal_flower.runs.stores import run_folder
from fal_flower.support.errors import RunError
from fal_flower.support.events import Show, unseen
from fal_flower.support.files import check_writable


@dataclass(frozen=True, kw_only=True)
class CertifyOptions(Method, Options):
    pass


def certify_run(
    folder: Path, out: Path | None, options: CertifyOptions, show: Show = unseen
) -> tuple[Certificate, Path]:
    """Return the certificate, and the folder that it was written to."""
    manifest = read_manifest(folder := run_folder(folder))
    vote = options.vote(*run_threat(manifest, options), manifest.config)
    subject = subject_of(folder, options)
    found, rows = subject.held_out, subject.rows
    variant = _variant(folder, subject, vote)
    check_writable(place := out or (folder / OTHER_AUDITS / variant if variant else folder))
    record, proofs = prove(
        subject.model,
        to_examples(found.examples[rows], manifest),
        manifest.classes,
        rho=subject.rho,
        vote=vote,
        movable=manifest.input.movable,
        seed=manifest.config.seed,
        method=options,
        show=show,
        people=subject.people,
        journal=Journal(place / PROGRESS, list(subject.fields.values())),
    )
    reached = (proofs.radii[:, None] >= list(record.curve)[1:]).sum(1)
    outcomes = subject.outcomes(reached.tolist())
    record = record.model_copy(update=subject.fields | {"variant": variant, "outcomes": outcomes})
    record.warnings += found.warnings
    if found.clients is not None:
        record.by_client = [
            {"client": client, "site": manifest.sites[client]}
            | proofs.figures(record.rho, found.clients[rows] == client)
            for client in np.unique(found.clients[rows]).tolist()
        ]
    try:
        check_against_audits(record, folder, place)
    except RunError:
        (place / PROGRESS).unlink()  # a rerun must not reuse refuted proofs
        raise
    write_certificate(place, record)
    (place / PROGRESS).unlink()
    return record, place


def _variant(folder: Path, subject: Subject, vote: Vote | None) -> str:
    """The run's own vote gives way only to one of as many draws, or to one of newer weights."""
    config, names = subject.manifest.config, [subject.variant]
    if vote:
        trained = config.attack == "gaussian" and vote.sigma == config.noise_sigma
        names += [f"sigma-{vote.sigma:g}"] * (not trained)
        names += [f"confidence-{vote.confidence:g}"] * (vote.confidence != Vote.confidence)
        with suppress(OSError, ValueError):
            variant = "_".join(filter(None, names))
            place = folder / OTHER_AUDITS / variant if variant else folder
            kept = Certificate.model_validate_json((place / CERTIFICATE).read_bytes())
            if kept.weights_sha256 == subject.digest and (kept.draws or 0) > vote.draws:
                names.append(f"{vote.draws}-draws")
    return "_".join(filter(None, names))
