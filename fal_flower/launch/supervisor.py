"""Start a run, restart its engine if that dies, and leave no process behind."""

import json
import os
import site
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from fal_flower import errors, siblings
from fal_flower.config.identity import run_path
from fal_flower.config.schema import Config
from fal_flower.errors import EngineError, RunError
from fal_flower.events import Emit, Event
from fal_flower.launch.placement import Placement
from fal_flower.launch.processes import end_session
from fal_flower.runs.folder import mark_ended
from fal_flower.runs.resuming import check_resumable

MAX_RESTARTS = 3

_LONGEST_TEMP = 24  # characters; Ray's socket paths beneath it must fit in about 100


def launch(config: Config, placement: Placement, emit: Emit) -> Path:
    """Run to the end, and return the run folder."""
    path = run_path(config, Path.cwd())
    config = config.model_copy(update={"out": str(path)})
    check_resumable(path, config)
    if placement.engine == "inline":
        from fal_flower.launch.grid import in_this_process, simulate

        placement.plan_here(config)
        simulate(config, in_this_process, emit)
        return path
    restarts = 0
    while True:
        try:
            _run_engine(config, placement, emit)
            return path
        except KeyboardInterrupt:
            mark_ended(path, "interrupted", None)
            raise
        except EngineError as error:
            if (restarts := restarts + 1) > MAX_RESTARTS:
                mark_ended(path, "failed", str(error))
                raise RunError(
                    f"{error}, and {MAX_RESTARTS} restarts did not help. If memory ran out, lower "
                    f"--workers or batch-size"
                ) from None
            emit(Event("warning", f"Restarting ({restarts} of {MAX_RESTARTS}), because {error}"))


def _run_engine(config: Config, placement: Placement, emit: Emit) -> None:
    base = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP else "/tmp"
    reader, writer = os.pipe()
    with (
        tempfile.TemporaryDirectory(prefix="fal", dir=base, ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as early_output,
        os.fdopen(reader) as events,
        # Ray puts the working directory on its workers' import path, so that must be empty.
        subprocess.Popen(
            [sys.executable, "-m", "fal_flower.launch.engine"],
            stdin=subprocess.PIPE,
            stdout=early_output,
            stderr=early_output,
            bufsize=0,
            cwd=scratch,
            env=_environment(),
            pass_fds=[writer],
            start_new_session=True,
        ) as engine,
    ):
        os.close(writer)
        job = {
            "keys": config.flat(),
            "placement": asdict(placement),
            "plugin_folders": [str(Path(folder).absolute()) for folder in sys.path],
            "scratch": scratch,
            "events": writer,
        }
        try:
            assert engine.stdin is not None
            engine.stdin.write(json.dumps(job).encode() + b"\n")
            for line in events:
                if isinstance(entry := json.loads(line), list):
                    emit(Event(*entry))
                elif entry["error"]:
                    raise getattr(errors, entry["error"])(entry["text"])
                else:
                    return
        finally:
            end_session(engine.pid)
        early_output.seek(0)
        last_words = early_output.read().decode(errors="replace").strip().splitlines()[-1:]
        raise EngineError(": ".join([f"the engine ended with code {engine.wait()}", *last_words]))


def _environment() -> dict[str, str]:
    environment = dict(os.environ, PYTHONUNBUFFERED="1", RAY_COLOR_PREFIX="0")
    environment.pop("RAY_ADDRESS", None)
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    if str(siblings.ROOT) not in site.getsitepackages():
        folders.insert(0, str(siblings.ROOT))
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(f).absolute()) for f in folders if f)
    if cache := environment.get("FAL_FLOWER_DATA"):
        environment["FAL_FLOWER_DATA"] = str(Path(cache).expanduser().absolute())
    return environment
