"""`fal_flower.run`."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fal_flower.config.parse import load
from fal_flower.launch.placement import Placement
from fal_flower.launch.supervisor import launch
from fal_flower.progress import showing_progress
from fal_flower.runs.tables import METRICS

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class RunResult:
    path: Path

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        """The rows of `metrics.csv`."""
        import pandas as pd

        return pd.read_csv(self.path / METRICS)


def run(
    preset_or_file: str | Path | None = None,
    *,
    engine: str = "ray",
    workers: int | None = None,
    gpu_share: float | None = None,
    ray_address: str | None = None,
    **keys: Any,
) -> RunResult:
    """Train, or resume, as `fal-flower run` does. Write `local-epochs` as `local_epochs`.

    Raises `InputError` for bad input and `RunError` for a run that fails.
    """
    config = load(preset_or_file, keys)
    placement = Placement(engine, workers, gpu_share, ray_address)
    with showing_progress() as emit:
        return RunResult(launch(config, placement, emit))
