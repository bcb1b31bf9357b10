"""What the name of a folder, a file or an array says of its part in the data."""

import os
import re
import unicodedata
from pathlib import Path

_HELD_OUT = (
    "test",
    "testing",
    "val",
    "valid",
    "validation",
    "eval",
    "evaluation",
    "dev",
    "holdout",
)
_WORD = "|".join(sorted(("train", "training", *_HELD_OUT), key=len, reverse=True))
_ROLE = re.compile(
    rf"(?:(?<![A-Za-z])|(?=[A-Z][a-z]))(?i:({_WORD})(?:[-_ ]?(?:set|data|images|imgs))?)(?![a-z])"
)


def role(name: str) -> str:
    """Return `train`, `held-out`, or nothing.

    >>> [role(name) for name in ("seg_train", "KDDTest+", "Validation Set", "strain", "valley")]
    ['train', 'held-out', 'held-out', '', '']
    """
    found = _ROLE.search(name)
    return "" if not found else "held-out" if found[1].lower() in _HELD_OUT else "train"


def without_role(name: str) -> str:
    """Return what else the name says.

    >>> without_role("hospital_a_train"), without_role("test_set")
    ('hospital_a', '')
    """
    return _ROLE.sub("", name, count=1).strip("-_. ")


def preference(name: str) -> tuple[bool, int]:
    """Order the candidates for the test set: plain names first, and test before validation."""
    word = found[1].lower() if (found := _ROLE.search(name)) else ""
    return name.lower() != word, (*_HELD_OUT, word).index(word)


def readable(path: Path) -> str:
    """Return a path's last name, spelled alike under any locale and on any system."""
    return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="backslashreplace"))


def natural_order(name: str) -> list[int | str]:
    """Put site 2 before site 10."""
    parts = re.split(r"([0-9]{1,100})", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
