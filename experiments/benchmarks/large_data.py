"""Train a site whose images far exceed a cap on each process's private memory. Needs Linux."""

import hashlib
import os
import resource
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import typer

from experiments.benchmarks.commands import FAL_FLOWER
from experiments.benchmarks.deployment import federation
from fal_flower.data.cache import THRESHOLD, decoded_folder
from fal_flower.runs.checkpoint import WEIGHT_FILES

_SIDE = 224
_BYTES = 3 * _SIDE**2
_FEW = 16  # images of each class, in the test sets and at the small site
_KEYS = (
    "partition=natural model=mnist-cnn rho=2/255 attack=fast smoothing=ssa strategy=fedavg "
    "rounds=2 local-steps=4 eval-every=2 eval-train-size=32 eval-attack-steps=1 device=cpu"
)


def write_sites(folder: Path, images: int) -> list[Path]:
    """Write files of noise, no two alike, for a site with this many `images` and a small one."""
    noise = np.random.default_rng(0).bytes(_BYTES + images + 8 * _FEW)
    windows = (noise[start : start + _BYTES] for start in range(len(noise) - _BYTES))
    for site, count in {"large": images // 2, "small": _FEW}.items():
        for split, size in {"train": count, "test": _FEW}.items():
            for label in ("a", "b"):
                (place := folder / site / split / label).mkdir(parents=True)
                for number in range(size):
                    header = f"P6 {_SIDE} {_SIDE} 255\n".encode()
                    (place / f"{number}.ppm").write_bytes(header + next(windows))
    return [folder / "large", folder / "small"]


def simulated(data: Path, *options: str) -> bytes:
    with tempfile.TemporaryDirectory() as out:
        command = [
            *FAL_FLOWER,
            "run",
            "demo",
            *_KEYS.split(),
            f"dataset={data}",
            f"out={out}",
            *options,
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return Path(out, WEIGHT_FILES["latest"]).read_bytes()


def deployed(sites: list[Path]) -> bytes:
    with federation(_KEYS, sites) as run:
        return (run("out", "eval-every=2")[0] / WEIGHT_FILES["latest"]).read_bytes()


def measured(name: str, train: Callable[[], bytes]) -> bytes:
    """Print the time, and the most that any one process had of what `RLIMIT_DATA` counts."""
    peak, done, start = 0, threading.Event(), time.perf_counter()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.2):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    peak = max(peak, process.memory_info().data)

    threading.Thread(target=watch, daemon=True).start()
    model = train()
    done.set()
    cached = sum(path.stat().st_size for path in decoded_folder().glob("*.npy"))
    print(
        f"{name}: {time.perf_counter() - start:.0f} s, {peak / 1e9:.2f} GB in the largest process, "
        f"{cached / 1e9:.1f} GB cached, model {hashlib.sha256(model).hexdigest()[:12]}",
        flush=True,
    )
    return model


def main(gigabytes: float = 20, cap: float = 3, in_memory: bool = False) -> None:
    """TMPDIR needs twice the gigabytes free. --in-memory first trains with no cache and no cap."""
    with tempfile.TemporaryDirectory() as folder:
        data, models = Path(folder, "sites"), []
        os.environ["FAL_FLOWER_DATA"] = folder
        sites = write_sites(data, round(gigabytes * 1e9 / _BYTES))
        if in_memory:
            os.environ[THRESHOLD] = str(2**20)
            models.append(measured("In memory", lambda: simulated(data, "--engine", "inline")))
        os.environ.pop(THRESHOLD, None)
        resource.setrlimit(resource.RLIMIT_DATA, (int(cap * 1e9),) * 2)  # children inherit it
        models.append(measured("Two Ray workers", lambda: simulated(data, "--workers", "2")))
        models.append(measured("Inline, cached", lambda: simulated(data, "--engine", "inline")))
        shutil.rmtree(decoded_folder(), ignore_errors=True)  # a real site decodes its own
        models.append(measured("Deployed", lambda: deployed(sites)))
    if len(set(models)) > 1:
        raise SystemExit("The models differ")


if __name__ == "__main__":
    typer.run(main)
