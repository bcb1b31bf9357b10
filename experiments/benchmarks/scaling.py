"""Time at ten times the clients, data and rounds, and memory over rounds and at full width."""

import statistics
from itertools import pairwise

import typer

from experiments.benchmarks import commands


def _a_round(*words: str) -> float:
    result = commands.run(*words, "rounds=4")
    return statistics.median(after - before for before, after in pairwise(result.elapsed))


def main(dataset: str = "cifar10") -> None:
    base = [f"dataset={dataset}", "device=cpu", "--workers", "2"]
    small = ["cifar10-small", *base, "partition=iid", "local-epochs=1", "eval-every=1"]
    for name, sizes in {
        "clients": [(100, 1000), (1000, 10_000)],
        "data": [(10, 1000), (10, 10_000)],
    }.items():
        few, many = (
            _a_round(*small, f"clients={clients}", f"train-size={size}", f"test-size={size // 10}")
            for clients, size in sizes
        )
        print(f"10x the {name}: {few:.2f} s to {many:.2f} s a round, {many / few:.1f}x", flush=True)

    result = commands.run(
        *small, "train-size=100", "test-size=100", "rounds=101", watch_memory=True
    )
    ten, hundred = (result.elapsed[last] - result.elapsed[0] for last in (10, 100))
    print(f"10x the rounds: {ten:.1f} s to {hundred:.1f} s, {hundred / ten:.1f}x")
    early, late = result.gigabytes(10, 20), result.gigabytes(90, 100)
    print(f"Memory: {early:.2f} GB in rounds 10-20 and {late:.2f} GB in rounds 90-100", flush=True)

    # Full batches set the peak; the number of attack steps does not change it.
    full = ["train-size=2560", "test-size=400", "local-epochs=1", "rounds=2"]
    cheap = ["attack-steps=1", "eval-attack-steps=1"]
    result = commands.run("paper-cifar10", *base, *full, *cheap, watch_memory=True)
    print(f"40 clients at full width: {max(size for _, size in result.memory):.2f} GB at the peak")


if __name__ == "__main__":
    typer.run(main)
