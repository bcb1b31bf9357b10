"""The caller's Python objects, which a config's keys refer to while a call lasts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fal_flower.support.errors import InputError

HELD: dict[str, Any] = {}
UNREADABLE = "unreadable"
"""In a reference, this and a random number stand for the hash of an object that has none."""

_HOLDERS: Counter[str] = Counter()


@contextmanager
def holding(objects: Mapping[str, Any]) -> Iterator[None]:
    HELD.update(objects)
    _HOLDERS.update(objects.keys())
    try:
        yield
    finally:
        _HOLDERS.subtract(objects.keys())
        for reference in objects:
            if not _HOLDERS[reference]:
                del HELD[reference], _HOLDERS[reference]


def fetch(key: str, reference: str) -> Any:
    if reference not in HELD:
        raise InputError(
            f"this run's {key} was a Python object, which a run folder does not store. Give it "
            f"again from Python, as {key}= of run or open_run"
        )
    return HELD[reference]
