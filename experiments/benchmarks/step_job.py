"""One side of the step benchmark: a process that takes a step for each line that it reads.

It uses only what commit 1eca6a4 has too, so that it can time another checkout's code.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

import torch

from clients.attacks import PGD, NoisyFGSM
from clients.augment import Augment
from clients.examples import Batch
from clients.objectives import BalancedSoftmax
from clients.streams import Streams
from clients.training import Recipe, Trainer
from fal_flower.assembly.model import NETWORKS
from fal_flower.models.layers import Blueprint

_RHO = 8 / 255


def _step(
    kind: str, device: torch.device, network: str, width: float, side: int, count: int, steps: int
) -> Callable[[], None]:
    with Streams(0).as_global("benchmark"):
        x, y = torch.rand(count, 3, side, side), torch.randint(10, (count,))
        model = NETWORKS[network](Blueprint((3, side, side), 10, width))
    model, x, y = model.to(device), x.to(device), y.to(device)
    if kind == "peer":
        from experiments.benchmarks import foolbox_step

        sgd = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4)
        return partial(foolbox_step.step, model, sgd, x, y, _RHO, steps)
    attack = PGD(_RHO if steps else 0, steps=steps, step_size=1.25 if steps == 1 else 0.25)
    if "trusted" in vars(attack):  # as a run's attack is
        attack = replace(attack, trusted=True)
    recipe = Recipe(attack)
    if network == "laptop-cnn":  # as in the preset cifar10-laptop
        balanced = BalancedSoftmax(torch.arange(10.0, device=device))
        recipe = Recipe(NoisyFGSM(_RHO, 1.25), balanced, augment=Augment())
    return partial(Trainer(model, recipe, Streams(0, device=device), x).step, Batch(x, y))


def main(kind: str, device: str, network: str, width: str, side: str, examples: str) -> None:
    torch.set_num_threads(1)
    with ExitStack() as settings:
        if kind == "ours":
            from fal_flower.support.compute import reproducibly

            settings.enter_context(reproducibly(1, device))
        shape = float(width), int(side), int(examples)
        step = cache(partial(_step, kind, torch.device(device), network, *shape))
        for attack_steps in sys.stdin:
            step(int(attack_steps))()
            if device == "cuda":
                torch.cuda.synchronize()
            print(flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
