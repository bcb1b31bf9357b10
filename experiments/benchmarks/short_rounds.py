"""Rounds of one step, against the same step in a plain torch loop, and on two Ray workers."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import typer
from torch import nn
from torch.nn.functional import cross_entropy

import fal_flower
from experiments.benchmarks.timing import alternately

_CLIENTS, _EXAMPLES, _BATCH, _RHO = 20, 4000, 16, 0.01
_SHAPES = {"table": (20,), "signal": (1, 180), "image": (1, 28, 28)}
_KEYS: dict[str, Any] = {"clients": _CLIENTS, "partition": "iid", "batch_size": _BATCH, "rho": _RHO}
_KEYS |= {"local_steps": 1, "smoothing": "ssa", "normalization": "group", "device": "cpu"}
_KEYS |= {"test_size": _CLIENTS, "eval_train_size": 1, "eval_attack_steps": 1}


def _data(kind: str, folder: Path) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    x, y = rng.random((_EXAMPLES, *_SHAPES[kind]), np.float32), rng.integers(2, size=_EXAMPLES)
    if kind == "table":
        pd.DataFrame(x).add_prefix("value ").assign(label=y).to_csv(folder / "t.csv", index=False)
        return {"dataset": folder / "t.csv", "model": "mlp"}
    np.savez(folder / f"{kind}.npz", x=x, y=y)
    return {"dataset": folder / f"{kind}.npz", "input_kind": kind}


def _run(keys: dict[str, Any], rounds: int, folder: Path) -> tuple[float, nn.Module]:
    """Return the seconds of a client's round, with the server's share, and the model.

    The time is that between two evaluations, and so includes one of a few examples.
    """
    keys = _KEYS | keys | {"rounds": 2 * rounds, "eval_every": rounds}
    with contextlib.redirect_stderr(io.StringIO()):
        run = fal_flower.run("demo", out=Path(tempfile.mkdtemp(dir=folder), "run"), **keys)
    return run.metrics["elapsed_seconds"].diff().iloc[-1] / rounds / _CLIENTS, run.load_model()


def _plain_seconds(model: nn.Module, shape: tuple[int, ...], attack_steps: int) -> float:
    inputs, labels = torch.rand(_EXAMPLES, *shape), torch.randint(2, (_EXAMPLES,))
    model.requires_grad_()
    optimiser = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4)

    def step() -> None:
        rows = torch.randint(_EXAMPLES, (_BATCH,))
        x, y = inputs[rows], labels[rows]
        model.eval()
        x_adv = (x + torch.empty_like(x).uniform_(-_RHO, _RHO)).clamp(0, 1)
        for _ in range(attack_steps):
            (slope,) = torch.autograd.grad(cross_entropy(model(x_adv.requires_grad_()), y), x_adv)
            x_adv = (x_adv.detach() + _RHO / 4 * slope.sign()).clamp(x - _RHO, x + _RHO).clamp(0, 1)
        model.train()
        optimiser.zero_grad()
        torch.autograd.backward(cross_entropy(model(x_adv), y))
        optimiser.step()

    return alternately({"step": step}, 100)["step"]


def main(rounds: int = 20, ray: bool = True) -> None:
    torch.set_num_threads(1)
    print("data, attack steps: ms for a client's round inline, plain torch, and two Ray workers")
    with tempfile.TemporaryDirectory() as name:
        for kind in _SHAPES:
            for attack_steps in (1, 10):
                keys = _data(kind, Path(name)) | {"attack_steps": attack_steps}
                inline, model = _run(keys | {"engine": "inline"}, rounds, Path(name))
                plain = _plain_seconds(model, _SHAPES[kind], attack_steps)
                line = f"{kind}, {attack_steps}: {1000 * inline:.2f}, {1000 * plain:.2f}"
                line += f" ({plain / inline:.2f}x)"
                if ray:
                    on_ray, _ = _run(keys | {"workers": 2}, rounds, Path(name))
                    line += f", {1000 * on_ray:.2f} ({inline / on_ray:.2f}x inline)"
                print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)
