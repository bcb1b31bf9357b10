"""Figures that a plug-in logs of its own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

MAX_NAMES = 100

_NAME = re.compile(r"[^\W\d][\w ./-]{0,99}")
_OPEN: ContextVar["Logged | None"] = ContextVar("logged", default=None)


class Logged:
    """Running means, which stay on their device until they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Any, int]] = {}

    def add(self, name: str, value: Any) -> None:
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name] = total + value, count + 1
        if len(self._sums) > MAX_NAMES:
            raise ValueError(f"log_metric takes at most {MAX_NAMES} names in a round")

    def means(self) -> dict[str, float]:
        return {name: float(total) / count for name, (total, count) in sorted(self._sums.items())}


def log_metric(name: str, value: Any) -> None:
    """Record a number or a one-element tensor in `logged.csv`, from a client or server plug-in.

    The file holds each name's mean over a round. Outside a run's training this does nothing.
    """
    if not is_name(name):
        raise ValueError(
            f"log_metric needs a name of up to 100 letters, digits, spaces and _ . / -, beginning "
            f"with a letter, not {name!r}"
        )
    try:
        number = value.detach().double().view(()) if hasattr(value, "detach") else float(value)
    except (RuntimeError, TypeError, ValueError):
        raise ValueError(f"log_metric needs one number for {name}; take a mean or a norm") from None
    if logged := _OPEN.get():
        logged.add(name, number)


def is_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


@contextmanager
def collecting() -> Iterator[Logged]:
    logged = Logged()
    token = _OPEN.set(logged)
    try:
        yield logged
    finally:
        _OPEN.reset(token)
