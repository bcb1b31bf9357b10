"""A simulation has no time limit, so a client that hangs would leave it silent for ever."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fal_flower.support.events import Emit, Event
from fal_flower.support.wording import duration

_PATIENCE = 30.0  # seconds


class Lateness:
    """Speaks when no reply has come for much longer than any took before, and at each doubling."""

    def __init__(self, emit: Emit, limit: float) -> None:
        self._emit, self._least, self._longest = emit, min(limit, _PATIENCE), 0.0

    @contextmanager
    def watching(self, awaited: Callable[[], str]) -> Iterator[Callable[[], None]]:
        """Yield a function to call at each reply. `awaited` names those that owe one."""
        over, last, told = threading.Event(), time.monotonic(), 0.0

        def replied() -> None:
            nonlocal last, told
            now = time.monotonic()
            self._longest, last, told = max(self._longest, now - last), now, 0.0

        def watch() -> None:
            nonlocal told
            while not over.wait(self._least / 10):
                silence = time.monotonic() - last
                if silence > max(self._least, 3 * self._longest, 2 * told) and (who := awaited()):
                    told = silence
                    self._emit(
                        Event("note", f"No reply for {duration(silence)}. Waiting for {who}")
                    )

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield replied
        finally:
            over.set()
