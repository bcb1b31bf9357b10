"""The engine: a child process that runs the ServerApp and Ray, and dies with its supervisor.

It reads its job from standard input and writes events, as JSON lines, to the descriptor that
the job names. When standard input closes, for any reason, it ends all that it started.
"""

import json
import os
import shutil
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, TextIO

from fal_flower import plugins, siblings
from fal_flower.config.parse import validate
from fal_flower.errors import InputError, RunError
from fal_flower.events import Event
from fal_flower.launch.placement import Placement
from fal_flower.launch.processes import end_session


def main() -> None:
    job = json.loads(sys.stdin.readline())
    scratch = Path(job["scratch"])
    watchdog = threading.Thread(target=_end_with_supervisor, args=(scratch,))
    watchdog.start()
    pipe = os.fdopen(job["events"], "w", buffering=1)
    try:
        _run(job, scratch, pipe)
        ending: dict[str, str | None] = {"error": None}
    except (InputError, RunError) as error:
        ending = {"error": type(error).__name__, "text": str(error)}
    except Exception as error:
        text = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
        ending = {"error": "RunError", "text": text}
    print(json.dumps(ending), file=pipe)
    watchdog.join()


def _run(job: dict[str, Any], scratch: Path, pipe: TextIO) -> None:
    siblings.pin()
    plugins.search_in(job["plugin_folders"])
    from fal_flower.launch.grid import simulate
    from fal_flower.launch.ray_pool import RayPool
    from fal_flower.runs.folder import LOG

    def emit(event: Event) -> None:
        if event.kind == "opened":
            with (Path(event.text) / LOG).open("ab") as log:
                os.dup2(log.fileno(), sys.stdout.fileno())
                os.dup2(log.fileno(), sys.stderr.fileno())
        print(json.dumps(event), file=pipe)

    config, placement = validate(job["keys"]), Placement(**job["placement"])
    simulate(config, RayPool(config, placement, job["plugin_folders"], scratch, emit), emit)


def _end_with_supervisor(scratch: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    end_session(os.getsid(0))
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
