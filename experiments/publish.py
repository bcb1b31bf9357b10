"""Copy finished studies to `experiments/results`, and rewrite the tables of `docs/results.md`."""

import re
import shutil
import tempfile
from pathlib import Path

import pandas as pd
import typer

from fal_flower.studies import page
from fal_flower.studies.collect import collect
from fal_flower.studies.index import SUFFIX
from fal_flower.studies.report import write_report

RESULTS = Path(__file__).with_name("results")
DOCUMENT = RESULTS.parents[1] / "docs/results.md"

_TABLE = re.compile(r"(<!-- (summary|validation|claims): ([\w -]+?) -->\n)(?:\|.*\n)*")


def publish(index: Path, target: Path) -> None:
    """Leave out times, which depend on the machine's load, and curves of a single point."""
    with tempfile.TemporaryDirectory() as folder:
        ((study, _),) = write_report([index], Path(folder))
        unwanted = ["*.html"] if study.rows["round"].nunique() > 1 else ["*.html", "*.png", "*.pdf"]
        for path in Path(folder).glob("*.csv"):
            table = pd.read_csv(path, dtype=str).drop(columns="elapsed_seconds", errors="ignore")
            table.to_csv(path, index=False)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns(*unwanted))


def with_tables(text: str) -> str:
    """Put a table under each comment such as `<!-- claims: STUDY STUDY -->`."""

    def table(marker: re.Match[str]) -> str:
        comment, kind, studies = marker.groups()
        file = "claims.csv" if kind == "claims" else "summary.csv"
        rows = pd.concat(pd.read_csv(RESULTS / name / file) for name in studies.split())
        if kind == "validation":
            rows = rows.filter(regex="^(arm|seeds|train_|validation_)")
        head, *body = page.claim_cells(rows) if kind == "claims" else page.summary_cells(rows)
        return comment + "".join(
            f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body)
        )

    return _TABLE.sub(table, text)


def main(sweeps: Path = Path("runs/studies")) -> None:
    for index in sorted(sweeps.glob(f"*{SUFFIX}")):
        name, (study,) = index.name.removesuffix(SUFFIX), collect([index])
        runs = sum(len(arm.runs) for arm in study.index.arms)
        if study.rows.empty or study.rows.groupby(["arm", "seed"]).ngroups < runs:
            print(f"{name} is unfinished")
        else:
            publish(index, RESULTS / name)
            print(f"{name} is published")
    DOCUMENT.write_text(with_tables(DOCUMENT.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    typer.run(main)
