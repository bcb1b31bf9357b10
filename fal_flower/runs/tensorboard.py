"""Optional TensorBoard logs of the rows of `metrics.csv`."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from fal_flower.support.errors import InputError


class Board:
    def __init__(self, folder: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise InputError(
                "TensorBoard is missing; install fal-flower with its `tensorboard` extra"
            ) from None
        self._path, self._writer_class = folder / "tensorboard", SummaryWriter

    def restart(self, rows: Iterable[Mapping[str, float | str]]) -> None:
        """Replace the logs, which may hold rounds that were never committed."""
        for path in self._path.glob("events.out.tfevents.*"):
            path.unlink()
        self._writer = self._writer_class(str(self._path))
        self.add(rows)

    def add(self, rows: Iterable[Mapping[str, float | str]]) -> None:
        for row in rows:
            for name, value in row.items():
                if name != "round":
                    self._writer.add_scalar(name, value, int(row["round"]))
        self._writer.flush()
