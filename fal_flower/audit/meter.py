"""Follow an attack by the passes that it makes through the model."""

from collections.abc import Callable

import torch

from fal_flower.support.events import Show, unseen


class Meter:
    """Shows progress, and keeps torch to the number of `threads`, which may change."""

    def __init__(self, show: Show = unseen, threads: Callable[[], int] | None = None) -> None:
        self._show, self._threads = show, threads
        self._name, self._done, self._total = "", 0, 1

    def begin(self, name: str, passes: int) -> None:
        """`passes` is the most that the attack can make, summed over its examples."""
        self._name, self._done, self._total = name, 0, max(1, passes)
        self.count(0)

    def count(self, examples: int) -> None:
        self._done += examples
        self._show(self._name, min(1, self._done / self._total))
        if self._threads and (wanted := self._threads()) != torch.get_num_threads():
            torch.set_num_threads(wanted)
