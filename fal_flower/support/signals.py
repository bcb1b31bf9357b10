"""Let a run that is told to end say so in its folder."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def as_interrupts() -> Iterator[list[int]]:
    """Treat a scheduler's SIGTERM and a closed terminal's SIGHUP as Ctrl-C. Yield those received.

    A signal that is handled or ignored already, as under `nohup`, is left alone.
    """
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # a terminal and its shell each send one
            raise KeyboardInterrupt

    in_main = threading.current_thread() is threading.main_thread()
    endings = (signal.SIGTERM, signal.SIGHUP) if in_main else ()
    taken = [number for number in endings if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, interrupt)
    try:
        yield received
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def unwinding_first() -> Iterator[None]:
    """In a user's process those signals still end it, once the block has cleaned up."""
    received: list[int] = []
    try:
        with as_interrupts() as received:
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
