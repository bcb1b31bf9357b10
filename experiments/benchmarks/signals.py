"""One training step on signals, with the fast path and without, in CPU time on one thread."""

import copy
import time
from functools import partial

import torch
from torch import nn

from clients.attacks import PGD, Attack
from clients.examples import Batch
from clients.streams import Streams
from clients.training import Recipe, Trainer
from experiments.benchmarks.timing import alternately
from fal_flower.assembly.model import NETWORKS
from fal_flower.models.layers import Blueprint
from fal_flower.support.compute import reproducibly

_CASES = (
    ("laptop-cnn", 0.5, (2, 128)),
    ("small-cnn", 0.125, (2, 128)),
    ("small-cnn", 1, (2, 128)),
    ("laptop-cnn", 0.5, (1, 5000)),
)
_ATTACKS = {
    "PGD-10": PGD(0.01, steps=10, trusted=True),
    "`fast`": PGD(0.01, steps=1, step_size=1.25, trusted=True),
}
_BATCHES = (8, 16, 64)
_REPEATS = 5


def _cell(model: nn.Module, attack: Attack, batch: Batch) -> str:
    models = {"ours": copy.deepcopy(model), "plain": copy.deepcopy(model)}
    models["plain"].register_forward_hook(lambda *_: None)  # which switches the fast path off
    work = {
        name: partial(Trainer(each, Recipe(attack), Streams(0), batch.x).step, batch)
        for name, each in models.items()
    }
    alternately(work, 1)
    ours, plain = alternately(work, _REPEATS, time.process_time).values()
    return f"{1000 * ours:.1f}, {1000 * plain:.1f}: {plain / ours:.2f}x"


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
