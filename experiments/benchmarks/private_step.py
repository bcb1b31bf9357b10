"""One private adversarial step against Opacus with foolbox, on one thread.

Both train `dp-cnn` on Poisson batches of MNIST's shape, with sigma = 1.3 and C = 1.5. Both get the
same batches, and share one process and so one allocator.
"""

import os
import time
import warnings
from collections.abc import Callable
from copy import deepcopy

import torch
import typer
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn

from clients.attacks import PGD
from clients.examples import Batch, Examples
from clients.private.mechanism import DPSGD
from clients.private.streams import SecretStreams
from clients.private.training import PrivateTrainer, Sampler
from clients.sgd import LocalSGD
from clients.training import Recipe
from experiments.benchmarks import foolbox_step
from experiments.benchmarks.timing import alternately
from fal_flower.models.baselines import dp_cnn
from fal_flower.models.layers import Blueprint

_SHAPE, _RHO, _NOISE, _CLIP, _LR = (1, 28, 28), 0.1, 1.3, 1.5, 0.25
_ATTACKS = {1: "FGSM", 10: "PGD-10", 0: "None"}

Step = Callable[[Batch], None]


def _ours(model: nn.Module, sampler: Sampler, steps: int) -> Step:
    size = 1.25 if steps == 1 else 0.25
    attack = PGD(_RHO if steps else 0, steps=steps, step_size=size, trusted=True)
    recipe = Recipe(attack, sgd=LocalSGD(lr=_LR, momentum=0, weight_decay=0))
    privacy = DPSGD(_NOISE, _CLIP, sampler.streams.secret)
    return PrivateTrainer(model, recipe, privacy, sampler).step


def _opacus(model: nn.Module, batch_size: int, steps: int, *, ghost: bool) -> Step:
    sgd, criterion = torch.optim.SGD(model.parameters(), _LR), nn.CrossEntropyLoss()
    settings = {"noise_multiplier": _NOISE, "max_grad_norm": _CLIP}
    if ghost:
        hooked = GradSampleModuleFastGradientClipping(model, max_grad_norm=_CLIP)
        sgd = DPOptimizerFastGradientClipping(sgd, **settings, expected_batch_size=batch_size)
        criterion = DPLossFastGradientClipping(hooked, sgd, criterion)
    else:
        hooked = GradSampleModule(model)
        sgd = DPOptimizer(sgd, **settings, expected_batch_size=batch_size)

    def step(batch: Batch) -> None:
        x, y = batch
        hooked.disable_hooks()  # or they would record the attack's backward passes
        x_adv = foolbox_step.attack(model, x, y, _RHO, steps) if steps else x
        hooked.enable_hooks()
        sgd.zero_grad()
        criterion(hooked.train()(x_adv), y).backward()
        sgd.step()

    return step


def measure(sampler: Sampler, steps: int, repeats: int) -> list[float]:
    """Return the median seconds of our step, of Opacus's, and of Opacus's with ghost clipping."""
    model = dp_cnn(Blueprint(_SHAPE, 10))
    batches = [sampler.draw("batches") for _ in range(2 * repeats)]

    def on_each_batch(step: Step) -> Callable[[], None]:
        left = iter(batches)
        return lambda: step(next(left))

    sides = {
        "ours": _ours(deepcopy(model), sampler, steps),
        "hooks": _opacus(deepcopy(model), sampler.batch_size, steps, ghost=False),
        "ghost": _opacus(deepcopy(model), sampler.batch_size, steps, ghost=True),
    }
    work = {name: on_each_batch(step) for name, step in sides.items()}
    alternately(work, repeats)  # to warm up
    return list(alternately(work, repeats, time.process_time).values())


def main(batch_size: int = 300, repeats: int = 15) -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Full backward hook")  # Opacus's, at every step
    examples = Examples(torch.rand(6000, *_SHAPE), torch.randint(10, (6000,)))
    sampler = Sampler(examples, batch_size, SecretStreams(secret=os.urandom(32)))
    print("| Attack | Ours, ms | Opacus, ms | With ghost clipping, ms | Ratio to the faster |")
    print("| --- " * 5 + "|")
    for steps, attack in _ATTACKS.items():
        ours, *others = times = measure(sampler, steps, repeats)
        cells = " | ".join(f"{1000 * seconds:.1f}" for seconds in times)
        print(f"| {attack} | {cells} | {min(others) / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    typer.run(main)
