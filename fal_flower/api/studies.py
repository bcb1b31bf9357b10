"""`fal_flower.sweep` and `fal_flower.report`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from fal_flower.api.object_keys import with_references, without_data_hash
from fal_flower.config.parse import absolute
from fal_flower.launch.placement import Placement
from fal_flower.plugins.objects import holding
from fal_flower.studies.collect import Results, collect
from fal_flower.studies.plan import plan_study
from fal_flower.studies.report import page, table_text
from fal_flower.studies.report.writing import Tables, together, write_report
from fal_flower.support import pages
from fal_flower.support.errors import InputError, RunError
from fal_flower.support.progress import note, showing_progress, warn
from fal_flower.support.signals import unwinding_first
from fal_flower.support.wording import counted, duration


@dataclass(frozen=True, eq=False)
class StudyResult:
    """A report's folder, and its CSV files as DataFrames."""

    path: Path
    results: pd.DataFrame = field(repr=False)
    summary: pd.DataFrame = field(repr=False)
    claims: pd.DataFrame = field(repr=False)
    settings: pd.DataFrame = field(repr=False)
    studies: list[tuple[Results, Tables]] = field(repr=False)
    failures: dict[str, str] = field(default_factory=dict)
    """A sweep's failed runs, by arm and seed."""
    runs: int = 0

    def _repr_html_(self) -> str:
        return pages.table(table_text.summary_cells(self.summary), page.measures(self.summary))


def report(
    *folders: str | Path, out: str | Path | None = None, target: float | None = None
) -> StudyResult:
    """Compare sweeps or runs in tables, figures and an HTML page, as `fal-flower report` does.

    `out` is by default `report/` in the first folder. `target` is a robust test accuracy, such as
    0.25, and the report gives the compute needed to reach it. The result holds the tables as
    DataFrames: `results`, `summary`, `claims` and `settings`.
    """
    if not (paths := [Path(absolute(getattr(each, "path", each))) for each in folders]):
        raise InputError("give at least one folder to report on")
    home = paths[0].parent if paths[0].is_file() else paths[0]
    path, studies = Path(absolute(out or home / "report")), collect(paths)
    tables = write_report(studies, path, target)
    return StudyResult(path, *together(tables), list(zip(studies, tables, strict=True)))


def sweep(
    study: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    jobs: int = 1,
    engine: str = "ray",
    workers: int | None = None,
    gpu_share: float | None = None,
    ray_address: str | None = None,
    **keys: Any,
) -> StudyResult:
    """Train and compare the configs of a study, or resume it, as `fal-flower sweep` does.

    `study` is a TOML file or a dict of the same entries, and `out` is the folder for the runs.
    `jobs` runs train at once. `keys` override the study's keys. They, and the keys and arms of a
    dict, may hold Python objects, as in `run`. Each failed run prints a warning and is listed in
    the result's `failures`. Raises `RunError` if every run fails.
    """
    placement = Placement(engine, workers, gpu_share, ray_address)
    with unwinding_first():
        result = swept(study, Path(absolute(out)), keys, placement, jobs)
    assert result is not None
    warn(f"{name}: {reason}" for name, reason in result.failures.items())
    return result


def swept(
    source: str | Path | Mapping[str, Any],
    out: Path,
    keys: Mapping[str, Any],
    placement: Placement,
    jobs: int,
    *,
    dry_run: bool = False,
) -> StudyResult | None:
    held: dict[str, Any] = {}
    keys = with_references(keys, held)
    entries = _study_with_references(source, held) if isinstance(source, Mapping) else None
    path = Path("study") if isinstance(source, Mapping) else Path(absolute(source))
    with holding(held):
        study = plan_study(path, keys, out, entries, partial(without_data_hash, held=held))
    note(study.choices)
    warn(study.warnings)
    from fal_flower.studies import sweep as running

    placement = running.placement_of_a_job(placement, jobs)
    with holding(held):
        seconds = running.check_study(study, placement, jobs)
        size = f"{counted(len(study.index.arms), 'arm')} and {counted(len(study.configs), 'run')}"
        audits = ", and their audits" if study.audit else ""
        print(f"{size}, with about {duration(seconds)} of training left{audits}", flush=True)
        if dry_run:
            return None
        with running.holding_folder(out):
            failures = running.run_study(study, out, placement, showing_progress, jobs)
            if len(failures) == len(study.configs):
                raise failed(failures, len(failures))
            return replace(report(out), failures=failures, runs=len(study.configs))


def failed(failures: Mapping[str, str], runs: int) -> RunError:
    lines = (f"  {name}: {reason}" for name, reason in failures.items())
    return RunError("\n".join([f"{len(failures)} of {runs} runs failed:", *lines]))


def _study_with_references(study: Mapping[str, Any], held: dict[str, Any]) -> dict[str, Any]:
    entries = dict(study)
    if isinstance(study.get("keys"), Mapping):
        entries["keys"] = with_references(study["keys"], held)
    if isinstance(study.get("arms"), Mapping):
        entries["arms"] = {
            name: with_references(own, held) if isinstance(own, Mapping) else own
            for name, own in study["arms"].items()
        }
    for part in ("grid", "vary"):
        if isinstance(study.get(part), Mapping):
            entries[part] = {
                key: [with_references({key: v}, held)[key] for v in values]
                if isinstance(values, list)
                else values
                for key, values in study[part].items()
            }
    return entries
