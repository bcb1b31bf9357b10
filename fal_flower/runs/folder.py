"""The writer of a run folder.

A round has one commit point. Its rows and its sites' stores are synced, and then the checkpoint
is replaced. Everything else is derived from those, and rebuilt when the folder is opened.
"""

import hashlib
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TypeAlias

from fal_flower.config.identity import digest
from fal_flower.config.parse import to_toml
from fal_flower.config.schema import Config
from fal_flower.data.facts import DataFacts
from fal_flower.models.roles import Roles
from fal_flower.runs import tables
from fal_flower.runs.checkpoint import CHECKPOINT, Checkpoint, read_checkpoint
from fal_flower.runs.manifest import MANIFEST, Manifest, library_versions, read_manifest
from fal_flower.runs.pending_sum import PENDING_SUM
from fal_flower.runs.resuming import check_resumable, source_hashes
from fal_flower.runs.states import prune_states, read_state
from fal_flower.runs.tables import CLASSES, CLIENTS, CONFUSION, LOGGED, METRICS, SITES, Row
from fal_flower.runs.tensorboard import Board
from fal_flower.support import files
from fal_flower.support.errors import InputError, RunError, cause
from fal_flower.support.events import Event
from strategies.arrays import Arrays
from strategies.step import ServerState

LOG, _HELD = "run.log", "uncommitted.safetensors"


Findings: TypeAlias = Callable[[Checkpoint], dict[str, Any]]


class RunFolder:
    """Made by `open_folder`, which holds the lock. `findings` gives more of `run.json`."""

    def __init__(
        self,
        path: Path,
        config: Config,
        data: DataFacts,
        roles: Roles,
        initial: ServerState,
        findings: Findings,
        known: Manifest | None,
    ) -> None:
        self.path, self._config, self._findings = path, config, findings
        self._tables = {
            METRICS: tables.metrics_table(path, config),
            CLIENTS: tables.clients_table(path),
            LOGGED: tables.logged_table(path),
            SITES: tables.sites_table(path),
            CLASSES: tables.classes_table(path),
            CONFUSION: tables.confusion_table(path),
        }
        self._board = Board(path) if config.tensorboard else None
        self.manifest = Manifest(
            **data.model_dump(include=set(DataFacts.model_fields)),
            **dict(roles),
            sources=source_hashes(config) | (known.sources if known else {}),
            versions=library_versions(),
            keys=config.flat() | {"out": ""},
        )
        self.checkpoint = self._recover(initial)
        for client in self.checkpoint.client_states:
            read_state(path, self.checkpoint.client_states, int(client))
        rows = self._committed_rows()
        self.last_evaluated = int(rows[METRICS][-1]["round"]) if rows[METRICS] else 0

        # Nothing was written above this line. `run.json` goes first, to mark the folder as ours.
        self.set_status("running")
        files.replace(path / "config.toml", to_toml(config).encode())
        self.checkpoint.write(path)
        for name, kept in rows.items():
            self._tables[name].rewrite(kept)
        self._write_derived_files()
        if self._board:
            self._board.restart(tables.read_metrics(path))

    def commit(self, checkpoint: Checkpoint, rows: Mapping[str, list[Row]]) -> None:
        """Commit a round, with its rows by file."""
        for name, added in rows.items():
            self._tables[name].append(added)
        checkpoint.write(self.path)
        self.checkpoint = checkpoint
        for name in (_HELD, PENDING_SUM):
            (self.path / name).unlink(missing_ok=True)
        self._write_derived_files()
        self.set_status("running")
        if METRICS in rows:
            self.last_evaluated = checkpoint.round
            if self._board:
                self._board.add(rows[METRICS])

    def hold(self, checkpoint: Checkpoint) -> None:
        """Keep a round's result that is about to leave the server, but is not committed yet."""
        checkpoint.write(self.path, _HELD)

    def held(self) -> Checkpoint | None:
        found = read_checkpoint(self.path, _HELD) if (self.path / _HELD).exists() else None
        return found if found and found.round == self.checkpoint.round + 1 else None

    def set_status(self, status: str, error: str | None = None) -> None:
        state = self.checkpoint
        update = {
            "status": status,
            "error": error,
            "rounds_completed": state.round,
            "best_round": state.best_round,
            "collapsed": state.collapsed,
            "weight_norm": state.weight_norm,
        }
        self.manifest = self.manifest.model_copy(update=update | self._findings(state))
        self.manifest.write(self.path)

    def log(self, entry: Event | str) -> None:
        with suppress(OSError), (self.path / LOG).open("a", encoding="utf-8") as file:
            print(f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S}", entry, file=file)

    def _write_derived_files(self) -> None:
        self.checkpoint.write_models(self.path, self.manifest.local)
        prune_states(self.path, self.checkpoint.client_states)

    def _committed_rows(self) -> dict[str, list[Row]]:
        config, done = self._config, range(1, self.checkpoint.round + 1)
        evaluated = dict.fromkeys(filter(config.evaluates, done), 1)
        last = config.rounds if config.rounds % config.eval_every else None
        rows = {
            METRICS: self._tables[METRICS].committed(evaluated, optional=last),
            CLIENTS: self._tables[CLIENTS].committed(dict.fromkeys(done, config.clients)),
        }
        kept = [int(row["round"]) for row in rows[METRICS]]
        for name, rounds in ((LOGGED, done), (SITES, kept), (CLASSES, kept), (CONFUSION, kept)):
            if (self.path / name).exists():
                rows[name] = self._tables[name].rows_of(rounds)
        return rows

    def _recover(self, initial: ServerState) -> Checkpoint:
        identity = " ".join([digest(self._config), *self.manifest.fingerprints])
        run = hashlib.sha256(identity.encode()).hexdigest()[:32]
        state = initial.mean_state
        first = state if any(array.any() for array in state.values()) else {}
        if not (self.path / CHECKPOINT).exists():
            if (self.path / CLIENTS).exists():
                raise InputError(f"{self.path} has lost its {CHECKPOINT}; restore it to resume")
            fresh = Checkpoint(run, initial.model, mean_state=state, initial_state=first)
            if self._config.privacy == "none" or self._config.dp_seed:  # which must be repeatable
                return fresh
            return replace(fresh, run=secrets.token_hex(16), subject=run)
        checkpoint = read_checkpoint(self.path)
        if (checkpoint.subject or checkpoint.run) != run:
            raise InputError(f"{self.path / CHECKPOINT} belongs to other keys or other data")
        if _layout(checkpoint.model) != _layout(initial.model):
            raise InputError(f"the model's layers have changed since {self.path} was begun")
        if _layout(checkpoint.mean_state) != _layout(initial.mean_state):
            raise InputError(f"the correction's state has changed since {self.path} was begun")
        if checkpoint.round > self._config.rounds:
            raise InputError(
                f"{self.path} already has {checkpoint.round} rounds, more than "
                f"rounds={self._config.rounds}; choose another out"
            )
        return replace(checkpoint, initial_state=checkpoint.initial_state or first)


@contextmanager
def open_folder(
    path: Path,
    config: Config,
    data: DataFacts,
    roles: Roles,
    initial: ServerState,
    findings: Findings,
) -> Iterator[RunFolder]:
    """Begin or resume a run, and record in `run.json` how it ends."""
    with _locked(path), _explaining_disk_errors(path):
        known = check_resumable(path, config)  # another run may have come and gone meanwhile
        folder = RunFolder(path, config, data, roles, initial, findings, known)
        try:
            with _explaining_disk_errors(path):
                yield folder
        except BaseException as error:
            folder.log(f"{type(error).__name__}: {error}")
            with suppress(OSError, ValueError):
                if isinstance(error, Exception):
                    folder.set_status("failed", cause(error))
                else:
                    folder.set_status("interrupted")
            raise
        folder.set_status("finished")


def mark_ended(path: Path, status: Literal["interrupted", "failed"], error: str | None) -> None:
    """Record the end of a run whose own process could not."""
    if not (path / MANIFEST).exists():
        return
    with suppress(InputError, OSError), _locked(path):
        files.remove_partial(path)
        if (manifest := read_manifest(path)).status == "running":
            manifest.model_copy(update={"status": status, "error": error}).write(path)


def _locked(path: Path) -> AbstractContextManager[None]:
    return files.locked(path, f"another run is writing to {path}; choose another out")


@contextmanager
def _explaining_disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write to {path}: {error.strerror or error}") from error


def _layout(model: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in model.items()}
