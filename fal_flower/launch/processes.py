"""End everything that an engine started. An engine that loses its supervisor runs this module."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fal_flower.launch.scratch import remove_scratch

_PATIENCE = 10  # seconds


def end_session(session: int) -> None:
    """Kill the processes of a POSIX session, other than this one, and wait until they are gone."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        found = False
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if pid != os.getpid() and os.getsid(pid) == session:
                    process = psutil.Process(pid)
                    if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                        found = True
                        process.kill()
        if not found:
            return
        time.sleep(0.02)


if __name__ == "__main__":
    end_session(os.getsid(0))
    remove_scratch(Path(sys.argv[1]))
