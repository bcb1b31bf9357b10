"""CROWN against auto_LiRPA, and smoothing against a plain torch loop, on one thread."""

import importlib
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import typer
from safetensors.torch import load_file
from torch import Tensor, nn

from clients.bounds.verifier import Verifier
from clients.voting import Vote, Voter
from experiments.benchmarks.timing import alternately
from fal_flower.models.baselines import laptop_cnn, mnist_cnn
from fal_flower.models.layers import Blueprint

_RHO, _VOTE = 0.1, Vote(sigma=0.25)

app = typer.Typer(add_completion=False)


def _our_crown(model: nn.Module, x: Tensor, y: Tensor) -> int:
    return int((Verifier(model, x[:2], None).linear_margins(x, y, _RHO) > 0).all(1).sum())


@torch.no_grad()
def _their_crown(model: nn.Module, x: Tensor, y: Tensor, batch_size: int) -> int:
    lirpa = importlib.import_module("auto_LiRPA")
    bounded, classes, proved = lirpa.BoundedModule(model, x[:batch_size]), torch.eye(10), 0
    for inputs, labels in zip(x.split(batch_size), y.split(batch_size), strict=True):
        ends = {"x_L": (inputs - _RHO).clamp(min=0), "x_U": (inputs + _RHO).clamp(max=1)}
        ball = lirpa.BoundedTensor(inputs, lirpa.PerturbationLpNorm(norm=np.inf, **ends))
        margins = torch.stack([(classes[k] - classes)[classes[k] == 0] for k in labels])
        low, _ = bounded.compute_bounds((ball,), C=margins, method="CROWN", bound_upper=False)
        proved += int((low > 0).all(1).sum())
    return proved


@app.command()
def crown(weights: Path, mnist: Path, examples: int = 200, repeats: int = 3) -> None:
    """Wong and Kolter's MNIST weights as .safetensors. auto_LiRPA must be on PYTHONPATH."""
    model = mnist_cnn(Blueprint((1, 28, 28), 10)).eval()
    model.load_state_dict(load_file(weights))
    x, y = (torch.tensor(np.load(mnist)[name][:examples]) for name in ("x_test", "y_test"))
    given = model, x.view(-1, 1, 28, 28) / 255, y.long()
    sides = {"Ours": partial(_our_crown, *given)} | {
        f"auto_LiRPA, in batches of {size}": partial(_their_crown, *given, size)
        for size in (10, 50)
    }
    proved = {name: side() for name, side in sides.items()}
    print("| Verifier | Certified | Seconds |\n| --- | --- | --- |")
    for name, seconds in alternately(sides, repeats, time.process_time).items():
        print(f"| {name} | {proved[name]} | {seconds:.1f} |")


@torch.no_grad()
def _plain_vote(model: nn.Module, x: Tensor, batch_size: int) -> float:
    def answers(draws: int) -> Tensor:
        batches = x.expand(draws, *x.shape).split(batch_size)
        noisy = (batch + _VOTE.sigma * torch.randn(batch.shape) for batch in batches)
        return torch.cat([model(batch).argmax(1) for batch in noisy])

    winner = answers(100).mode().values
    return _VOTE.radius(int((answers(_VOTE.draws) == winner).sum()))


@app.command()
def smoothing(repeats: int = 7) -> None:
    """One example's vote. The plain loop gets the best of three batch sizes."""
    networks = {"mnist-cnn": (mnist_cnn, (1, 28, 28)), "laptop-cnn": (laptop_cnn, (3, 32, 32))}
    print("| Network | Ours, ms | Plain loop, ms | Ratio |\n| --- | --- | --- | --- |")
    for name, (build, shape) in networks.items():
        model, x = build(Blueprint(shape, 10)).eval(), torch.rand(2, *shape)
        sides = {"ours": partial(Voter(model, x, _VOTE, None), x[0], torch.Generator())}
        loops = {str(size): partial(_plain_vote, model, x[0], size) for size in (25, 100, 1000)}
        alternately({**sides, **loops}, 1)  # to warm up
        ours, *others = alternately({**sides, **loops}, repeats, time.process_time).values()
        plain = min(others)
        print(f"| `{name}` | {1000 * ours:.0f} | {1000 * plain:.0f} | {plain / ours:.2f}x |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    app()
