"""Hashes of the files that a run's keys name, so that an edit never passes for the same run."""

import hashlib
from pathlib import Path

from fal_flower.assembly import plugins
from fal_flower.config.schema import Config
from fal_flower.runs.checkpoint import WEIGHT_FILES


def init_file(config: Config) -> Path | None:
    if config.init in ("", "pretrained"):
        return None
    path = Path(config.init).expanduser()
    return path / WEIGHT_FILES["latest"] if path.is_dir() else path


def source_hashes(config: Config) -> dict[str, str]:
    """Return them by key. An `init` that is gone has none, since resuming does not read it."""
    hashes = plugins.source_hashes(config)
    if (path := init_file(config)) and path.is_file():
        with path.open("rb") as file:
            hashes["init"] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return hashes
