"""Decide from a table's first rows how to read each column."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fal_flower.data.columns import column_key
from fal_flower.data.readers.reading import Reading
from fal_flower.data.readers.tables import numbers
from fal_flower.data.readers.tables.sheet import Sheet, text
from fal_flower.support.errors import InputError

_SAMPLE_CELLS, _SAMPLE_ROWS = 200_000, 200
_ID_NAME = re.compile(r"(?i:(.*[-_ .])?(id|uuid|index)|unnamed: 0)|.*[a-z]I[Dd]")
_ENOUGH_TO_TELL = 50  # rows


@dataclass
class Field:
    """One column of a sheet. Text is coded by its place in `texts`, which grows as it is read."""

    place: int
    name: str
    kind: Literal["number", "category", "id"]
    sql: str
    texts: dict[str, int] = field(default_factory=dict)
    decimal_mark: str = ""

    @classmethod
    def of_text(cls, sheet: Sheet, place: int) -> "Field":
        return cls(place, sheet.headings[place], "category", text(place))

    def codes(self, cells: "pd.Series[Any]", *, fold: bool = False) -> NDArray[np.int32]:
        """An empty cell is -1. `fold` gives true and false one spelling."""
        codes, distinct = pd.factorize(cells)
        known = [self.texts.setdefault(_spelled(c, fold), len(self.texts)) for c in distinct]
        return np.array([*known, -1], np.int32)[codes]


def _spelled(cell: str, fold: bool) -> str:
    """Undo what programs do to cells: pandas writes 1 as 1.0, and spreadsheets true as TRUE."""
    if fold and cell.lower() in ("true", "false"):
        return cell.lower()
    return re.sub(r"^(-?[0-9]+)[.,]0$", r"\1", cell)


def sample_of(sheet: Sheet, label: int | None) -> list[list[str]]:
    """Return the written cells of each column, in the first rows that have a label."""
    places = range(len(sheet.headings))
    rows = sheet.texts(places, max(_SAMPLE_ROWS, _SAMPLE_CELLS // len(places)))
    rows = [row for row in rows if label is None or row[label]]
    return [[row[place] for row in rows if row[place]] for place in places]


def features(
    sheet: Sheet, places: list[int], sample: list[list[str]], reading: Reading
) -> list[Field]:
    told = {column_key(name): "category" for name in reading.config.listed("category-columns")}
    told |= {column.key: column.kind for column in reading.expected}
    fields = []
    for place in places:
        name = sheet.headings[place]
        sheet.place(name)
        if sheet.is_nested(place):
            raise InputError(
                f"the column {name} of {sheet.name} holds lists or files; name it in drop-columns. "
                f"For images in Parquet, give dataset=hf:FOLDER"
            )
        kind: Any = told.get(column_key(name)) or _kind(sheet, place, sample[place], reading)
        fields.append(Field(place, name, kind, "NULL::DOUBLE" if kind == "id" else text(place)))
    numeric = [each for each in fields if each.kind == "number"]
    as_text = {f.name: set(sample[f.place]) for f in numeric if not sheet.holds_numbers(f.place)}
    known = {column.key: column.decimal_mark for column in reading.expected}
    trained = {name: mark for name in as_text if (mark := known.get(column_key(name)))}
    marks = numbers.decimal_marks(as_text, sheet.name, trained)
    for each in numeric:
        cell = f"c{each.place}::VARCHAR"
        mark = each.decimal_mark = marks.get(each.name, "")
        each.sql = numbers.number_sql(cell, mark) if mark else f"c{each.place}::DOUBLE"
    return fields


def _kind(sheet: Sheet, place: int, cells: list[str], reading: Reading) -> str:
    name, counts = sheet.headings[place], Counter(cells)
    distinct = len(cells) > 1 and len(counts) >= 0.95 * len(cells)
    whole = distinct and all(cell.isdecimal() for cell in counts)
    numeric = sheet.holds_numbers(place) or numbers.are_numbers(counts)
    if distinct and _ID_NAME.fullmatch(name) and (whole or not numeric):
        return "id"
    telling = distinct and len(cells) >= _ENOUGH_TO_TELL
    if numeric:
        counting = telling and whole and set(np.diff(np.array(cells, float))) == {1}
        return "id" if counting else "number"
    if doubt := numbers.doubt_about(counts, f"the column {name} of {sheet.name}"):
        reading.warnings.append(doubt)
    return "id" if telling else "category"
