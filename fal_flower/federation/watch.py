"""Signs, in a run's evaluations, that its figures will mislead."""

from collections.abc import Sequence

from flwr.app import RecordDict

from fal_flower.config.schema import Config
from fal_flower.data.summary import strange_cells
from fal_flower.federation.messages import read_total
from fal_flower.support.events import Emit, Event
from strategies.replies import metrics_of

_COLLAPSED = 0.99


class Watch:
    """Warns of each sign when it first shows, and again if it is still there at the end."""

    def __init__(self, config: Config, emit: Emit) -> None:
        self._config, self._emit = config, emit
        self._seen: set[str] = set()

    def collapse(self, number: int, replies: Sequence[RecordDict]) -> bool:
        """Return whether the model predicts one class for nearly every training example."""
        metrics = [metrics_of(reply) for reply in replies]
        shares = [record.get("top-class-share") for record in metrics]
        collapsed = len({str(record.get("top-class")) for record in metrics}) == 1 and (
            sum(share for share in shares if isinstance(share, float)) >= _COLLAPSED * len(shares)
        )
        if collapsed:
            self._warn(
                "collapse",
                number,
                "the model predicts one class for nearly every example, so its small gap means "
                "nothing. If that lasts, lower rho or lr, or set rho-warmup",
            )
        return collapsed

    def strange_cells(self, replies: Sequence[RecordDict]) -> None:
        """Count, once, the cells of a table's test rows that training did not prepare for."""
        clipped, unseen = (read_total(replies, name) for name in ("clipped", "unseen"))
        if (clipped or unseen) and "cells" not in self._seen:
            self._seen.add("cells")
            self._emit(Event("note", f"In the test data, {strange_cells(clipped, unseen)}"))

    def _warn(self, sign: str, number: int, text: str) -> None:
        if sign not in self._seen or number == self._config.rounds:
            self._seen.add(sign)
            self._emit(Event("warning", f"After round {number} {text}"))
