"""One side of the step benchmark: a process that takes a step for each line that it reads.

It uses only what every release has, so that it can time another checkout's code.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

import torch

from clients.attacks import PGD
from clients.examples import Batch
from clients.streams import Streams
from clients.training import Recipe, Trainer
from fal_flower.models.layers import Blueprint
from fal_flower.models.paper import small_cnn

_RHO = 8 / 255


def _step(
    kind: str, device: torch.device, width: float, side: int, examples: int, steps: int
) -> Callable[[], None]:
    with Streams(0).as_global("benchmark"):
        x, y = torch.rand(examples, 3, side, side), torch.randint(10, (examples,))
        model = small_cnn(Blueprint((3, side, side), 10, width))
    model, x, y = model.to(device), x.to(device), y.to(device)
    if kind == "peer":
        from experiments.benchmarks import peer

        sgd = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4)
        return partial(peer.step, model, sgd, x, y, _RHO, steps)
    attack = PGD(_RHO if steps else 0, steps=steps, step_size=1.25 if steps == 1 else 0.25)
    if "trusted" in vars(attack):  # as a run's attack is
        attack = replace(attack, trusted=True)
    return partial(Trainer(model, Recipe(attack), Streams(0, device=device), x).step, Batch(x, y))


def main(kind: str, device: str, width: str, side: str, examples: str) -> None:
    torch.set_num_threads(1)
    with ExitStack() as settings:
        if kind == "ours":
            from fal_flower.support.compute import reproducibly

            settings.enter_context(reproducibly(threads=1))
        step = cache(
            partial(_step, kind, torch.device(device), float(width), int(side), int(examples))
        )
        for attack_steps in sys.stdin:
            step(int(attack_steps))()
            if device == "cuda":
                torch.cuda.synchronize()
            print(flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
