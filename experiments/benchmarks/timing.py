"""Timing that is fair on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping


def alternately(
    work: Mapping[str, Callable[[], object]],
    repeats: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Run the jobs in turn, `repeats` times, and return each one's median in seconds."""
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(repeats):
        for name, job in work.items():
            start = clock()
            job()
            times[name].append(clock() - start)
    return {name: statistics.median(values) for name, values in times.items()}
