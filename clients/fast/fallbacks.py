"""Why torch ran what the fast path was to run, for whoever can tell the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_NAMED = 3
_REASONS: ContextVar[list[str]] = ContextVar("reasons")


@contextmanager
def collecting_fallbacks() -> Iterator[list[str]]:
    """Yield a list that gets each distinct reason once."""
    token = _REASONS.set([])
    try:
        yield _REASONS.get()
    finally:
        _REASONS.reset(token)


def note_fallback(reason: str) -> None:
    if reason not in (reasons := _REASONS.get([])):
        reasons.append(reason)


def fallback_warning(reasons: list[str]) -> str:
    """One fault in a kernel can fail every layer of a deep network."""
    more = f"; and {len(reasons) - _NAMED} more such checks" if len(reasons) > _NAMED else ""
    return (
        f"The fast path failed a check, which costs only time: {'; '.join(reasons[:_NAMED])}{more}"
    )
