"""One training step on signals, with the fast path and without, in CPU time on one thread."""

import copy
import time

import torch
from torch import nn

from clients.attacks import PGD, Attack, NoisyFGSM
from clients.examples import Batch
from clients.streams import Streams
from clients.training import Recipe, Trainer
from fal_flower.assembly.model import NETWORKS
from fal_flower.models.layers import Blueprint
from fal_flower.support.compute import reproducibly

_CASES = (
    ("laptop-cnn", 0.5, (2, 128)),
    ("small-cnn", 0.125, (2, 128)),
    ("small-cnn", 1, (2, 128)),
    ("laptop-cnn", 0.5, (1, 5000)),
)
_ATTACKS = {"PGD-10": PGD(0.01, steps=10, trusted=True), "One step": NoisyFGSM(0.01, 1.25)}
_BATCHES = (8, 16, 64)
_REPEATS = 4  # the first also checks the kernels, so the best one counts


def _cell(model: nn.Module, attack: Attack, batch: Batch) -> str:
    ours, plain = copy.deepcopy(model), copy.deepcopy(model)
    plain.register_forward_hook(lambda *_: None)  # which switches the fast path off
    trainers = [Trainer(each, Recipe(attack), Streams(0), batch.x) for each in (ours, plain)]
    turns = [[_milliseconds(trainer, batch) for trainer in trainers] for _ in range(_REPEATS)]
    fast, slow = map(min, zip(*turns, strict=True))
    return f"{fast:.1f}, {slow:.1f}: {slow / fast:.2f}x"


def _milliseconds(trainer: Trainer, batch: Batch) -> float:
    start = time.process_time()
    trainer.step(batch)
    return 1000 * (time.process_time() - start)


def main() -> None:
    with reproducibly(1), Streams(0).as_global("benchmark"):
        for network, width, shape in _CASES:
            model = NETWORKS[network](Blueprint(shape, 5, width))
            batches = [Batch(torch.rand(n, *shape), torch.randint(5, (n,))) for n in _BATCHES]
            for name, attack in _ATTACKS.items():
                cells = " | ".join(_cell(model, attack, batch) for batch in batches)
                print(f"| `{network}` | {width:g} | {shape[0]} x {shape[1]} | {name} | {cells} |")


if __name__ == "__main__":
    main()
