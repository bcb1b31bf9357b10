"""From a sheet to labelled rows, or to the images that it lists."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fal_flower.config.values import suggestion
from fal_flower.data.columns import Cells, Column, check_categories, column_key
from fal_flower.data.examples import Labelled, Source
from fal_flower.data.labels import Names, text_label
from fal_flower.data.limits import MAX_CLASSES, check_size
from fal_flower.data.readers.image_files import decode_all, is_picture
from fal_flower.data.readers.reading import Reading, training_part
from fal_flower.data.readers.split_names import role
from fal_flower.data.readers.tables import numbers
from fal_flower.data.readers.tables.fields import Field, features, sample_of
from fal_flower.data.readers.tables.sheet import Sheet
from fal_flower.support.errors import InputError
from fal_flower.support.wording import counted

_MEND = "is not a number. Mend or empty it, or name the column in category-columns or drop-columns"
_STRAY = "lies under no heading. Name its column, or quote any cell that holds the separator"


class NoLabelsError(InputError):
    """A table has no labels, as a competition's test file may not."""


class _Read(NamedTuple):
    cells: Cells
    columns: tuple[Column, ...]
    texts: dict[str, Names]
    """The cells of the columns that are not features, by their purpose."""
    places: NDArray[np.intp]


def read_table(path: Path, reading: Reading) -> Source:
    return read_sheet(Sheet.open(path, [reading.config.label_column]), reading)


def read_sheet(sheet: Sheet, reading: Reading, label_column: str = "") -> Source:
    config, label_column = reading.config, label_column or reading.config.label_column
    reading.headings += sheet.headings
    if (label := sheet.place(label_column)) is None:
        raise NoLabelsError(
            f"{sheet.name} has no column {label_column}; set label-column to the heading of the "
            f"classes{suggestion(label_column, sheet.headings) or _among(sheet)}"
        )
    sample, site = sample_of(sheet, label), sheet.place(config.site_column)
    special = {"label": label} | ({} if site is None else {"site": site})
    if (split := sheet.place("split")) is not None and all(map(role, set(sample[split]))):
        special["split"] = split
    places = _feature_places(sheet, set(special.values()), reading)
    paths = [place for place in places if sample[place] and all(map(is_picture, sample[place]))]
    if paths and not reading.expected:
        reading.unread += [f"the column {sheet.headings[p]}" for p in places if p != paths[0]]
        special["path"], places = paths[0], []
    read = _read(sheet, features(sheet, places, sample, reading), special, reading)
    if not len(read.cells):
        raise NoLabelsError(f"{sheet.name} has no row with a label and something to learn from")
    inputs = _images(sheet, read.texts["path"], reading) if "path" in special else read.cells
    rows = Labelled(inputs, read.texts["label"], read.texts.get("site"), read.columns)
    return (
        _by_split(rows, read.texts["split"], sheet, reading)
        if "split" in special
        else Source(rows, None)
    )


def read_unlabelled(sheet: Sheet, reading: Reading) -> tuple[Labelled, NDArray[np.intp]]:
    """Read the `expected` columns of the rows that have any of them, and return their places."""
    places = _feature_places(sheet, set(), reading)
    read = _read(sheet, features(sheet, places, sample_of(sheet, None), reading), {}, reading)
    return Labelled(read.cells, np.zeros(len(read.cells), str), None, read.columns), read.places


def _among(sheet: Sheet) -> str:
    return f". Its headings are {', '.join(sheet.headings[:60])[:1000]}"


def _feature_places(sheet: Sheet, taken: set[int], reading: Reading) -> list[int]:
    keys = [column_key(heading) for heading in sheet.headings]
    if reading.expected:
        if lacking := [column.name for column in reading.expected if column.key not in keys]:
            raise InputError(f"{sheet.name} has no column {lacking[0]}, which the model needs")
        return [keys.index(column.key) for column in reading.expected]
    dropped = set(map(column_key, reading.config.listed("drop-columns")))
    return [p for p, key in enumerate(keys) if key and key not in dropped and p not in taken]


def _read(sheet: Sheet, fields: list[Field], special: dict[str, int], reading: Reading) -> _Read:
    """Keep the rows that have a label, if one is wanted, and any other cell."""
    others = {purpose: Field.of_text(sheet, place) for purpose, place in special.items()}
    unnamed = [Field.of_text(sheet, p) for p, name in enumerate(sheet.headings) if p and not name]
    count, used, skipped, first = sheet.count(), 0, 0, 0
    check_size(sheet.name, (count, len(fields)), 4)
    cells = np.empty((count, len(fields)), np.float32)
    codes = {purpose: np.empty(count, np.int32) for purpose in others}
    kept = np.zeros(count, bool)
    chunks = sheet.chunks([each.sql for each in (*fields, *others.values(), *unnamed)])

    def refuse(column: Field, wrong: NDArray[np.bool_], why: str) -> None:
        if wrong.any():
            chunks.close()  # the sheet answers one query at a time
            raise _bad_cell(sheet, column, first + int(wrong.argmax()), why)

    for chunk in chunks:
        series: Iterator[Any] = (column for _, column in chunk.items())
        block = _block(fields, series, len(chunk))
        coded = {purpose: each.codes(next(series)) for purpose, each in others.items()}
        written = coded["path"] >= 0 if "path" in coded else ~np.isnan(block).all(axis=1)
        keep = written & (coded["label"] >= 0) if others else written
        for each, column in zip(unnamed, series, strict=True):
            refuse(each, column.notna().to_numpy(), _STRAY)
        for each, values in zip(fields, block.T, strict=True):
            refuse(each, keep & (values == numbers.NOT_A_NUMBER), _MEND)
        for purpose, values in coded.items():
            refuse(others[purpose], keep & (values < 0), "is empty; fill it in")
            codes[purpose][used : used + keep.sum()] = values[keep]
        if others and len(others["label"].texts) > MAX_CLASSES:
            raise InputError(
                f"the column {others['label'].name} of {sheet.name} has over {MAX_CLASSES:,} "
                f"different labels, which is the limit for classes; check label-column"
            )
        cells[used : used + keep.sum()] = block[keep]
        kept[first : first + len(chunk)] = keep
        used, first = used + int(keep.sum()), first + len(chunk)
        skipped += int((written & ~keep).sum())
    if skipped and used:
        reading.unread.append(f"{counted(skipped, 'row')} of {Path(sheet.name).name} with no label")
    texts = {p: _names(each, codes[p][:used], sheet, p) for p, each in others.items()}
    return _Read(
        cells[:used], tuple(map(_column, fields, cells[:used].T)), texts, np.flatnonzero(kept)
    )


def _block(fields: Sequence[Field], series: Iterator["pd.Series[Any]"], rows: int) -> Cells:
    block = np.empty((len(fields), rows), np.float32)
    for each, values, column in zip(fields, block, series, strict=False):
        if each.kind == "category":
            codes = each.codes(column, fold=True)
            check_categories(each.name, len(each.texts))
            values[:] = np.where(codes < 0, np.nan, codes)
        else:
            with np.errstate(over="ignore"):
                values[:] = column.to_numpy(np.float64, na_value=np.nan)
            values[np.isnan(values)] = np.nan  # one bit pattern, for the fingerprint
    return block.T


def _bad_cell(sheet: Sheet, column: Field, row: int, why: str) -> InputError:
    ((cell,),) = sheet.texts([column.place], 1, row)
    shown = f" ({cell[:40]!r})" if cell else ""
    return InputError(
        f"in row {sheet.first_row + row} of {sheet.name}, the cell of column "
        f"{column.name or column.place + 1}{shown} {why}"
    )


def _column(read: Field, values: Cells) -> Column:
    empty = read.kind != "id" and np.isnan(values).all()
    kind, mark = "empty" if empty else read.kind, read.decimal_mark
    return Column(name=read.name, kind=kind, categories=(*read.texts,), decimal_mark=mark)


def _names(read: Field, codes: NDArray[np.int32], sheet: Sheet, purpose: str) -> Names:
    if purpose == "path":
        return np.array(list(read.texts), str)[codes]
    texts = [text_label(text, sheet.name) for text in read.texts]
    fractions = [t for t in texts if numbers.marks_of(t) and ("." in t or "," in t)]
    if purpose == "label" and 2 * len(fractions) > len(texts) > 20:
        raise InputError(
            f"the column {read.name} of {sheet.name} holds quantities such as {fractions[0]}, not "
            f"classes; check label-column"
        )
    return np.array(texts, str)[codes]


def _images(sheet: Sheet, paths: Names, reading: Reading) -> NDArray[Any]:
    """A relative path starts at the manifest's folder, and may be written as on Windows."""
    files = (str(sheet.folder / path.replace("\\", "/")) for path in paths.tolist())
    return decode_all(((file, file) for file in files), len(paths), reading)


def _by_split(rows: Labelled, splits: Names, sheet: Sheet, reading: Reading) -> Source:
    splits = np.strings.lower(splits)
    parts = {name: np.flatnonzero(splits == name) for name in np.unique(splits).tolist()}
    if (train := training_part(parts, sheet.name)) is None:
        return Source(rows, None)
    others = {
        f"split={n}": partial(rows.__getitem__, part) for n, part in parts.items() if n != train
    }
    return Source(rows[parts[train]], reading.held_out(others))
