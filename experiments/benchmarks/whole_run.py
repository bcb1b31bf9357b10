"""A whole `cifar10-small` run against the peer's, one worker against two, and the overhead."""

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import typer

from experiments.benchmarks import commands
from experiments.benchmarks.timing import alternately
from fal_flower.config.parse import load, split_words, to_toml
from fal_flower.support.compute import pick_device

_WARM, _TIMED = 4, 4  # rounds; each stretch ends with an evaluation, as in the preset


def against_peer(words: list[str], repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        config, sites = Path(folder, "config.toml"), Path(folder, "sites")
        config.write_text(to_toml(load(*split_words(words))))
        quietly = partial(subprocess.run, check=True, capture_output=True, text=True)
        quietly([*commands.FAL_FLOWER, "partition", config, "--out", sites])

        def peer() -> None:
            result = quietly(
                [sys.executable, "-m", "experiments.benchmarks.peer", config, sites, "2"]
            )
            print("  the peer's", result.stdout.splitlines()[-1], flush=True)

        command = partial(commands.run, *words, "--workers", "2")
        ours, theirs = alternately({"ours": command, "peer": peer}, repeats).values()
    print(f"Whole run: {ours:.0f} s against the peer's {theirs:.0f} s, {theirs / ours:.2f}x")


def by_workers(words: list[str], repeats: int) -> None:
    rounds: dict[int, list[float]] = {1: [], 2: []}
    outside: dict[int, list[float]] = {1: [], 2: []}
    for _ in range(repeats):
        for workers in rounds:
            result = commands.run(*words, f"rounds={_WARM + _TIMED}", "--workers", str(workers))
            seconds = result.elapsed[-1] - result.elapsed[0]
            worked = sum(time for number, time in result.client_seconds().items() if number > _WARM)
            rounds[workers].append(seconds / _TIMED)
            outside[workers].append(1 - worked / workers / seconds)
    one, two = map(statistics.median, rounds.values())
    print(f"A round: {one:.2f} s with one worker and {two:.2f} s with two, {one / two:.2f}x")
    for workers, shares in outside.items():
        print(f"Outside the clients' work, {workers} worker(s): {statistics.median(shares):.1%}")


def main(dataset: str = "cifar10", repeats: int = 3, device: str = "auto") -> None:
    words = ["cifar10-small", f"dataset={dataset}", "strategy=vfal", "smoothing=ssa"]
    words.append(f"device={pick_device(device).type}")
    against_peer(words, repeats)
    by_workers(words, repeats)


if __name__ == "__main__":
    typer.run(main)
