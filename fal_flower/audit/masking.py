"""Signs of gradient masking (Athalye et al. 2018): robustness that only hides from the attack."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from clients.examples import Examples
from clients.streams import Streams
from fal_flower.audit.methods import FGSM, MARGIN, PGD_20, Method
from fal_flower.audit.search import BATCH_SIZE, Search

_SAMPLE = 256


class Probes(NamedTuple):
    """Accuracies under attacks that each ran alone on one sample, and its logits' spread."""

    fgsm: float
    pgd: float
    margin: float
    unbounded: float
    logit_spread: float

    def warnings(self) -> list[str]:
        signs = {
            f"one step (FGSM, {self.fgsm:.1%} left) beats twenty (PGD, {self.pgd:.1%})": (
                self.pgd - self.fgsm > 0.02
            ),
            f"{self.unbounded:.1%} accuracy survives PGD at a radius that covers every input": (
                self.unbounded > 0.02
            ),
            f"the margin attack ({self.margin:.1%} left) is far stronger than cross-entropy "
            f"({self.pgd:.1%})": self.pgd - self.margin > 0.08,
            f"the logits' spread of {self.logit_spread:.2g} leaves cross-entropy flat": (
                not 0.05 < self.logit_spread < 100
            ),
        }
        return [f"Possible gradient masking: {sign}" for sign, seen in signs.items() if seen]


def probe(
    model: nn.Module,
    examples: Examples,
    right: Tensor,
    rho: float,
    norm: str,
    streams: Streams,
    movable: list[int] | None,
) -> Probes:
    rng = streams.generator("masking")
    rows = torch.randperm(len(examples), generator=rng, device=streams.device)[:_SAMPLE]
    sample = Examples(*examples[rows])
    values = sample.images[0].numel()
    diameter = {"linf": 1, "l2": values**0.5, "l1": values}[norm]

    def left(method: Method, radius: float) -> float:
        return Search(model, sample, right[rows], norm, rng, movable).run([method], radius).accuracy

    with torch.no_grad():
        spread = float(model(sample[:BATCH_SIZE].x).std(1).median())
    fgsm, pgd, margin = (left(method, rho) for method in (FGSM, PGD_20, MARGIN))
    return Probes(fgsm, pgd, margin, left(PGD_20, diameter), spread)
