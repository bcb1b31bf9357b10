"""A round of 100 among 1,000 small clients on Ray, where messages cost more than training."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

_HERE = Path(__file__).parents[2]
_CLIENTS, _EXAMPLES, _WARM, _TIMED = 1000, 10, 5, 20
_KEYS = "partition=iid fraction=0.1 rho=0.1 attack=fast smoothing=ssa local-epochs=1 device=cpu"
_MODELS = {
    "mlp": "model=mlp width=0.125",
    "shallow-cnn": "model=shallow-cnn width=0.125",
}


def a_round(checkout: Path, words: list[str]) -> float:
    """Return the mean seconds between commits, which leaves out start-up and evaluation."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", "-m", "fal_flower", "run", *words, f"out={folder}"]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        log, seen = Path(folder, "run.log"), dict[int, float]()
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as job:
            while job.poll() is None and max(seen, default=0) < _WARM + _TIMED:
                done = log.read_text().count("/9999") if log.exists() else 0
                seen.setdefault(done, time.perf_counter())
                time.sleep(0.02)
            if job.poll() is not None:
                raise SystemExit(f"{' '.join(command)} failed")
            job.terminate()
    first, last = min(done for done in seen if done >= _WARM), max(seen)
    return (seen[last] - seen[first]) / (last - first)


def main(
    against: Annotated[Path | None, typer.Option(help="Another checkout to time.")] = None,
    repeats: int = 3,
) -> None:
    checkouts = [_HERE, *([against.absolute()] if against else [])]
    with tempfile.TemporaryDirectory() as folder:
        rng, data = np.random.default_rng(0), Path(folder, "noise.npz")
        x = rng.integers(256, size=(_CLIENTS * (_EXAMPLES + 1), 8, 8), dtype=np.uint8)
        y = rng.integers(10, size=len(x))
        np.savez(
            data,
            x_train=x[_CLIENTS:],
            y_train=y[_CLIENTS:],
            x_test=x[:_CLIENTS],
            y_test=y[:_CLIENTS],
        )
        common = f"{_KEYS} clients={_CLIENTS} rounds=9999 eval-every=9999 --workers 2".split()
        for name, model in _MODELS.items():
            words = ["demo", *common, *model.split(), f"dataset={data}"]
            times = [[a_round(checkout, words) for checkout in checkouts] for _ in range(repeats)]
            ours, *others = map(statistics.median, zip(*times, strict=True))
            told = "".join(f" against {1000 * t:.0f} ms, {t / ours:.2f}x" for t in others)
            print(f"{name}: {1000 * ours:.0f} ms a round{told}", flush=True)


if __name__ == "__main__":
    typer.run(main)
