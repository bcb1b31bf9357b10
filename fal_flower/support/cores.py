"""How many cores this process may use, and how many of them are free."""

import os
import time

import joblib
import psutil

_LOOK_EVERY = 2  # seconds
_FIRST_LOOK = 0.2


def usable_cores() -> int:
    """Respect the affinity mask, a container's quota, and what Slurm granted."""
    cores: int = joblib.cpu_count()
    granted = os.environ.get("SLURM_CPUS_PER_TASK", "")
    return min(cores, int(granted)) if granted.isdecimal() and int(granted) else cores


class FreeCores:
    """The cores that other processes have lately left alone."""

    def __init__(self, most: int) -> None:
        self._most, self._before = min(most, usable_cores()), _times()
        time.sleep(_FIRST_LOOK)
        self._count = self._look()

    def __call__(self) -> int:
        if time.monotonic() - self._before[0] > _LOOK_EVERY:
            self._count = self._look()
        return self._count

    def _look(self) -> int:
        before, self._before = self._before, _times()
        free = (self._before[1] - before[1]) / (self._before[0] - before[0])
        return max(1, min(self._most, int(free + 0.25)))


def _times() -> tuple[float, float]:
    """Return the clock, and the processor time that has been idle or ours."""
    cores = psutil.cpu_times(percpu=True)
    mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    idle = sum(core.idle for number, core in enumerate(cores) if number in mine)
    return time.monotonic(), idle + time.process_time()
