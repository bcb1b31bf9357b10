"""What a run tells whoever is watching it."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias


class Event(NamedTuple):
    """`opened` carries the run folder's path; it and `round` count the rounds done.

    `task` names long work before the rounds, and counts the percent of it that is done.
    """

    kind: Literal["note", "warning", "opened", "round", "task"]
    text: str
    done: int = 0
    total: int = 0

    def __str__(self) -> str:
        if self.kind == "opened":
            resumed = f", resuming after round {self.done}" if self.done else ""
            return f"Run folder: {self.text}{resumed}"
        if self.kind == "round":
            return f"Round {self.done}/{self.total}" + (f": {self.text}" if self.text else "")
        return self.text


Emit: TypeAlias = Callable[[Event], None]
Show: TypeAlias = Callable[[str, float], None]
"""Told a task's name, and the share of it that is done."""


def unseen(name: str, done: float) -> None:
    """Show nothing."""
