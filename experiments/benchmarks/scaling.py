"""How time and memory grow with the clients, the data and the rounds."""

import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import pairwise, product
from multiprocessing import get_context
from resource import RUSAGE_SELF, getrusage
from time import perf_counter
from typing import Any

import psutil
import typer

from experiments.benchmarks import commands
from fal_flower.config.parse import load
from fal_flower.data.shards import make_shards
from fal_flower.support.compute import pick_device

app = typer.Typer(add_completion=False)


def _a_round(*words: str) -> float:
    result = commands.run(*words, "rounds=4")
    return statistics.median(after - before for before, after in pairwise(result.elapsed))


@app.command()
def time(dataset: str = "cifar10", device: str = "auto") -> None:
    """Time at ten times the clients, data and rounds, and memory over rounds."""
    small = ["cifar10-small", f"dataset={dataset}", f"device={device}", "--workers", "2"]
    small += ["partition=iid", "local-epochs=1", "eval-every=1"]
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


@app.command()
def memory(few: int = 8, many: int = 48) -> None:
    """The peak memory that each added ResNet-18 client costs, with and without a state."""
    words = ["model=resnet18", "width=1", "partition=iid", "device=cpu", "smoothing=ssa"]
    words += ["rounds=1", "local-epochs=1", "attack=none", "eval-attack-steps=1"]
    for engine in (["--engine", "inline"], ["--workers", "2"]):
        for method in ("correction=none", "correction=scaffold", "aggregator=median"):
            low, high = (
                commands.run(
                    *[*words, *engine, method, f"clients={count}"],
                    *[f"train-size={2 * count}", f"test-size={count}"],
                    watch_memory=True,
                ).peak_gigabytes()
                for count in (few, many)
            )
            print(
                f"{' '.join(engine)} {method}: {low:.2f} GB for {few} clients and {high:.2f} GB "
                f"for {many}, or {1000 * (high - low) / (many - few):.1f} MB a client",
                flush=True,
            )


@app.command()
def share(device: str = "auto") -> None:
    """Fail if memory grows while 40 clients share the device for 20 rounds."""
    on_card = pick_device(device).type == "cuda"
    words = ["clients=40", "shared-percent=2", "rounds=20", "local-epochs=1", "eval-every=5"]
    result = commands.run(*words, f"device={device}", watch_memory=True, on_card=on_card)
    early, late = result.gigabytes(5, 10), result.gigabytes(15, 19)
    print(f"{result.seconds:.0f} s; {early:.2f} GB in rounds 6-11 and {late:.2f} GB in 16-20")
    if late > 1.05 * early:
        raise SystemExit("Memory grew by more than 5%")


@app.command()
def table(rows: int = 1_000_000, columns: int = 50) -> None:
    """The time and the added peak memory of reading a table and splitting it among ten clients."""
    with tempfile.TemporaryDirectory() as folder:
        for count, kind in product((rows // 10, rows), ("csv", "parquet")):
            path = f"{folder}/table.{kind}"
            _in_a_new_process(_write_table, path, count, columns)
            seconds, added = _in_a_new_process(_read_table, path)
            print(
                f"{count:,} x {columns} as {kind}: {seconds:.1f} s and {added / 1e6:.0f} MB, or "
                f"{added / (4 * count * columns):.1f} times the float32 array",
                flush=True,
            )


def _in_a_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _write_table(path: str, rows: int, columns: int) -> None:
    import duckdb

    numbers = ", ".join(f"round(random() * 100, 3) AS c{i}" for i in range(columns))
    duckdb.sql("SET enable_progress_bar = false")
    duckdb.sql(f"COPY (SELECT {numbers}, range % 2 AS label FROM range({rows})) TO '{path}'")


def _read_table(path: str) -> tuple[float, int]:
    import_module("fal_flower.data.readers.tables.reader")
    config = load(None, {"dataset": path, "rho": 0.05})
    before, start = psutil.Process().memory_info().rss, perf_counter()
    make_shards(config)
    return perf_counter() - start, 1024 * getrusage(RUSAGE_SELF).ru_maxrss - before


if __name__ == "__main__":
    app()
