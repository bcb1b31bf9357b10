"""A table as DuckDB reads it: its headings, and its rows a chunk at a time."""

import glob
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import duckdb
import pandas as pd

from fal_flower.data.columns import column_key
from fal_flower.data.limits import MAX_COLUMNS, MAX_ROWS
from fal_flower.support.errors import InputError

_TITLE_ROWS = 30
_CHUNK_CELLS = 2**18
_NUMBERS = ("int", "float", "double", "decimal")
_NESTED = ("list", "array", "struct", "map", "union", "blob")


@dataclass(frozen=True)
class Sheet:
    """In SQL the columns are `c0`, `c1` and so on, so that no heading is ever part of a query."""

    name: str
    headings: list[str]
    rows: duckdb.DuckDBPyRelation
    first_row: int = 1
    """The number that the first row of data has in a spreadsheet."""
    folder: Path = Path()

    @classmethod
    def open(cls, path: Path, some_headings: Collection[str]) -> Self:
        """A CSV file's header is its first row with one of those headings, below any title."""
        pattern = glob.escape(str(path.absolute()))
        with _explained(str(path)):
            if path.suffix.lower() in (".parquet", ".pq"):
                rows = _connect().read_parquet(pattern, hive_partitioning=False)
                return cls._of(str(path), rows.columns, rows, folder=path.parent)
            rows = _connect().read_csv(
                pattern,
                header=False,
                all_varchar=True,
                null_padding=True,
                parallel=False,
                quotechar='"',
                escapechar='"',
                comment="",
                hive_partitioning=False,
                buffer_size=2**22,
            )
            top = [[cell or "" for cell in row] for row in rows.limit(_TITLE_ROWS).fetchall()]
        if not top:
            raise InputError(f"{path} is empty")
        above = _header_row(top, set(map(column_key, some_headings)))
        rows = rows.limit(MAX_ROWS + 1, offset=above + 1)
        return cls._of(str(path), top[above], rows, first_row=above + 2, folder=path.parent)

    @classmethod
    def in_memory(cls, frame: pd.DataFrame, name: str) -> Self:
        with _explained(name):
            rows = _connect().from_df(frame.set_axis(range(frame.shape[1]), axis=1))
            return cls._of(name, list(map(str, frame.columns)), rows)

    @classmethod
    def _of(cls, name: str, headings: Sequence[str], rows: Any, **more: Any) -> Self:
        if len(headings) > MAX_COLUMNS:
            raise InputError(f"{name} has {len(headings):,} columns; the limit is {MAX_COLUMNS:,}")
        rows = rows.project(", ".join(f"#{i + 1} AS c{i}" for i in range(len(headings))))
        return cls(name, [" ".join(heading.split()) for heading in headings], rows, **more)

    def place(self, heading: str) -> int | None:
        key = column_key(heading)
        found = [place for place, own in enumerate(self.headings) if column_key(own) == key]
        if len(found) > 1:
            raise InputError(f"{self.name} has two columns called {heading}; rename one")
        return found[0] if found else None

    def holds_numbers(self, place: int) -> bool:
        """Whether the file itself says so, as Parquet can."""
        kind = self.rows.types[place].id
        return kind != "interval" and any(word in kind for word in _NUMBERS)

    def is_nested(self, place: int) -> bool:
        return self.rows.types[place].id in _NESTED

    def count(self) -> int:
        with _explained(self.name):
            ((count,),) = self.rows.limit(MAX_ROWS + 1).aggregate("count(*)").fetchall()
        if count > MAX_ROWS:
            raise InputError(f"{self.name} has over {MAX_ROWS:,} rows, which is the limit")
        return int(count)

    def texts(self, places: Sequence[int], count: int, offset: int = 0) -> list[tuple[Any, ...]]:
        """Return some rows' cells as text, with None for an empty one."""
        with _explained(self.name):
            return self.rows.limit(count, offset).project(", ".join(map(text, places))).fetchall()

    def chunks(self, expressions: Sequence[str]) -> Generator[pd.DataFrame, None, None]:
        named = ", ".join(f"{sql} AS v{place}" for place, sql in enumerate(expressions))
        size = max(2048, _CHUNK_CELLS // len(expressions))
        with _explained(self.name):
            for batch in self.rows.project(named).to_arrow_reader(size):
                yield batch.to_pandas(use_threads=False)


def text(place: int) -> str:
    return f"nullif(trim(c{place}::VARCHAR), '')"


def _connect() -> duckdb.DuckDBPyConnection:
    # Otherwise DuckDB would download extensions as it needs them.
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config={**offline, "threads": 1})
    return connection.execute("SET enable_progress_bar = false")


def _header_row(top: list[list[str]], keys: set[str]) -> int:
    filled = [sum(bool(cell.strip()) for cell in row) for row in top]
    wide = [place for place, count in enumerate(filled) if count >= min(2, max(filled))]
    named = [place for place in wide if keys & set(map(column_key, top[place]))]
    return (named or [place for place in wide if 2 * filled[place] > max(filled)] or [0])[0]


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, OSError) as error:  # Arrow relays DuckDB's errors as the second
        if "invalid unicode" in str(error).lower():
            raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from None
        if "sniffing" in str(error):
            raise InputError(
                f"cannot tell the rows and columns of {name}; save it as UTF-8 CSV, with one "
                f"separator, one kind of line end and matching quotes"
            ) from None
        reason = " ".join(str(error).partition("Possible")[0].split())[:300]
        raise InputError(f"cannot read the table {name}: {reason}") from None
