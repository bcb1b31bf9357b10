"""The default audit beside standard AutoAttack: both figures and both costs, on one thread."""

from pathlib import Path
from time import perf_counter, process_time
from typing import Annotated, Any, TypeAlias

import numpy as np
import torch
import typer
from joblib import Memory, Parallel, delayed
from numpy.typing import NDArray
from pyautoattack import AutoAttack
from safetensors.torch import load_file
from scipy.stats import binomtest
from torch import nn

import fal_flower
from clients.fast.freezer import Freezer
from fal_flower.assembly.client import to_examples
from fal_flower.audit.examine import Effort
from fal_flower.audit.held_out import gather
from fal_flower.models.baselines import mnist_cnn
from fal_flower.models.layers import Blueprint
from fal_flower.runs.manifest import read_manifest
from fal_flower.support.compute import pick_device

Array: TypeAlias = NDArray[Any]

_SHARE = 250  # examples attacked together, so that the number of jobs does not change the result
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


def compare(
    name: str, model: nn.Module, x: torch.Tensor, y: torch.Tensor, rho: float, device: str
) -> None:
    where = pick_device(device)
    clock = process_time if where.type == "cpu" else perf_counter
    model.eval().requires_grad_(False)
    start = clock()
    ours = fal_flower.audit_model(model, (x, y), rho, device=device, threads=1)
    middle = clock()
    model, x, y = model.to(where), x.to(where), y.to(where)
    x_adv, _ = AutoAttack(model, eps=rho, seed=0, device=where).run_standard_evaluation(x, y)
    theirs, end = float((model(x_adv).argmax(1) == y).float().mean()), clock()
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
    device: str = "auto",
) -> None:
    """Train `cifar10-small` at 8 x 8 by four methods, and audit each."""
    for name in arms or _OURS:
        keys: dict[str, Any] = {"dataset": dataset, "test-size": examples, "eval-every": 20}
        run = fal_flower.run("cifar10-small", engine="inline", **_SMALL | _OURS[name] | keys)
        manifest = read_manifest(run.path)
        x, y = to_examples(gather(manifest, None, "test").examples, manifest)[:]
        compare(name, run.load_model(), x, y, manifest.config.radius, device)


def _standard_share(run: Path, x: Array, y: Array, device: str, weights: list[Array]) -> list[int]:
    """Return how many examples are right without the attack, and with it.

    The run's `weights` are given so that a kept result is never taken for another model's.
    """
    torch.set_num_threads(1)
    config, where = read_manifest(run).config, pick_device(device)
    clean, labels = torch.tensor(x, device=where), torch.tensor(y, device=where)
    model = fal_flower.load_model(run).to(where).requires_grad_(False)
    with Freezer(model, clean).frozen() as fast:  # the plain model judges what is found
        suite = AutoAttack(fast, eps=config.radius, norm=config.norm.title(), seed=0, device=where)
        attacked, _ = suite.run_standard_evaluation(clean, labels)
    return [int((model(each).argmax(1) == labels).sum()) for each in (clean, attacked)]


@app.command()
def standard(
    run: Path,
    examples: int = 1000,
    device: str = "auto",
    jobs: Annotated[int, typer.Option(min=1, help="Processes that share the examples.")] = 1,
    keep: Annotated[Path | None, typer.Option(help="A folder for results, to resume from.")] = None,
) -> None:
    """Standard AutoAttack alone, on the test examples that `audit --examples` takes."""
    manifest = read_manifest(run)
    found = gather(manifest, None, "test").examples
    rows = Effort(examples=examples).rows(len(found), manifest.config.seed)
    x, y = to_examples(found[rows], manifest)[:]
    weights = [each.numpy() for each in fal_flower.load_model(run).state_dict().values()]
    attack = Memory(keep, verbose=0).cache(_standard_share)
    counts = Parallel(jobs, verbose=10, max_nbytes=None)(
        delayed(attack)(run, inputs.numpy(), labels.numpy(), device, weights)
        for inputs, labels in zip(x.split(_SHARE), y.split(_SHARE), strict=True)
    )
    clean, robust = map(sum, zip(*counts, strict=True))
    low, high = binomtest(robust, len(y)).proportion_ci(method="wilson")
    print(f"Of {len(y):,}: {clean} clean and {robust} robust; 95% interval {low:.1%} to {high:.1%}")


@app.command()
def published(weights: Path, mnist: Path, examples: int = 400, device: str = "auto") -> None:
    """Wong et al.'s MNIST weights as .safetensors, on the first test images of an .npz file."""
    model = mnist_cnn(Blueprint((1, 28, 28), 10))
    model.load_state_dict(load_file(weights))
    x, y = (torch.tensor(np.load(mnist)[name][:examples]) for name in ("x_test", "y_test"))
    compare("Wong et al.", model, x.view(-1, 1, 28, 28) / 255, y.long(), 0.3, device)


if __name__ == "__main__":
    torch.set_num_threads(1)
    app()
