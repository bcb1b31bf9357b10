"""The writer of a run folder.

A round has one commit point. Its rows are appended and synced, and then the checkpoint is
replaced. Everything else is derived from those, and rebuilt when the folder is opened.
"""

import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from fal_flower import files
from fal_flower.config.identity import digest
from fal_flower.config.parse import to_toml
from fal_flower.config.schema import Config
from fal_flower.errors import InputError, RunError, cause
from fal_flower.events import Event
from fal_flower.runs import tables
from fal_flower.runs.board import Board
from fal_flower.runs.checkpoint import CHECKPOINT, Checkpoint, State, read_checkpoint
from fal_flower.runs.manifest import DataFacts, Manifest, library_versions, read_manifest
from fal_flower.runs.resuming import LOCK, check_resumable
from fal_flower.runs.tables import Row

LOG = "run.log"

_LOCK_PATIENCE = 2  # seconds; a run that was just killed takes a moment to let go
_DRAW_EVERY = 60  # seconds


class RunFolder:
    """Made by `open_folder`, which holds the lock."""

    def __init__(self, path: Path, config: Config, data: DataFacts, initial: State) -> None:
        self.path, self._config = path, config
        self._metrics, self._clients = (
            tables.metrics_table(path, config),
            tables.clients_table(path),
        )
        self._board = Board(path) if config.tensorboard else None
        self._drawn = time.monotonic()
        self.manifest = Manifest(
            **data.model_dump(include=set(DataFacts.model_fields)),
            versions=library_versions(),
            keys=config.flat() | {"out": ""},
        )
        self.checkpoint = self._recover(initial)
        done = range(1, self.checkpoint.round + 1)
        evaluated = dict.fromkeys(filter(config.evaluates, done), 1)
        last = config.rounds if config.rounds % config.eval_every else None
        metric_lines = self._metrics.committed(evaluated, optional=last)
        client_lines = self._clients.committed(dict.fromkeys(done, config.clients))
        self.last_evaluated = int(metric_lines[-1].split(",")[0]) if metric_lines[1:] else 0

        # Nothing was written above this line. `run.json` goes first, to mark the folder as ours.
        self.set_status("running")
        files.replace(path / "config.toml", to_toml(config).encode())
        self.checkpoint.write(path)
        self._metrics.rewrite(metric_lines)
        self._clients.rewrite(client_lines)
        self.checkpoint.write_models(path)
        if self._board:
            self._board.restart(tables.read_metrics(path))

    def commit(
        self, checkpoint: Checkpoint, client_rows: list[Row], metric_rows: list[Row]
    ) -> None:
        self._clients.append(client_rows)
        self._metrics.append(metric_rows)
        checkpoint.write(self.path)
        self.checkpoint = checkpoint
        checkpoint.write_models(self.path)
        self.set_status("running")
        if metric_rows:
            self.last_evaluated = checkpoint.round
            if self._board:
                self._board.add(metric_rows)
            if time.monotonic() - self._drawn > _DRAW_EVERY:
                self.draw()

    def set_status(self, status: str, error: str | None = None) -> None:
        state, config = self.checkpoint, self._config
        noisy = config.smoothing == "rsa" and state.weight_norm
        update = {
            "status": status,
            "error": error,
            "rounds_completed": state.round,
            "best_round": state.best_round,
            "collapsed": state.collapsed,
            "weight_norm": state.weight_norm,
            "gamma_over_weight_norm": config.gamma / (state.weight_norm or 1) if noisy else None,
            "resolved": config.resolved() | {"alpha": state.alpha, "device": state.device},
        }
        self.manifest.model_copy(update=update).write(self.path)

    def draw(self) -> None:
        from fal_flower.plots import draw_gap

        rows = tables.read_metrics(self.path) if self.last_evaluated else []
        if rows:
            draw_gap(self.path / "gap.png", rows, self._config)
        self._drawn = time.monotonic()

    def log(self, entry: Event | str) -> None:
        with suppress(OSError), (self.path / LOG).open("a", encoding="utf-8") as file:
            print(f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S}", entry, file=file)

    def _recover(self, initial: State) -> Checkpoint:
        identity = " ".join([digest(self._config), *self.manifest.fingerprints])
        run = hashlib.sha256(identity.encode()).hexdigest()[:32]
        if not (self.path / CHECKPOINT).exists():
            if self._clients.path.exists():
                raise InputError(f"{self.path} has lost its {CHECKPOINT}; restore it to resume")
            return Checkpoint(run, initial)
        checkpoint = read_checkpoint(self.path)
        if checkpoint.run != run:
            raise InputError(f"{self.path / CHECKPOINT} belongs to other keys or other data")
        if _layout(checkpoint.model) != _layout(initial):
            raise InputError(f"the model's layers have changed since {self.path} was begun")
        if checkpoint.round > self._config.rounds:
            raise InputError(
                f"{self.path} already has {checkpoint.round} rounds, more than "
                f"rounds={self._config.rounds}; choose another out"
            )
        return checkpoint


@contextmanager
def open_folder(path: Path, config: Config, data: DataFacts, initial: State) -> Iterator[RunFolder]:
    """Begin or resume a run, and record in `run.json` how it ends."""
    with _locked(path), _explaining_disk_errors(path):
        check_resumable(path, config)  # another run may have come and gone since the first check
        folder = RunFolder(path, config, data, initial)
        try:
            with _explaining_disk_errors(path):
                yield folder
                folder.draw()
        except BaseException as error:
            folder.log(f"{type(error).__name__}: {error}")
            with suppress(OSError, ValueError):
                if isinstance(error, Exception):
                    folder.set_status("failed", cause(error))
                else:
                    folder.set_status("interrupted")
                folder.draw()
            raise
        folder.set_status("finished")


def mark_ended(path: Path, status: Literal["interrupted", "failed"], error: str | None) -> None:
    """Record the end of a run whose own process could not."""
    with suppress(InputError, OSError), _locked(path):
        if (manifest := read_manifest(path)).status == "running":
            manifest.model_copy(update={"status": status, "error": error}).write(path)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path / LOCK, timeout=_LOCK_PATIENCE))
        except Timeout:
            raise InputError(f"another run is writing to {path}; choose another out") from None
        except OSError as error:
            raise InputError(f"cannot write to {path}: {error.strerror}") from None
        yield


@contextmanager
def _explaining_disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write to {path}: {error.strerror or error}") from error


def _layout(model: State) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in model.items()}
