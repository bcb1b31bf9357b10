"""`metrics.csv` and `clients.csv`."""

import csv
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from fal_flower import files
from fal_flower.config.schema import Config
from fal_flower.errors import InputError

Row: TypeAlias = dict[str, float | str]

METRICS, CLIENTS = "metrics.csv", "clients.csv"

_METRIC_COLUMNS = (
    "round",
    "train_robust_accuracy",
    "test_robust_accuracy",
    "robust_gap",
    "train_clean_accuracy",
    "test_clean_accuracy",
    "train_robust_loss",
    "test_robust_loss",
    "loss_gap",
    "clients_evaluated",
    "elapsed_seconds",
)
_VALIDATION_COLUMNS = (
    "validation_robust_accuracy",
    "validation_clean_accuracy",
    "validation_robust_loss",
)
_CLIENT_COLUMNS = ("round", "client", "status", "examples", "adversarial_loss", "weight")


@dataclass(frozen=True)
class Table:
    """A CSV file of numbers and plain words, whose first column is the round."""

    path: Path
    columns: Sequence[str]

    def append(self, rows: Iterable[Row]) -> None:
        lines = [",".join(str(row.get(name, "")) for name in self.columns) + "\n" for row in rows]
        if lines:
            files.append(self.path, "".join(lines).encode())

    def committed(self, wanted: Mapping[int, int], optional: int | None = None) -> list[str]:
        """Return the header and the whole rows of the `wanted` rounds, each with that many rows.

        Only the `optional` round may be absent.
        """
        header = ",".join(self.columns)
        text = self.path.read_text("utf-8-sig", "replace") if self.path.exists() else ""
        lines = text.split("\n")[:-1]  # what follows the last newline is torn
        rounds = {str(number): count for number, count in wanted.items()}
        rows = [line for line in lines[1:] if line.partition(",")[0] in rounds]
        found = Counter(row.partition(",")[0] for row in rows)
        for number, count in rounds.items():
            if found[number] != count and (found[number] or number != str(optional)):
                raise InputError(
                    f"{self.path} is damaged: round {number} has {found[number]} rows, not {count}"
                )
        if rows and lines[0] != header:
            raise InputError(f"{self.path} is damaged: its columns have changed")
        return [header, *rows]

    def rewrite(self, lines: list[str]) -> None:
        files.replace(self.path, "".join(f"{line}\n" for line in lines).encode())


def metrics_table(folder: Path, config: Config) -> Table:
    extra = _VALIDATION_COLUMNS if config.validation_share else ()
    return Table(folder / METRICS, _METRIC_COLUMNS + extra)


def clients_table(folder: Path) -> Table:
    return Table(folder / CLIENTS, _CLIENT_COLUMNS)


def read_metrics(folder: Path) -> list[dict[str, float]]:
    with (folder / METRICS).open(newline="") as file:
        return [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
