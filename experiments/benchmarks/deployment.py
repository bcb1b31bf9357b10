"""What a message and secure aggregation cost, with the sites and their server on this machine."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import typer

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


def a_message(keys: str, *, stock: bool) -> float:
    """Return the median over the rounds after the first, each of which is two messages."""
    with _running(f"{keys} eval-every=1", sites=2, stock=stock) as (run, out):
        run.wait()
        elapsed = [row["elapsed_seconds"] for row in read_metrics(out)]
    return _median_step(elapsed) / 2


def a_round(keys: str, rounds: int) -> float:
    """Return the median at five sites, over the rounds that neither start up nor evaluate."""
    ends: list[float] = []
    with _running(f"{keys} rounds={rounds + 1} eval-every={rounds + 1}", sites=5) as (run, out):
        while run.poll() is None:
            lines = (out / CLIENTS).read_text().count("\n") if (out / CLIENTS).exists() else 0
            if lines > 5 * (len(ends) + 1):
                ends.append(time.monotonic())
            time.sleep(0.05)
    return _median_step(ends[:rounds])


def _median_step(times: list[float]) -> float:
    return statistics.median(after - before for before, after in pairwise(times))


@contextmanager
def _running(
    keys: str, sites: int, *, stock: bool = False
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Yield the operator's process, and the run folder."""
    keys = f"{keys} clients={sites} train-size={4 * sites} test-size={2 * sites}"
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def start(command: str) -> subprocess.Popen[bytes]:
            quiet, environment = subprocess.DEVNULL, os.environ | _ENVIRONMENT
            process = subprocess.Popen(
                command, shell=True, cwd=folder, env=environment, stdout=quiet, stderr=quiet
            )
            stack.callback(_end, process)
            return process

        port = _free_port()
        start(f"fal-flower partition {keys} --out sites").wait()
        start(f"fal-flower deploy {keys} out=out --host 127.0.0.1 --port {port}").wait()
        start("federation/server/start.sh")
        while start("federation/operator/flwr.sh ls").wait():
            time.sleep(1)
        start("federation/operator/register.sh").wait()
        for site in range(sites):
            data = f"{folder}/sites/site-{site}.npz"
            theirs = _STOCK.format(site=site, port=port, own=_free_port(), data=data)
            start(theirs if stock else f"federation/site-{site}/start.sh '{data}'")
        run = start("federation/operator/run.sh")
        try:
            yield run, Path(folder, "out")
        finally:
            if run.poll():
                raise RuntimeError("the run failed")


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
        plain, masked = (a_round(f"{keys} secure-aggregation={on}", rounds) for on in (False, True))
        print(f"A round: {plain:.1f} s plain, {masked:.1f} s secure ({masked / plain - 1:+.0%})")
        return
    for name, model in _MODELS.items():
        keys = f"{_KEYS} {model} {more_keys} rounds={rounds}"
        ours, stock = a_message(keys, stock=False), a_message(keys, stock=True)
        print(f"{name}: {ours:.1f} s a message, and {stock:.1f} s on stock SuperNodes", flush=True)


if __name__ == "__main__":
    typer.run(main)
