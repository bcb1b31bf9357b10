"""Audit a run folder, and write `audit.json` with its figures."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

from fal_flower.audit.certificates.both import check_certificates, draw_together
from fal_flower.audit.examine import examine
from fal_flower.audit.record import Audit, audit_figures, worst
from fal_flower.audit.run_subject import Options, RunSubject, subject_of
from fal_flower.audit.writing import write_audit
from fal_flower.runs.manifest import AUDIT
from fal_flower.support.events import Show, unseen
from fal_flower.support.files import check_writable


def audit_run(
    folder: Path, out: Path | None, options: Options, show: Show = unseen
) -> tuple[Audit, Path]:
    """Return the audit, and the folder that it was written to."""
    subject = subject_of(folder, options)
    places = [out] if out else _places(subject)
    for place in places:
        check_writable(place)
    record, verdict = examine(subject, options, show)
    figures = partial(audit_figures, verdict, subject.people)
    results = subject.results(verdict.search.robust.tolist(), figures)
    record = record.model_copy(update=results | {"variant": subject.variant})
    record.warnings += subject.held_out.warnings
    config, kind, names = (
        subject.manifest.config,
        subject.manifest.input,
        subject.manifest.class_names,
    )
    is_secret = config.protects_examples and bool(options.data or not config.built_in)
    if is_secret:
        record.warnings.append(
            "These figures are exact, so the run's privacy guarantee does not cover them. Do not "
            "share the audit's files with the run's folder"
        )
    if record.by_client:
        record.worst_client = worst(record.by_client)
    for place in places:
        write_audit(place, record, verdict, kind, names, shows_examples=not is_secret)
    check_certificates(record, subject.folder, places[0])
    for place in places:
        draw_together(place)
    return record, places[0]


def _places(subject: RunSubject) -> list[Path]:
    """The run's own audit gives way only to one as strong, or to one of newer weights."""
    folder, options, variant = subject.folder, subject.options, subject.variant
    earlier = {}
    with suppress(OSError, ValueError, TypeError):
        earlier = dict(json.loads((folder / AUDIT).read_bytes()))
    if not variant:
        kept = (earlier.get("level"), earlier.get("variant"), earlier.get("weights_sha256"))
        weaker = kept == ("full", "", subject.digest) and not options.full
        return [subject.place("default") if weaker else folder]
    place = subject.place(f"{variant}_full" if options.full else variant)
    has_own = earlier and not earlier.get("variant")
    of_one_site = options.site is not None and subject.manifest.own_site is None
    if has_own or of_one_site or not subject.has_own_threat:
        return [place]
    return [place, folder]  # until the run has its own audit, its folder shows this one
