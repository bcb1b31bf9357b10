"""Which columns of text are numbers, and with which decimal mark."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

import numpy as np

from fal_flower.data.missing import AMONG_NUMBERS
from fal_flower.support.errors import InputError

NOT_A_NUMBER = np.finfo(np.float32).min
"""What `number_sql` gives for a cell that it cannot read."""

_GROUPED = "[+-]?[1-9][0-9]{{0,2}}([{0} '’\u00a0\u202f][0-9]{{3}})+([{1}][0-9]*)?"
_PLAIN = "[+-]?(([0-9]+[{1}]?[0-9]*|[{1}][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)"
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(f"{_PLAIN}|{_GROUPED}".format(other, mark), re.I)
    for mark, other in _OTHER.items()
}
_LOOKS_LIKE_ONE = re.compile(r"[^\w]{0,3}[0-9][-0-9\s.,'/:+TZ]*[^0-9]{0,4}")
_MAY_SHOW_COMMA = re.compile(r",|\.[0-9]{3}[^0-9\n]")
_BIN = re.compile(r"[(\[].+, ?.+[)\]]$")  # as `pd.cut` and R name one
_FEW = 20


def written(cells: Collection[str]) -> list[str]:
    return [cell for cell in cells if cell.lower() not in AMONG_NUMBERS]


def marks_of(cell: str) -> set[str]:
    """Return the decimal marks under which the cell is a number.

    >>> [sorted(marks_of(cell)) for cell in ("0,5", "1,234.5", "1,234", "x")]
    [[','], ['.'], [',', '.'], []]
    """
    return {mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)}


def is_fraction(cell: str) -> bool:
    return ("." in cell or "," in cell) and bool(marks_of(cell))


def are_numbers(column: Sequence[str]) -> bool:
    """Whether most of a column is, by its cells or by its different values."""
    if all(map(_NUMBER["."].fullmatch, column[: len(column) // 2 + 1])):  # the usual case
        return True
    counts = Counter(column)
    cells = written(counts)
    numbers = [cell for cell in cells if marks_of(cell)]
    by_cell = 2 * sum(counts[cell] for cell in numbers) >= sum(counts[cell] for cell in cells)
    return by_cell or (2 * len(numbers) > len(cells) and len(numbers) > 2)


def like_quantities(texts: Collection[str]) -> list[str]:
    """Return the texts that look like prices or dates, if most do."""
    cells = written(texts)
    similar = [cell for cell in cells if _LOOKS_LIKE_ONE.fullmatch(cell) and not _BIN.match(cell)]
    return similar if 2 * len(similar) > len(cells) else []


def doubt_about(texts: Collection[str], column: str) -> str | None:
    """Refuse text that must be meant as quantities, or warn if it may."""
    if not (similar := like_quantities(texts)):
        return None
    if len(similar) > _FEW:
        raise InputError(
            f"{column} holds values such as {similar[0]!r}, which are not plain numbers; write "
            f"them as numbers, or name it in drop-columns or category-columns"
        )
    return f"T{column[1:]} holds values such as {similar[0]!r}, and is read as categories"


def decimal_marks(
    columns: Mapping[str, Collection[str]], where: str, trained: Mapping[str, str]
) -> dict[str, str]:
    """Return each column's mark: what its own cells show, or else the table's, or training's."""
    votes = {name: _votes(cells) for name, cells in columns.items()}
    overall, marks = sum(votes.values(), Counter[str]()), {}
    for name, cells in columns.items():
        shown = votes[name] or (overall if len(overall) == 1 else Counter())
        if not shown and name not in trained and (cell := _ambiguous(cells)):
            sign = "comma" if "," in cell else "point"
            raise InputError(
                f"the column {name} of {where} holds {cell!r}, whose {sign} may be a decimal mark "
                f"or separate thousands; write it with no separator, or with more or fewer decimals"
            )
        marks[name] = shown.most_common(1)[0][0] if shown else trained.get(name, ".")
    return marks


def _ambiguous(cells: Collection[str]) -> str | None:
    """No program writes 2.690 beside 121, unless the point separates thousands."""
    if not any("." in cell or "," in cell for cell in cells):
        return None
    either = sorted(cell for cell in cells if len(marks_of(cell)) == 2)
    bare = any(cell.lstrip("+-").isdecimal() for cell in either)
    return next((c for c in either if "," in c or (bare and "." in c and c.endswith("0"))), None)


def _votes(cells: Collection[str]) -> Counter[str]:
    if not _MAY_SHOW_COMMA.search("\n".join(cells)):  # then one vote is as good as all
        return Counter(islice(("." for c in cells if "." in c and marks_of(c) == {"."}), 1))
    point, comma = (set(filter(_NUMBER[mark].fullmatch, cells)) for mark in ".,")
    return +Counter({".": len(point - comma), ",": len(comma - point)})


def number_sql(cell: str, mark: str, *, alone: bool = False) -> str:
    """Return the SQL that reads a cell of text as a number.

    Other cells choose the mark. So if a cell must be read `alone`, 1,234 and 1.234 are read only
    under a point.
    """
    if alone and mark == ",":
        pattern = "[+-]?[1-9][0-9]{0,2}([ ''’\u00a0\u202f][0-9]{3})*[.,][0-9]{3}"
        either = f"regexp_full_match(trim({cell}), '{pattern}')"
        return f"CASE WHEN {either} THEN {float(NOT_A_NUMBER)!r} ELSE {number_sql(cell, mark)} END"
    grouped = _GROUPED.format(_OTHER[mark], mark).replace("'", "''")
    digits = f"regexp_replace({cell}, '[^-0-9{mark}]', '', 'g')"
    simple = cell if mark == "." else f"replace(replace({cell}, '.', 'x'), ',', '.')"
    return f"""coalesce(
        TRY_CAST({simple} AS DOUBLE),
        CASE
            WHEN {cell} IS NULL OR lower(trim({cell})) IN {AMONG_NUMBERS} THEN 'nan'::DOUBLE
            WHEN regexp_full_match(trim({cell}), '{grouped}')
                THEN replace({digits}, ',', '.')::DOUBLE
            ELSE coalesce(TRY_CAST(trim({simple}) AS DOUBLE), {float(NOT_A_NUMBER)!r}::DOUBLE)
        END
    )"""
