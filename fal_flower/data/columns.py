"""A table's columns, and how several tables come to agree on them.

Raw cells are float32: a number as it stands, a category as its place in the column's list, and an
empty cell as NaN.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, FiniteFloat

from fal_flower.data.limits import MAX_CATEGORIES
from fal_flower.support.errors import InputError

Cells: TypeAlias = NDArray[np.float32]


class Column(BaseModel):
    """`low`, `high` and `gaps` (it has empty cells) are known once it has been `observed`."""

    model_config = ConfigDict(frozen=True)

    name: str
    kind: Literal["number", "category", "id", "empty"]
    categories: tuple[str, ...] = ()
    low: FiniteFloat | None = None
    high: FiniteFloat | None = None
    gaps: bool = False
    decimal_mark: str = ""
    """As the file wrote it. It settles a later file's `2.950`, where nothing in that file does."""

    @property
    def key(self) -> str:
        return column_key(self.name)


def column_key(name: str) -> str:
    return " ".join(name.split()).casefold()


def observed(cells: Cells, columns: Sequence[Column]) -> tuple[Column, ...]:
    """Return the columns with the ranges, categories and gaps that these rows have."""
    return tuple(map(_observed, cells.T, columns))


def _observed(values: Cells, column: Column) -> Column:
    if column.kind == "id":
        return column
    known, gaps = values[np.isfinite(values)], bool(np.isnan(values).any())
    if not len(known):
        return Column(name=column.name, kind="empty", gaps=gaps)
    if column.kind == "category":
        used = sorted(column.categories[code] for code in np.unique(known.astype(int)))
        return Column(name=column.name, kind="category", categories=tuple(used), gaps=gaps)
    low, high = float(known.min()), float(known.max())
    return column.model_copy(update={"kind": "number", "low": low, "high": high, "gaps": gaps})


def merged(tables: Mapping[str, Sequence[Column]]) -> tuple[Column, ...]:
    """Return columns that cover all the named tables, in the first one's order."""
    by_key = {name: {column.key: column for column in columns} for name, columns in tables.items()}
    (usual, first), *others = by_key.items()
    for name, columns in others:
        if odd := sorted(first.keys() ^ columns.keys()):
            has, lacks = (usual, name) if odd[0] in first else (name, usual)
            raise InputError(
                f"{has} has the column {(first | columns)[odd[0]].name}, and {lacks} does not; "
                f"add it there, or name it in drop-columns"
            )
    return tuple(_merged({name: found[key] for name, found in by_key.items()}) for key in first)


def _merged(versions: Mapping[str, Column]) -> Column:
    columns, where = list(versions.values()), {c.kind: name for name, c in versions.items()}
    name = columns[0].name
    if "id" in where:
        return Column(name=name, kind="id")
    if "number" in where and "category" in where:
        raise InputError(
            f"the column {name} holds numbers in {where['number']} and text in "
            f"{where['category']}; mend the cells, or name it in category-columns"
        )
    categories = sorted({category for column in columns for category in column.categories})
    check_categories(name, len(categories))
    marks = {column.decimal_mark for column in columns if column.kind == "number"}
    return Column(
        name=name,
        kind=next((kind for kind in where if kind != "empty"), "empty"),
        categories=tuple(categories),
        low=min((column.low for column in columns if column.low is not None), default=None),
        high=max((column.high for column in columns if column.high is not None), default=None),
        gaps=any(column.gaps for column in columns),
        decimal_mark=marks.pop() if len(marks) == 1 else "",
    )


def check_categories(name: str, count: int) -> None:
    if count > MAX_CATEGORIES:
        raise InputError(
            f"the column {name} has over {MAX_CATEGORIES:,} different texts, which is the limit "
            f"for categories; group them, or name it in drop-columns"
        )


def recoded(cells: Cells, old: Sequence[Column], new: Sequence[Column]) -> Cells:
    """Return the cells under the `new` columns, which must cover them."""
    if [(c.key, c.kind, c.categories) for c in old] == [(c.key, c.kind, c.categories) for c in new]:
        return cells
    places = {column.key: place for place, column in enumerate(old)}
    result = cells.take([places[column.key] for column in new], axis=1)
    for values, column in zip(result.T, new, strict=True):
        if column.kind == "id":
            values[:] = np.nan
        elif column.kind == "category":
            values[:] = codes_in(values, old[places[column.key]], column)
    return result


def codes_in(values: Cells, old: Column, new: Column) -> Cells:
    """Turn `old`'s codes into `new`'s. A category that `new` lacks becomes -1."""
    places = {category: place for place, category in enumerate(new.categories)}
    table = np.array([*(places.get(name, -1) for name in old.categories), np.nan], np.float32)
    return table.take(np.nan_to_num(values, nan=-1).astype(int))
