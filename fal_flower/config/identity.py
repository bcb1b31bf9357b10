"""When two configs are the same run."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from fal_flower.config.schema import Config

# The data is compared by its fingerprints, so its location is free to change.
FREE_KEYS = ("dataset", "rounds", "round-timeout", "wait-timeout", "quorum", "tensorboard", "out")


def compared_keys(config: Config) -> dict[str, Any]:
    keys = config.flat() | config.resolved()
    return {key: value for key, value in keys.items() if key not in FREE_KEYS}


def digest(config: Config) -> str:
    """Hash the compared keys that are off their defaults, so that new keys leave it unchanged."""
    defaults = compared_keys(Config())
    changed = {key: value for key, value in compared_keys(config).items() if value != defaults[key]}
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]


def run_path(config: Config, base: Path) -> Path:
    """Return `out`, or by default `base/runs/DATASET-HASH`."""
    if config.out:
        return Path(config.out).expanduser()
    name = re.sub(r"\W+", "-", Path(config.dataset.removeprefix("hf:")).stem).strip("-")
    return base / "runs" / f"{name or 'data'}-{digest(config)}"
