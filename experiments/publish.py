"""Copy finished studies to `experiments/results`, and rewrite the tables of `docs/results.md`."""

import shutil
import tempfile
from pathlib import Path

import pandas as pd
import typer

from experiments.ranking import ranking_figure
from experiments.tables import AUDITED, RESULTS, last_rounds, study_of, with_tables
from fal_flower.studies.index import SUFFIX
from fal_flower.studies.report import write_report
from fal_flower.support.errors import InputError
from fal_flower.support.plots import save

DOCUMENT = RESULTS.parents[1] / "docs/results.md"


def publish(index: Path, target: Path) -> None:
    """Leave out times, which depend on the machine's load, and curves of a single point."""
    planned = study_of(target.name)
    runs = sum(len(arm.runs) for arm in planned.index.arms)
    with tempfile.TemporaryDirectory() as folder:
        ((study, _),) = write_report([index], Path(folder))
        evaluations = study.rows.groupby(["arm", "seed"]).size()
        if len(evaluations) < runs:
            raise InputError(f"{len(evaluations)} of its {runs} runs have finished")
        if planned.audit and (audited := study.rows[AUDITED].count()) < runs:
            raise InputError(f"{audited} of its {runs} runs are audited")
        unwanted = ["*.html"] if evaluations.min() > 1 else ["*.html", "*.png", "*.pdf"]
        for path in Path(folder).glob("*.csv"):
            table = pd.read_csv(path, dtype=str).drop(columns="elapsed_seconds", errors="ignore")
            if not planned.audit:  # another study may have audited a run that both share
                table = table.drop(columns=table.filter(like=AUDITED).columns)
            table.to_csv(path, index=False)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns(*unwanted))
    if planned.audit:
        figure = ranking_figure(study.index.title, last_rounds(target.name))
        save(figure, target / "ranking.png")
        save(figure, target / "ranking.pdf")


def main(sweeps: Path = Path("runs/studies")) -> None:
    for index in sorted(sweeps.glob(f"*{SUFFIX}")):
        name = index.name.removesuffix(SUFFIX)
        try:
            publish(index, RESULTS / name)
        except InputError as error:
            print(f"{name} is left out: {error}")
        else:
            print(f"{name} is published")
    DOCUMENT.write_text(with_tables(DOCUMENT.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    typer.run(main)
