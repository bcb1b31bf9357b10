"""CalFAT with the scale factors of its authors' code, and a measure of its attack."""

from pathlib import Path

import pandas as pd
import torch
import typer
from torch import Tensor
from torch.nn.functional import cross_entropy

from clients.attacks import PGD, LossOfInput
from clients.objectives import BalancedSoftmax, CalFat, Classifier, Outer, Trades
from fal_flower.assembly.client import to_examples
from fal_flower.data.shards import make_shards
from fal_flower.runs.loading import load_model
from fal_flower.runs.manifest import read_manifest

_SCALE = 10


class Scaled(CalFat):
    """Minimise CE(10 z + log n), and attack the KL of softmax(z + 0.1 log n)."""

    def __init__(self, class_counts: Tensor) -> None:
        super().__init__(class_counts)
        self.log_counts = self.log_counts / _SCALE

    def outer_and_logits(self, model: Classifier, x: Tensor, x_adv: Tensor, y: Tensor) -> Outer:
        z = model(x_adv)
        return Outer(cross_entropy(_SCALE * (z + self.log_counts), y), z)


class Tempered(CalFat):
    """That attack alone. On the logits that are trained, it is CalFAT's at temperature 10."""

    def inner(self, model: Classifier, x: Tensor, y: Tensor) -> LossOfInput:
        return Trades().inner(lambda inputs: (model(inputs) + self.log_counts) / _SCALE, x, y)


def main(run: Path) -> None:
    """Show how much each attack raises the loss that a run's clients train on."""
    manifest, model = read_manifest(run), load_model(run)
    config, rng, losses = manifest.config, torch.Generator().manual_seed(0), []
    for shard in make_shards(config):
        x, y = to_examples(shard.train, manifest)[:]
        counts = y.bincount(minlength=len(manifest.classes))
        balanced, inputs = BalancedSoftmax(counts), {"None": x}
        for name, objective in {"CalFAT's": CalFat(counts), "Cross-entropy": balanced}.items():
            attack = PGD(config.radius, start=objective.start)
            inputs[name] = attack(objective.inner(model, x, y), x, rng)
        with torch.no_grad():
            loss = {
                name: balanced.inner(model, x, y)(each) / len(y) for name, each in inputs.items()
            }
        losses.append({name: float(value) for name, value in loss.items()})
    print(pd.DataFrame(losses).mean().round(3).to_string())


if __name__ == "__main__":
    typer.run(main)
