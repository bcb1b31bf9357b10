"""Whether a config may write to a folder."""

from pathlib import Path

from fal_flower.config.identity import compared_keys
from fal_flower.config.schema import Config
from fal_flower.runs.manifest import MANIFEST, Manifest, read_manifest
from fal_flower.support.errors import InputError
from fal_flower.support.files import PARTIAL

LOCK = ".lock"

_HARMLESS = {LOCK, MANIFEST + PARTIAL, ".DS_Store", "lost+found"}


def check_resumable(folder: Path, config: Config) -> Manifest | None:
    """Return the run that `config` continues, or None for a new one. Writes nothing."""
    try:
        names = {path.name for path in folder.iterdir()} - _HARMLESS
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"cannot use {folder} as the run folder: {error.strerror}") from None
    if not names:
        return None
    if MANIFEST not in names:
        raise InputError(f"{folder} holds {min(names)} and is not a run folder; choose another out")
    manifest = read_manifest(folder)
    old = manifest.config
    then, now = compared_keys(old), compared_keys(config)
    if changed := [f"{key}={then[key]} (now {now[key]})" for key in now if then[key] != now[key]]:
        raise InputError(f"{folder} holds a run with {', '.join(changed)}; choose another out")
    if old.rounds != config.rounds and (key := config.depends_on_rounds):
        raise InputError(
            f"{folder} holds a run with rounds={old.rounds}, and {key} "
            f"depends on that total, so it cannot change; choose another out"
        )
    return manifest
