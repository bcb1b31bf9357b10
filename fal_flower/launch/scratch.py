"""An engine's private folder, which lies in `TMPDIR`."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from fal_flower.support.errors import InputError

_LONGEST_FOR_SOCKETS = 36  # bytes; Ray's socket paths beneath it must fit in about 100


def make_scratch() -> Path:
    return Path(tempfile.mkdtemp(prefix="fal"))


def short_path(scratch: Path) -> Path:
    """Return a path to the folder that leaves room for a socket's name: a link, if need be."""
    if len(os.fsencode(scratch)) <= _LONGEST_FOR_SOCKETS:
        return scratch
    try:
        if not _is_linked(scratch):
            _link(scratch).symlink_to(scratch)
    except OSError as error:
        raise InputError(
            f"TMPDIR is too long for Ray's sockets, and {_link(scratch)} cannot be made a link to "
            f"it: {error.strerror}. Set TMPDIR to a path of at most 24 characters"
        ) from None
    return _link(scratch)


def remove_scratch(scratch: Path) -> None:
    with suppress(OSError):
        if _is_linked(scratch):
            _link(scratch).unlink()
    shutil.rmtree(scratch, ignore_errors=True)


def _link(scratch: Path) -> Path:
    return Path("/tmp", scratch.name)


def _is_linked(scratch: Path) -> bool:
    return _link(scratch).is_symlink() and _link(scratch).readlink() == scratch
