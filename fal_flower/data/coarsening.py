"""A table's columns as a site describes them to the server: with no single person's cell."""

import math
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from fal_flower.data.columns import Cells, Column, observed, with_used_categories
from fal_flower.data.examples import Labelled
from fal_flower.data.missing import may_be_missing

SEVERAL = 3  # people
_STEPS = 8  # at least, in a range; so rounding widens it by a quarter at most


def coarse_columns(table: Labelled) -> tuple[Column, ...]:
    """Round each column's ends outwards, and keep the categories of several people."""
    exact = observed(table.cells, table.columns)
    people = None if table.groups is None else table.people()[0]
    columns = []
    for cells, own, column in zip(table.cells.T, table.columns, exact, strict=True):
        if column.kind == "number":
            column = _rounded(column, cells, people)
        elif column.kind == "category":
            common = {own.categories[code] for code in _common_codes(cells, people)}
            named = tuple(c for c in column.categories if c in common or may_be_missing(c))
            column = column.model_copy(update={"categories": named})
        columns.append(column)
    return tuple(columns)


def with_rare_categories(table: Labelled, described: tuple[Column, ...]) -> tuple[str, ...]:
    """Name the columns that hold categories which their description leaves out."""
    pairs = zip(with_used_categories([table.cells], table.columns), described, strict=True)
    return tuple(own.name for own, told in pairs if {*own.categories} - {*told.categories})


def scarce_columns(table: Labelled) -> tuple[str, ...]:
    """Name the columns that too few people fill for their range to say much."""
    people = None if table.groups is None else table.people()[0]
    pairs = zip(table.cells.T, table.columns, strict=True)
    return tuple(c.name for cells, c in pairs if _few(np.isfinite(cells), people))


def rounded_out(
    low: float, high: float, *, rare: tuple[bool, bool] = (True, True), span: float = 0
) -> tuple[float, float]:
    """Widen a range to multiples of a round step, which suits `span` or else the range itself.

    A `rare` end moves even if it is round already, but never past zero.

    >>> rounded_out(29, 77), rounded_out(0, 6.2), rounded_out(1, 7, rare=(False, True))
    ((25.0, 80.0), (0.0, 6.5), (1.0, 7.5))
    """
    most = (span or high - low or max(abs(high), 1)) / _STEPS
    power = Decimal(10) ** math.floor(math.log10(most))
    step = max((power * factor for factor in (2, 5) if power * factor <= most), default=power)
    below, above = (Decimal(str(np.float32(end))) / step for end in (low, high))
    first = math.ceil(below) - 1 if rare[0] and low else math.floor(below)
    last = math.floor(above) + 1 if rare[1] and high else math.ceil(above)
    ends = np.array([first * step, last * step], float).clip(-3.4e38, 3.4e38).astype(np.float32)
    return min(float(ends[0]), low), max(float(ends[1]), high)


def _rounded(column: Column, cells: Cells, people: NDArray[np.intp] | None) -> Column:
    assert column.low is not None
    assert column.high is not None
    rare = _few(cells == column.low, people), _few(cells == column.high, people)
    if column.low == column.high and not rare[0]:
        return column
    # The range of two people would be as fine as their cells.
    span = max(abs(column.low), abs(column.high), column.high - column.low)
    low, high = rounded_out(
        column.low, column.high, rare=rare, span=span if _few(np.isfinite(cells), people) else 0
    )
    return column.model_copy(update={"low": low, "high": high})


def _few(rows: NDArray[np.bool_], people: NDArray[np.intp] | None) -> bool:
    count = np.count_nonzero(rows) if people is None else len(np.unique(people[rows]))
    return bool(count < SEVERAL)


def _common_codes(cells: Cells, people: NDArray[np.intp] | None) -> list[int]:
    filled = np.isfinite(cells)
    codes = cells[filled].astype(np.int64)
    if people is not None:
        codes = np.unique(codes * len(cells) + people[filled]) // len(cells)
    return np.flatnonzero(np.bincount(codes) >= SEVERAL).tolist()
