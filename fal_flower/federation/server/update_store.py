"""Hold a round's updates on a disk.

Slack needs every client's loss before it can weigh the first update, and the sum must go in the
clients' order. So all updates are kept to the end of the round, and memory could not hold many.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from os import SEEK_END
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fal_flower.support.errors import RunError
from strategies.arrays import Arrays, LazyArrays

_IN_MEMORY = 2**25  # bytes; a small round never touches the disk


@contextmanager
def update_store() -> Iterator[Callable[[Arrays], Arrays]]:
    """Yield a function that stores arrays, and returns a stand-in that reads each when asked.

    The file has no name, so that not even `kill -9` leaves it behind.
    """
    with tempfile.SpooledTemporaryFile(_IN_MEMORY) as file:
        yield partial(_StoredArrays, file)


class _StoredArrays(LazyArrays):
    def __init__(self, file: IO[bytes], arrays: Arrays) -> None:
        self._file, self._places = file, {}
        try:
            for name, array in arrays.items():
                self._places[name] = file.seek(0, SEEK_END), array.nbytes, array.dtype, array.shape
                file.write(array.tobytes())
            file.flush()
        except OSError as error:
            raise RunError(
                f"cannot keep the round's updates in {tempfile.gettempdir()}: {error.strerror}; "
                f"set TMPDIR to a folder with room for a model from each client"
            ) from error

    def __getitem__(self, name: str) -> NDArray[Any]:
        offset, size, dtype, shape = self._places[name]
        self._file.seek(offset)
        return np.frombuffer(self._file.read(size), dtype).reshape(shape)

    def piece(self, name: str, span: slice) -> NDArray[Any]:
        offset, _, dtype, _ = self._places[name]
        self._file.seek(offset + span.start * dtype.itemsize)
        return np.frombuffer(self._file.read((span.stop - span.start) * dtype.itemsize), dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)
