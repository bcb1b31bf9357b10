"""`state/`: the clients' states, a file each, so that they need not be in memory.

A file is named by its client and its hash, and never changes. The checkpoint lists the current
ones, so a round that is not committed leaves the earlier states as they were.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path

from safetensors.numpy import load_file

from fal_flower.runs.checkpoint import encode
from fal_flower.support import files
from fal_flower.support.errors import InputError
from strategies.arrays import Arrays

STATES = "state"

_OURS = re.compile(rf"\d+-[0-9a-f]{{16}}\.safetensors({re.escape(files.PARTIAL)})?")


class StateFiles(MutableMapping[int, Arrays]):
    """`hashes` is the checkpoint's list, by client number."""

    def __init__(self, run_folder: Path, hashes: Mapping[str, str]) -> None:
        self._folder, self.hashes = run_folder / STATES, dict(hashes)

    def __getitem__(self, client: int) -> Arrays:
        return load_file(self._path(client))

    def __setitem__(self, client: int, state: Arrays) -> None:
        content = encode(state)
        self.hashes[str(client)] = _hash(content)
        self._folder.mkdir(exist_ok=True)
        files.replace(self._path(client), content)

    def __delitem__(self, client: int) -> None:
        del self.hashes[str(client)]

    def __iter__(self) -> Iterator[int]:
        return map(int, self.hashes)

    def __len__(self) -> int:
        return len(self.hashes)

    def verify(self) -> None:
        for client in self:
            path = self._path(client)
            if not path.is_file() or _hash(path.read_bytes()) != self.hashes[str(client)]:
                raise InputError(
                    f"{path}, the state of client {client}, is missing or damaged; restore it "
                    f"from a copy, or choose another out"
                )

    def prune(self) -> None:
        """Delete the files that are no longer current. Call it once the list is committed."""
        for path in set(self._folder.glob("*")) - {self._path(client) for client in self}:
            if _OURS.fullmatch(path.name):
                path.unlink()

    def _path(self, client: int) -> Path:
        return self._folder / f"{client}-{self.hashes[str(client)]}.safetensors"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
