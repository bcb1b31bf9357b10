"""What fal-flower keeps for a user, outside any run's or site's folder."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "fal-flower")


def secret_path() -> Path:
    return state_folder() / "simulation-secret"


def simulation_secret() -> bytes:
    """It keys a private simulation's hashes, so that its folder cannot confirm a guessed record."""
    if not (path := secret_path()).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=path.parent) as file, suppress(FileExistsError):
            file.write(os.urandom(32).hex().encode())
            file.flush()
            os.fsync(file.fileno())
            path.hardlink_to(file.name)  # of two runs that begin together, the first decides
    return path.read_bytes().strip()
