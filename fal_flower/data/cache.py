"""Large data, decoded once into files that are then mapped.

An entry is one file, `SOURCE-STAMP.npy`. The stamp changes with the source's contents, and the file
gets its name only once it is whole. After the array come the notes, and then their seal.
"""

import fcntl
import hashlib
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import PIL
from filelock import FileLock
from numpy.typing import NDArray

from fal_flower import __version__
from fal_flower.data.limits import check_size
from fal_flower.data.mapped import Inputs, Mapped, MappedFile, blocks, stacked, write_npy
from fal_flower.support.errors import InputError
from fal_flower.support.files import replacing
from fal_flower.support.progress import showing_tasks

THRESHOLD = "FAL_FLOWER_CACHE_ABOVE_MIB"

_DEFAULT_MIB = 512
_LEFT_FREE = 2**28  # bytes, for the run folder
_OWNER_ONLY = 0o600
_DIGITS = 24  # of a digest
_DECODERS = (__version__, PIL.__version__, np.__version__)
_ELSEWHERE = (
    f"set FAL_FLOWER_DATA to a folder on another disk, or raise {THRESHOLD} to keep the data in "
    f"memory"
)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fal-flower"
    return Path(os.environ.get("FAL_FLOWER_DATA") or default).expanduser().absolute()


def decoded_folder() -> Path:
    return cache_folder() / "decoded"


def threshold() -> int:
    """Return how many bytes of inputs a reading may hold in memory."""
    text = os.environ.get(THRESHOLD) or str(_DEFAULT_MIB)
    if not text.isdecimal():
        raise InputError(f"{THRESHOLD} must be a whole number of MiB, not {text!r}")
    return int(text) * 2**20


def file_stamp(path: str | Path) -> tuple[object, ...]:
    """The time of the last change cannot be set back, as the time of modification can."""
    found = Path(path).stat()
    return str(path), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


class Decoded(NamedTuple):
    """Examples that are made as their blocks are asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    blocks: Iterator[NDArray[Any]]

    @classmethod
    def of(cls, examples: int, parts: Iterator[NDArray[Any]]) -> "Decoded":
        first = next(parts)
        return cls((examples, *first.shape[1:]), first.dtype, chain([first], parts))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def in_memory(self, name: str) -> NDArray[Any]:
        check_size(name, self.shape, self.dtype.itemsize)
        return stacked(self.shape[0], self.blocks)


@dataclass(frozen=True)
class Entry:
    """The place in the cache for what is made of one source."""

    name: str
    """For messages."""
    source: object
    """Where it is, and how it is read. A source has one entry, which gives way to a newer one."""
    stamps: Callable[[], Iterable[object]]
    """What changes whenever the source's contents do."""

    def find(self) -> MappedFile | None:
        if not any(decoded_folder().glob(f"{self._prefix}-*")):
            return None
        with self._locked():
            return self._current()

    def store(self, decoded: Decoded, notes: Callable[[], bytes] = bytes) -> MappedFile:
        """The first process to get here decodes, and the others wait for it."""
        with self._locked():
            if found := self._current():
                return found
            check_room(self.name, decoded.nbytes)
            with replacing(self._path, _OWNER_ONLY) as file:
                write_npy(file, decoded.shape, decoded.dtype, _shown(decoded))
                file.write(_sealed(notes(), decoded.shape, decoded.dtype))
            return MappedFile(self._path)

    @cached_property
    def _prefix(self) -> str:
        return _digest([self.source])

    @cached_property
    def _path(self) -> Path:
        return decoded_folder() / f"{self._prefix}-{_digest(chain(_DECODERS, self.stamps()))}.npy"

    @contextmanager
    def _locked(self) -> Iterator[None]:
        path = self._path  # a source that cannot be read is no fault of the cache
        with writing(), FileLock(path.with_name(f"{self._prefix}.lock"), mode=_OWNER_ONLY):
            yield

    def _current(self) -> MappedFile | None:
        """Also delete the source's other files, unless a run is using them."""
        found = _intact(self._path)
        for path in decoded_folder().glob(f"{self._prefix}-*"):
            if found and path == found.path:
                continue
            # NFS gives an exclusive lock only on a file that is open for writing.
            with path.open("r+b") as file, suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
        return found


def notes_of(file: MappedFile) -> bytes:
    return file.tail[:-_DIGITS]


def _sealed(notes: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    return notes + _digest([notes, *map(int, shape), dtype.str]).encode()


def _intact(path: Path) -> MappedFile | None:
    """Return nothing if the file is missing or cut short, or its header or notes are damaged."""
    try:
        file = MappedFile(path)
    except (FileNotFoundError, ValueError, TokenError):  # numpy reads a header as Python
        return None
    sealed = _sealed(notes_of(file), file.array.shape, file.array.dtype)
    return file if file.tail == sealed else None


@contextmanager
def writing() -> Iterator[Path]:
    """Yield the folder, which only its owner may open, since it holds a site's examples."""
    folder = decoded_folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise InputError(
            f"cannot cache the data in {folder}: {error.strerror}; {_ELSEWHERE}"
        ) from None


def check_room(name: str, size: int) -> None:
    if size + _LEFT_FREE > (free := shutil.disk_usage(decoded_folder()).free):
        raise InputError(
            f"{name} would take {size / 2**30:,.1f} GiB in {decoded_folder()}, whose disk has "
            f"{free / 2**30:,.1f} GiB free. Use fewer or smaller examples, make room, {_ELSEWHERE}"
        )


def converted(inputs: Inputs, name: str, convert: Callable[[Any], NDArray[Any]]) -> Inputs:
    """Convert each example. The `name` must tell this conversion from all others."""

    def decoded(part: Inputs) -> Decoded:
        return Decoded.of(len(part), map(convert, blocks(part)))

    def on_disk(file: MappedFile) -> MappedFile:
        source, _, stamp = file.path.stem.partition("-")
        return Entry(name, (source, name), lambda: [stamp]).store(decoded(file.array))

    if isinstance(inputs, Mapped):
        return replace(inputs, files=tuple(map(on_disk, inputs.files)))
    if not len(inputs):
        return convert(inputs)
    if (result := decoded(inputs)).nbytes <= threshold():
        return result.in_memory(name)
    return Mapped.whole(_of_array(inputs, name).store(result))


def concatenated(parts: list[Inputs]) -> Inputs:
    """If any part is on disk, the others join it there."""

    def on_disk(part: Inputs) -> Mapped:
        if isinstance(part, Mapped):
            return part
        decoded = Decoded(part.shape, part.dtype, blocks(part))
        return Mapped.whole(_of_array(part, "the data").store(decoded))

    if any(isinstance(part, Mapped) for part in parts):
        return Mapped.joined([on_disk(part) for part in parts if len(part)])
    return np.concatenate(parts)


def _of_array(array: NDArray[Any], name: str) -> Entry:
    """Arrays have no place to be known by, so each takes over from those that no run is using."""
    content = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
    return Entry(name, name, lambda: [array.shape, array.dtype, content])


def _shown(decoded: Decoded) -> Iterator[NDArray[Any]]:
    title, done = f"Caching {decoded.nbytes / 2**30:,.1f} GiB in {decoded_folder()}", 0
    with showing_tasks() as show:
        for part in chain.from_iterable(map(blocks, decoded.blocks)):
            yield part
            done += len(part)
            show(title, done / decoded.shape[0])


def _digest(items: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(ascii(item).encode())
    return digest.hexdigest()[:_DIGITS]
