"""`fal_flower.run`."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fal_flower.config.parse import load_noting_idle_keys
from fal_flower.launch.placement import Placement
from fal_flower.launch.supervisor import launch
from fal_flower.runs.tables import METRICS
from fal_flower.support.events import Event
from fal_flower.support.progress import showing_progress
from fal_flower.support.signals import unwinding_first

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
    config, warnings = load_noting_idle_keys(preset_or_file, keys)
    placement = Placement(engine, workers, gpu_share, ray_address)
    with unwinding_first(), showing_progress() as emit:
        for warning in warnings:
            emit(Event("warning", warning))
        return RunResult(launch(config, placement, emit))
