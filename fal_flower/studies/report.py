"""Write the tables, the figures and the page for studies and runs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import pandas as pd

from fal_flower.studies import page
from fal_flower.studies.collect import Results, collect
from fal_flower.studies.compare import summarise, weigh_claims
from fal_flower.studies.figures import study_figures
from fal_flower.support import files
from fal_flower.support.errors import InputError
from fal_flower.support.plots import save
from fal_flower.support.wording import inert

PAGE = "report.html"


class Tables(NamedTuple):
    results: pd.DataFrame
    summary: pd.DataFrame
    claims: pd.DataFrame


def write_report(folders: Sequence[Path], out: Path) -> list[tuple[Results, Tables]]:
    studies = collect(folders)
    if all(study.rows.empty for study in studies):
        notes = [note for study in studies for note in study.notes]
        raise InputError("\n".join(["no run has finished, so there is nothing to report", *notes]))
    out.mkdir(parents=True, exist_ok=True)
    reported, sections = [], []
    drawn: set[str] = set()
    for study in studies:
        tables, figures = Tables(study.rows, study.rows, study.rows), []
        if len(study.rows):
            tables = Tables(
                study.rows, summarise(study.rows), weigh_claims(study.rows, study.index.claims)
            )
            with matplotlib.rc_context({"text.parse_math": False}):  # names are plain text
                for factor, figure in study_figures(study):
                    name = _file_name(f"{study.index.title} {factor}", drawn)
                    figures.append(out / f"{name}.png")
                    save(figure, out / f"{name}.png")
                    save(figure, out / f"{name}.pdf")
        reported.append((study, tables))
        sections.append(
            page.section(study.index.title, study.notes, tables.summary, tables.claims, figures)
        )
    for name in Tables._fields:
        if parts := [part for _, tables in reported if len(part := getattr(tables, name))]:
            table = pd.concat(parts).map(lambda c: inert(c) if isinstance(c, str) else c)
            files.replace(
                out / f"{name}.csv", table.to_csv(index=False, float_format="%.6g").encode()
            )
    files.replace(out / PAGE, page.page(sections).encode())
    return reported


def _file_name(title: str, taken: set[str]) -> str:
    name = re.sub(r"\W+", "-", title.lower()).strip("-")[:60] or "study"
    while name in taken:
        name += "-again"
    taken.add(name)
    return name
