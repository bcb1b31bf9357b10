"""The default audit beside standard AutoAttack: both figures and both costs, on one thread."""

from pathlib import Path
from time import perf_counter, process_time
from typing import Annotated, Any, TypeAlias

import numpy as np
import pandas as pd
import torch
import typer
from joblib import Parallel, delayed
from numpy.typing import NDArray
from pyautoattack import AutoAttack
from safetensors.torch import load_file
from torch import nn

import fal_flower
from clients.fast.freezer import Freezer
from fal_flower.assembly.client import to_examples
from fal_flower.audit.examine import Effort
from fal_flower.audit.held_out import gather
from fal_flower.audit.record import share
from fal_flower.audit.run_subject import Options, audited_model
from fal_flower.models.baselines import mnist_cnn
from fal_flower.models.layers import Blueprint
from fal_flower.runs.manifest import read_manifest
from fal_flower.support.compute import pick_device
from fal_flower.support.errors import InputError
from fal_flower.support.files import replace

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


def _standard_share(run: Path, rows: Array, x: Array, y: Array, device: str) -> pd.DataFrame:
    """Return whether each example is right without the attack, and with it."""
    torch.set_num_threads(1)
    config, where = read_manifest(run).config, pick_device(device)
    clean, labels = torch.tensor(x, device=where), torch.tensor(y, device=where)
    model = fal_flower.load_model(run).to(where).requires_grad_(False)
    with Freezer(model, clean).frozen() as fast:  # the plain model judges what is found
        suite = AutoAttack(fast, eps=config.radius, norm=config.norm.title(), seed=0, device=where)
        attacked, _ = suite.run_standard_evaluation(clean, labels)
    right = [(model(each).argmax(1) == labels).int().cpu().numpy() for each in (clean, attacked)]
    return pd.DataFrame(
        {"example": rows, "label": y, "clean": right[0], "robust": right[0] & right[1]}
    )


def _kept_verdicts(path: Path | None, digest: str) -> pd.DataFrame:
    if not (path and path.exists()):
        return pd.DataFrame(columns=["example", "label", "clean", "robust"], dtype=int)
    verdicts = pd.read_csv(path, dtype={"weights": str})
    if set(verdicts.get("weights", ())) != {digest}:
        raise typer.BadParameter(f"{path} holds no verdicts on this model; name another file")
    return verdicts


@app.command()
def standard(
    run: Path,
    examples: Annotated[int, typer.Option(min=0, help="0 takes all.")] = 1000,
    data: Annotated[str | None, typer.Option(help="Another copy of the run's data.")] = None,
    device: str = "auto",
    jobs: Annotated[int, typer.Option(min=1, help="Processes that share the examples.")] = 1,
    keep: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="A CSV file for each example's verdict, to resume from."),
    ] = None,
) -> None:
    """Standard AutoAttack alone, on the test examples that `audit --examples` takes."""
    manifest, digest = read_manifest(run), audited_model(run, Options())[1][:12]
    verdicts = _kept_verdicts(keep, digest)
    if keep:
        keep.parent.mkdir(parents=True, exist_ok=True)
    found, _, is_own, *_ = gather(manifest, data, "test")
    if not is_own:
        raise InputError(f"{data} is not the run's data")
    # In a random order, so that the verdicts so far are always a fair sample.
    rows = Effort(examples=examples).sample(len(found), manifest.config.seed)
    left = rows[~np.isin(rows, verdicts["example"])]
    shares = (left[start : start + _SHARE] for start in range(0, len(left), _SHARE))
    for judged in Parallel(jobs, return_as="generator", max_nbytes=None)(
        delayed(_standard_share)(
            run, each, *(part.numpy() for part in to_examples(found[each], manifest)[:]), device
        )
        for each in shares
    ):
        verdicts = pd.concat([verdicts, judged.assign(weights=digest)])
        if keep:
            replace(keep, verdicts.to_csv(index=False).encode())
        print(f"{verdicts['example'].isin(rows).sum():,} of {len(rows):,} are attacked", flush=True)
    wanted = verdicts[verdicts["example"].isin(rows)]
    clean, robust = wanted[["clean", "robust"]].sum()
    low, high = share(wanted["robust"].to_numpy(bool))["confidence_interval"]
    print(
        f"Of {len(rows):,}: {clean} clean and {robust} robust; 95% interval {low:.1%} to {high:.1%}"
    )


@app.command()
def published(weights: Path, mnist: Path, examples: int = 400, device: str = "auto") -> None:
    """Wong et al.'s MNIST weights as .safetensors, on the first test images of an .npz file."""
    model = mnist_cnn(Blueprint((1, 28, 28), 10))
    model.load_state_dict(load_file(weights))
    x, y = (torch.tensor(np.load(mnist)[name][:examples]) for name in ("x_test", "y_test"))
    compare("Wong et al.", model, x.view(-1, 1, 28, 28) / 255, y.long(), 0.3, device)


if __name__ == "__main__":
    torch.set_num_threads(1)
    try:
        app()
    except InputError as error:
        raise SystemExit("\n".join([str(error), *getattr(error, "__notes__", ())])) from None
