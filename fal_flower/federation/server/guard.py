"""A federation's server must ask for the operator's secret."""

from pathlib import Path

from fal_flower.support.errors import InputError

OPERATOR = "operator.sha256"
"""The file in a federation's `server/` that holds the digest of the operator's secret."""


def check_guarded(home: Path) -> None:
    """`home` is the SuperLink's folder. One that `deploy` did not write is its owner's to guard."""
    deployed = (home / "start.sh").exists() and (home / "server.key").exists()
    if deployed and not (home / OPERATOR).exists():
        raise InputError(
            "this federation has no operator's secret, so whoever reaches its port can run code "
            "at every site. Stop its server and its sites, run `fal-flower deploy` again, and "
            "hand out the new folders. To resume a run, give deploy its run folder as out="
        )
