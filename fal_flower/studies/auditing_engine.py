"""A sweep's audit of one run. As a program, this is an engine that audits what it trains."""

from dataclasses import replace
from pathlib import Path

from fal_flower.config.schema import Config
from fal_flower.plugins import objects
from fal_flower.runs.manifest import read_manifest
from fal_flower.studies.collect import read_audit, tested_clients
from fal_flower.support.events import Emit, Event


def audit(config: Config, emit: Emit) -> None:
    """It takes the run's number of threads, so that its bytes never depend on the load."""
    from fal_flower.audit.folder import Options, audit_run

    folder = Path(config.out)
    if (done := read_audit(folder)) is None or done["variant"] or done["level"] == "quick":
        emit(Event("note", "Auditing"))
        model = objects.HELD.get(config.model)
        options = Options(trust=True, model=model, threads=config.threads, device=config.device)
        audits: list[tuple[Path | None, Options]] = [(folder, options)]
        if (manifest := read_manifest(folder)).local:
            sites = (manifest.sites[client] for client in tested_clients(folder, manifest))
            audits = [(None, replace(options, site=site)) for site in sites]
        for out, own in audits:
            for warning in audit_run(folder, out, own)[0].warnings:
                emit(Event("warning", warning))


if __name__ == "__main__":
    from fal_flower.launch.engine import serve

    serve(audit)
