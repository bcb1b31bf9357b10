"""Hold a round's updates on a disk.

Slack needs every client's loss before it can weigh the first update, and the sum must go in the
clients' order. So all updates are kept to the end of the round, and memory could not hold many.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import SEEK_END
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fal_flower.support.errors import RunError
from strategies.arrays import Arrays, LazyArrays

_IN_MEMORY = 2**25  # bytes; a small round never touches the disk


@contextmanager
def update_store() -> Iterator[Callable[[Arrays], Arrays]]:
    """Yield a function that keeps arrays. Once memory is used up, it returns stand-ins for them.

    The file has no name, so that not even `kill -9` leaves it behind.
    """
    room = _IN_MEMORY

    def hold(arrays: Arrays) -> Arrays:
        nonlocal room
        room -= sum(array.nbytes for array in arrays.values())
        if room >= 0:
            return arrays
        try:
            return _StoredArrays(file, arrays)
        except OSError as error:
            raise RunError(
                f"cannot keep the round's updates in {tempfile.gettempdir()}: {error.strerror}; "
                f"set TMPDIR to a folder with room for a model from each client"
            ) from error

    with tempfile.SpooledTemporaryFile(max_size=1) as file:  # made at the first write
        yield hold


class _StoredArrays(LazyArrays):
    def __init__(self, file: IO[bytes], arrays: Arrays) -> None:
        self._file, self._places = file, {}
        for name, array in arrays.items():
            self._places[name] = file.seek(0, SEEK_END), array.nbytes, array.dtype, array.shape
            file.write(array.tobytes())
        file.flush()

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
