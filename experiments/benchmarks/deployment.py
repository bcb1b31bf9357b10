"""What a message and secure aggregation cost, with the sites and their server on this machine."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import TypeAlias

import psutil
import typer

from experiments.benchmarks.commands import FAL_FLOWER, output
from fal_flower.runs.tables import CLIENTS, read_metrics

_LITTLE_WORK = "partition=iid local-epochs=1 attack=none"
_KEYS = f"{_LITTLE_WORK} smoothing=ssa eval-attack-steps=1 device=cpu"
_MODELS = {"small-cnn": "model=small-cnn", "ResNet-18": "model=resnet18 width=1"}
_STOCK = (
    "cd federation/site-{site} && FLWR_HOME=$PWD exec flower-supernode --root-certificates ca.crt "
    "--superlink 127.0.0.1:{port} --auth-supernode-private-key key --host 127.0.0.1 --port {own} "
    """--node-config 'partition-id={site} data-path="{data}"'"""
)
_ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}


_Run: TypeAlias = Callable[[str, str], tuple[Path, list[float]]]


def a_message(keys: str, *, stock: bool) -> float:
    """Return the median over the rounds after the first, each of which is two messages."""
    with _small_federation(keys, sites=2, stock=stock) as run:
        out, _ = run("out", "eval-every=1")
        return _median_step([row["elapsed_seconds"] for row in read_metrics(out)]) / 2


def secure_rounds(keys: str, rounds: int) -> Iterator[float]:
    """Yield the median round at five sites, plain and then secure, with no evaluation in it."""
    keys = f"{keys} rounds={rounds + 1} eval-every={rounds + 1}"
    with _small_federation(keys, sites=5) as run:
        for secure in ("false", "true"):
            _, ends = run(f"secure-{secure}", f"secure-aggregation={secure}")
            yield _median_step(ends[:rounds])


def _median_step(times: list[float]) -> float:
    return statistics.median(after - before for before, after in pairwise(times))


@contextmanager
def _small_federation(keys: str, sites: int, *, stock: bool = False) -> Iterator[_Run]:
    keys = f"{keys} clients={sites} train-size={4 * sites} test-size={2 * sites}"
    with tempfile.TemporaryDirectory() as folder:
        output([*FAL_FLOWER, "partition", *keys.split(), "--out", folder])
        paths = [Path(folder, f"site-{site}.npz") for site in range(sites)]
        with federation(keys, paths, stock=stock) as run:
            yield run


@contextmanager
def federation(keys: str, paths: Sequence[Path], *, stock: bool = False) -> Iterator[_Run]:
    """Yield a function that plays a run, and returns its folder and when each round ended."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def start(command: str) -> subprocess.Popen[bytes]:
            quiet, environment = subprocess.DEVNULL, os.environ | _ENVIRONMENT
            process = subprocess.Popen(
                command, shell=True, cwd=folder, env=environment, stdout=quiet, stderr=quiet
            )
            stack.callback(_end, process)
            return process

        def run(name: str, changes: str) -> tuple[Path, list[float]]:
            out, log, ends = Path(folder, name), Path(folder, "operator.log"), list[float]()
            process = start(
                f"""federation/operator/run.sh -c 'out="{out}" {changes}' >{log} 2>&1"""
            )
            while process.poll() is None:
                table = (out / CLIENTS).read_text() if (out / CLIENTS).exists() else ""
                if table.count("\n") > len(paths) * (len(ends) + 1):
                    ends.append(time.monotonic())
                time.sleep(0.05)
            if process.returncode:
                raise RuntimeError(f"the run failed: {log.read_text()}")
            return out, ends

        port = _free_port()
        start(
            f"fal-flower deploy {keys} --sites {len(paths)} --host 127.0.0.1 --port {port}"
        ).wait()
        start("federation/server/start.sh")
        while start("federation/operator/flwr.sh ls").wait():
            time.sleep(1)
        start("federation/operator/register.sh").wait()
        for site, data in enumerate(paths):
            theirs = _STOCK.format(site=site, port=port, own=_free_port(), data=data)
            start(theirs if stock else f"federation/site-{site}/start.sh '{data}'")
        yield run


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def main(rounds: int = 4, secure: bool = False, more_keys: str = "") -> None:
    """With --secure, compare a ResNet-18 round with and without secure aggregation."""
    if secure:
        keys = f"{_KEYS} {_MODELS['ResNet-18']} {more_keys}"
        plain, masked = secure_rounds(keys, rounds)
        print(f"A round: {plain:.1f} s plain, {masked:.1f} s secure ({masked / plain - 1:+.0%})")
        return
    for name, model in _MODELS.items():
        keys = f"{_KEYS} {model} {more_keys} rounds={rounds}"
        ours, stock = a_message(keys, stock=False), a_message(keys, stock=True)
        print(f"{name}: {ours:.1f} s a message, and {stock:.1f} s on stock SuperNodes", flush=True)


if __name__ == "__main__":
    typer.run(main)
