"""Audit a run folder, and write `audit.json` with its figures."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fal_flower.assembly.client import to_examples
from fal_flower.audit import held_out
from fal_flower.audit.certificates.both import check_certificates, draw_together
from fal_flower.audit.examine import RESTARTS, Effort, examine, threat
from fal_flower.audit.held_out import HeldOut
from fal_flower.audit.record import Audit, by_group, worst
from fal_flower.audit.writing import write_audit
from fal_flower.config.values import OBJECT
from fal_flower.data.signal_arrays import in_raw_unit
from fal_flower.runs.checkpoint import WEIGHT_FILES
from fal_flower.runs.loading import Architecture, client_of, load_model
from fal_flower.runs.manifest import AUDIT, OTHER_AUDITS, Manifest, read_manifest
from fal_flower.runs.stores import run_folder
from fal_flower.support.errors import InputError
from fal_flower.support.events import Show, unseen
from fal_flower.support.files import check_writable


@dataclass(frozen=True, kw_only=True)
class Options(Effort):
    rho: float | str | None = None
    norm: str | None = None
    data: str | None = None
    weights: str = "latest"
    split: str = "test"
    trust: bool = False
    model: Architecture | None = None
    site: str | int | None = None


@dataclass(frozen=True)
class Subject:
    """The model, the examples and the threat that an audit or a certificate is about."""

    manifest: Manifest
    options: Options
    model: nn.Module
    digest: str
    held_out: HeldOut
    rows: NDArray[np.intp]
    rho: float
    norm: str

    @property
    def variant(self) -> str:
        sample = len(self.rows) if len(self.rows) < len(self.held_out.examples) else 0
        return variant_name(self.manifest, self.options, self.rho, self.norm, self.held_out, sample)

    @cached_property
    def fields(self) -> dict[str, Any]:
        """How a record names its subject."""
        manifest, options = self.manifest, self.options
        client, value_range = client_of(manifest, options.site), manifest.input.value_range
        return {
            "raw_rho": in_raw_unit(self.rho, value_range) if value_range else None,
            "weights": options.weights,
            "weights_sha256": self.digest,
            "round": manifest.best_round
            if options.weights == "best"
            else manifest.rounds_completed,
            "data": options.data or manifest.config.dataset,
            "split": options.split,
            "site": None if client is None else manifest.sites[client],
            "fingerprint": self.held_out.fingerprint,
        }

    @cached_property
    def people(self) -> NDArray[np.intp]:
        return self.held_out.examples.people()[0][self.rows]

    def outcomes(self, digits: Sequence[int]) -> str:
        """Give each of the `rows` its digit, and every other held-out example a dash."""
        marks = np.full(len(self.held_out.examples), "-")
        marks[self.rows] = [str(int(digit)) for digit in digits]
        return "".join(marks)


def subject_of(folder: Path, options: Options) -> Subject:
    manifest = read_manifest(folder)
    client, threat = client_of(manifest, options.site), run_threat(manifest, options)
    model, digest = audited_model(folder, options)
    found = held_out.gather(manifest, options.data, options.split, client)
    rows = options.rows(len(found.examples), manifest.config.seed)
    return Subject(manifest, options, model, digest, found, rows, *threat)


def audit_run(
    folder: Path, out: Path | None, options: Options, show: Show = unseen
) -> tuple[Audit, Path]:
    """Return the audit, and the folder that it was written to."""
    subject = subject_of(folder := run_folder(folder), options)
    manifest, found, rows = subject.manifest, subject.held_out, subject.rows
    places = [out] if out else _places(folder, subject)
    for place in places:
        check_writable(place)
    record, verdict = examine(
        subject.model,
        to_examples(found.examples[rows], manifest),
        manifest.classes,
        rho=subject.rho,
        norm=subject.norm,
        movable=manifest.input.movable,
        seed=manifest.config.seed,
        effort=options,
        show=show,
        people=subject.people,
    )
    own = {"variant": subject.variant, "outcomes": subject.outcomes(verdict.search.robust.tolist())}
    record = record.model_copy(update=subject.fields | own)
    record.warnings += found.warnings
    if found.clients is not None:
        numbers = range(len(manifest.sites))
        sites = by_group(verdict, subject.people, found.clients[rows], "client", numbers)
        record.by_client = [entry | {"site": manifest.sites[entry["client"]]} for entry in sites]
        record.worst_client = worst(record.by_client)
    for place in places:
        write_audit(place, record, verdict, manifest.input, manifest.class_names)
    check_certificates(record, folder, places[0])
    for place in places:
        draw_together(place)
    return record, places[0]


def run_threat(manifest: Manifest, options: Options, *, needed: bool = True) -> tuple[float, str]:
    """Return the radius and the norm. The radius may be 0 only if no attack is `needed`."""
    config = manifest.config
    asked = config.radius if options.rho is None else options.rho
    rho, norm = threat(asked, options.norm or config.norm, needed=needed)
    if norm != config.norm and options.rho is None:
        raise InputError(f"the run's radius is for norm={config.norm}; give --rho for {norm} too")
    if rho and manifest.input.movable == []:
        raise InputError("an attacker can change no column of this run's table")
    return rho, norm


def audited_model(folder: Path, options: Options) -> tuple[nn.Module, str]:
    """Return the model, and the SHA-256 of its file."""
    path = folder / WEIGHT_FILES.get(options.weights, "")  # `load_model` refuses a wrong name

    def digest() -> str:
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""

    before = digest()
    model = load_model(
        folder, weights=options.weights, trust=options.trust, model=options.model, site=options.site
    )
    if digest() != before:
        raise InputError(f"{path} changed while it was being read; wait until its run has ended")
    return model, before


def variant_name(
    manifest: Manifest,
    options: Options,
    rho: float,
    norm: str,
    found: HeldOut,
    sample: int,
) -> str:
    """Name what sets an audit apart from the run's own. A `sample` of 0 is all examples."""
    config, data = manifest.config, options.data or ""
    stem = re.sub(r"\W+", "-", Path(data.removeprefix(OBJECT)).stem)[:40]
    fingerprint = "" if found.whole else found.fingerprint[:6]
    client = client_of(manifest, options.site)
    site = "" if client is None or manifest.own_site is not None else manifest.site_label(client)
    differences = {
        site: bool(site),
        f"{norm}-{rho:.6g}": (rho, norm) != (config.radius, config.norm),
        f"{stem}-{fingerprint}": not found.whole,
        options.weights: options.weights != "latest",
        options.split: options.split != "test",
        f"{sample}-examples": bool(sample),
        f"{options.restarts}-restarts": options.restarts != RESTARTS,
        "quick": options.quick,
    }
    return "_".join(name for name, differs in differences.items() if differs)


def _places(folder: Path, subject: Subject) -> list[Path]:
    """The run's own audit gives way only to one as strong, or to one of newer weights."""
    manifest, options, variant = subject.manifest, subject.options, subject.variant
    earlier = {}
    with suppress(OSError, ValueError, TypeError):
        earlier = dict(json.loads((folder / AUDIT).read_bytes()))
    if not variant:
        kept = (earlier.get("level"), earlier.get("variant"), earlier.get("weights_sha256"))
        weaker = kept == ("full", "", subject.digest) and not options.full
        return [folder / OTHER_AUDITS / "default" if weaker else folder]
    same_threat = (subject.rho, subject.norm) == (manifest.config.radius, manifest.config.norm)
    if options.site is not None and manifest.own_site is None:  # it is never the run's own audit
        same_threat = False
    # Until the run has its own audit, its folder shows this one.
    has_own = earlier and not earlier.get("variant")
    name = variant + "_full" * options.full
    return [folder / OTHER_AUDITS / name, *([] if has_own or not same_threat else [folder])]
