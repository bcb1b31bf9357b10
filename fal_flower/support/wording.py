"""Phrases for messages."""

from collections.abc import Sequence

_MOST = 20


def listed(noun: str, items: Sequence[object]) -> str:
    """Name the items, or the first of very many.

    >>> listed("site", [2]), listed("site", [0, 2])
    ('site 2', 'sites 0, 2')
    """
    more = f" and {len(items) - _MOST} more" if len(items) > _MOST else ""
    return f"{noun}{'s' * (len(items) > 1)} {', '.join(map(str, items[:_MOST]))}{more}"


def counted(count: int, noun: str) -> str:
    """Give a number with its noun.

    >>> counted(1, "client"), counted(1200, "row")
    ('1 client', '1,200 rows')
    """
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    """Round to a unit that suits.

    >>> duration(42.4), duration(150), duration(9000)
    ('42 s', '2.5 min', '2.5 h')
    """
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
