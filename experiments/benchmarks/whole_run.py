"""A whole `cifar10-small` run against the peers', one worker against two, and the overhead."""

import json
import os
import socket
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from experiments.benchmarks import commands
from experiments.benchmarks.timing import alternately
from fal_flower.assembly.model import build_model
from fal_flower.config.parse import load, split_words, to_toml
from fal_flower.config.schema import Config
from fal_flower.support.compute import pick_device

_WARM, _TIMED = 4, 4  # rounds; each stretch ends with an evaluation, as in the preset


def _stock_flower(config: Config, sites: Path) -> str:
    (path := sites / "config.toml").write_text(to_toml(config))
    command = [sys.executable, "-m", "experiments.benchmarks.peer", str(path), str(sites), "2"]
    return commands.output(command)


def _pfl(python: Path, config: Config, sites: Path) -> str:
    """Two processes share the clients, and add up their updates over loopback."""
    torch.save(build_model(config, (3, config.image_size, config.image_size), 10), sites / "model")
    (sites / "keys.json").write_text(json.dumps(config.flat() | {"rho": config.radius}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shared = {"PFL_WORKER_ADDRESSES": f"{address},{address}", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"CUDA_VISIBLE_DEVICES": ""}  # or it would want a card for each process
    command = [str(python), "-m", "experiments.benchmarks.pfl_peer", str(sites)]

    def work(rank: int) -> str:
        return commands.output(command, os.environ | shared | {"PFL_WORKER_RANK": str(rank)})

    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(work, range(2))
    return first


def against_peers(words: list[str], repeats: int, pfl: Path | None) -> None:
    config = load(*split_words(words))
    with tempfile.TemporaryDirectory() as folder:
        sites = Path(folder, "sites")
        commands.output([*commands.FAL_FLOWER, "partition", *words, "--out", str(sites)])
        peers = {"Flower": _stock_flower} | ({"pfl": partial(_pfl, pfl)} if pfl else {})

        def peer(name: str) -> None:
            print(f"  {name}'s", peers[name](config, sites).splitlines()[-1], flush=True)

        work = {"ours": partial(commands.run, *words, "--workers", "2")}
        times = alternately(work | {name: partial(peer, name) for name in peers}, repeats)
    ours = times.pop("ours")
    for name, theirs in times.items():
        print(f"Whole run: {ours:.0f} s against {name}'s {theirs:.0f} s, {theirs / ours:.2f}x")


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


def five_clients(words: list[str], repeats: int) -> None:
    """Two cores cannot share five clients evenly, unless a spare worker takes the last."""
    options = {"the default": [], "two": ["--workers", "2"], "five": ["--workers", "5"]}
    rounds: dict[str, list[float]] = {name: [] for name in options}
    for _ in range(repeats):
        for name, option in options.items():
            result = commands.run(*words, "clients=5", f"rounds={_WARM + _TIMED}", *option)
            rounds[name].append((result.elapsed[-1] - result.elapsed[0]) / _TIMED)
    for name, seconds in rounds.items():
        print(f"A round of five clients, with {name} workers: {statistics.median(seconds):.2f} s")


def main(
    dataset: str = "cifar10",
    repeats: int = 3,
    device: str = "auto",
    pfl: Annotated[Path | None, typer.Option(help="A Python that has pfl and foolbox.")] = None,
) -> None:
    if pfl and pick_device(device).type != "cpu":
        raise typer.BadParameter("--pfl compares on the CPU, so give --device cpu")
    words = ["cifar10-small", f"dataset={dataset}", "strategy=vfal", "smoothing=ssa"]
    words.append(f"device={pick_device(device).type}")
    against_peers(words, repeats, pfl)
    by_workers(words, repeats)
    five_clients(words, repeats)


if __name__ == "__main__":
    typer.run(main)
