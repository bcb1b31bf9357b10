"""Load libraries quickly, in a process of our own."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading_libraries() -> Iterator[None]:
    """Keep the garbage collector off what is imported here, now and later.

    It would spend a quarter of torch's import searching objects that live until the process ends.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
