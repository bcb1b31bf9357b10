"""What a round costs, and what waiting does, with the sites and their server on this machine."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import TypeAlias

import psutil
import typer

from experiments.benchmarks.commands import FAL_FLOWER, output
from fal_flower.runs.tables import CLIENTS

_LITTLE_WORK = "partition=iid local-epochs=1 attack=none"
_KEYS = f"{_LITTLE_WORK} smoothing=ssa eval-attack-steps=1 device=cpu"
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


def rounds_of(run: _Run, name: str, rounds: int, changes: str = "") -> list[float]:
    """Return the seconds of each round but the first, and the last, which is evaluated."""
    _, ends = run(name, f"rounds={rounds + 2} eval-every={rounds + 2} {changes}")
    return [after - before for before, after in pairwise(ends[-rounds - 2 : -1])]


def idle_shares(seconds: float) -> dict[str, float]:
    """Return the share of a core that the server, and the busiest site, use between runs."""
    programs = {
        process: process.cmdline()[3].removeprefix("fal_flower.deploy.")
        for process in psutil.Process().children(recursive=True)
        if process.status() != psutil.STATUS_ZOMBIE and process.cmdline()[1:3] == ["-P", "-m"]
    }
    before = {process: sum(process.cpu_times()[:2]) for process in programs}
    time.sleep(seconds)
    shares = defaultdict[str, float](float)
    for process, name in programs.items():
        share = (sum(process.cpu_times()[:2]) - before[process]) / seconds
        shares[name] = max(shares[name], share)
    return shares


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
            size = 0
            while process.poll() is None:
                with suppress(FileNotFoundError):
                    table = (out / CLIENTS).stat()
                    if table.st_size > size:
                        size = table.st_size
                        ends.append(table.st_mtime)
                time.sleep(0.02)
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


def main(
    rounds: int = 40, sites: int = 3, model: str = "mlp", stock: bool = False, more_keys: str = ""
) -> None:
    """Time rounds with next to no training. With --stock, the sites are Flower's SuperNodes."""
    keys = f"{_KEYS} model={model} {more_keys}"
    with _small_federation(keys, sites, stock=stock) as run:
        plain = rounds_of(run, "plain", rounds)
        quarter = max(1, rounds // 4)
        whole, first, last = map(statistics.median, (plain, plain[:quarter], plain[-quarter:]))
        print(f"A round: {whole:.3f} s ({first:.3f} in the first quarter, {last:.3f} in the last)")
        if not stock:
            secure = rounds_of(run, "secure", min(rounds, 10), "secure-aggregation=true")
            print(f"With secure aggregation: {statistics.median(secure):.3f} s")
            shares = idle_shares(10)
            site, server = shares["site"], shares["server"]
            print(f"Idle: a site uses {site:.1%} of a core, and the SuperLink {server:.1%}")
    print(f"The machine's load: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    typer.run(main)
