"""The seconds that a message takes, with two sites and their server on this machine."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import typer

from fal_flower.runs.tables import read_metrics

_LITTLE_WORK = "clients=2 train-size=8 test-size=4 partition=iid local-epochs=1 attack=none"
_KEYS = f"{_LITTLE_WORK} smoothing=ssa eval-attack-steps=1 eval-every=1 device=cpu"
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
        for site in range(2):
            data = f"{folder}/sites/site-{site}.npz"
            theirs = _STOCK.format(site=site, port=port, own=_free_port(), data=data)
            start(theirs if stock else f"federation/site-{site}/start.sh '{data}'")
        if start("federation/operator/run.sh").wait():
            raise RuntimeError("the run failed")
        elapsed = [row["elapsed_seconds"] for row in read_metrics(Path(folder, "out"))]
    return statistics.median(after - before for before, after in pairwise(elapsed)) / 2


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


def main(rounds: int = 4) -> None:
    for name, model in _MODELS.items():
        keys = f"{_KEYS} {model} rounds={rounds}"
        ours, stock = a_message(keys, stock=False), a_message(keys, stock=True)
        print(f"{name}: {ours:.1f} s a message, and {stock:.1f} s on stock SuperNodes", flush=True)


if __name__ == "__main__":
    typer.run(main)
