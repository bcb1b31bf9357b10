"""The default audit beside standard AutoAttack: both figures and both costs, on one thread."""

from pathlib import Path
from time import process_time
from typing import Annotated, Any

import numpy as np
import torch
import typer
from pyautoattack import AutoAttack
from safetensors.torch import load_file
from torch import nn

import fal_flower
from fal_flower.assembly.client import to_examples
from fal_flower.audit.evidence import gather
from fal_flower.runs.manifest import read_manifest

_OURS: dict[str, dict[str, Any]] = {
    "PGD": {},
    "One step": {"attack": "fast"},
    "TRADES": {"objective": "trades"},
    "CalFAT": {"objective": "calfat"},
}
_SMALL: dict[str, Any] = {
    "image-size": 8,
    "model": "shallow-cnn",
    "smoothing": "ssa",
    "strategy": "vfal",
}


def compare(name: str, model: nn.Module, x: torch.Tensor, y: torch.Tensor, rho: float) -> None:
    model.eval().requires_grad_(False)
    start = process_time()
    ours = fal_flower.audit_model(model, (x, y), rho, device="cpu", threads=1)
    middle = process_time()
    x_adv, _ = AutoAttack(model, eps=rho, seed=0).run_standard_evaluation(x, y)
    theirs, end = float((model(x_adv).argmax(1) == y).float().mean()), process_time()
    quick = [value for attack, value in ours.attacks.items() if "autoattack" not in attack][-1]
    figures = (f"{100 * v:.1f}" for v in (ours.clean_accuracy, quick, ours.robust_accuracy, theirs))
    costs = f"{middle - start:.0f} | {end - middle:.0f} | {(middle - start) / (end - middle):.2f}"
    print(f"| {name} | {len(y):,} | {' | '.join(figures)} | {costs} |", flush=True)


app = typer.Typer(add_completion=False)


@app.command()
def ours(
    arms: Annotated[list[str] | None, typer.Argument()] = None,
    dataset: str = "cifar10",
    examples: int = 2000,
) -> None:
    """Train `cifar10-small` at 8 x 8 by four methods, and audit each."""
    for name in arms or _OURS:
        keys: dict[str, Any] = {"dataset": dataset, "test-size": examples, "eval-every": 20}
        run = fal_flower.run("cifar10-small", engine="inline", **_SMALL | _OURS[name] | keys)
        manifest = read_manifest(run.path)
        x, y = to_examples(gather(manifest, None, "test").examples, manifest)[:]
        compare(name, run.load_model(), x, y, manifest.config.radius)


@app.command()
def published(weights: Path, mnist: Path, examples: int = 400) -> None:
    """Wong et al.'s MNIST weights as .safetensors, on the first test images of an .npz file."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)),
    )
    model.load_state_dict(load_file(weights))
    x, y = (torch.tensor(np.load(mnist)[name][:examples]) for name in ("x_test", "y_test"))
    compare("Wong et al.", model, x.view(-1, 1, 28, 28) / 255, y.long(), 0.3)


if __name__ == "__main__":
    torch.set_num_threads(1)
    app()
