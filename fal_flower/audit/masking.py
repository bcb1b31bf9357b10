"""Signs of gradient masking (Athalye et al. 2018): robustness that only hides from the attack."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from clients.streams import Streams
from fal_flower.audit.attacks.pgd_variants import FGSM, MARGIN, PGD_20, Method
from fal_flower.audit.attacks.search import search_of
from fal_flower.audit.attacks.target import BATCH_SIZE, Target

SIGN = "Possible gradient masking"

_SAMPLE = 256


class Probes(NamedTuple):
    """Accuracies under attacks that each ran alone on one sample, and its logits' spread."""

    fgsm: float
    pgd: float
    margin: float
    unbounded: float
    logit_spread: float

    def warnings(self, *, can_reach_all: bool = True) -> list[str]:
        """A model may rightly survive any radius, on columns that no attacker reaches."""
        signs = {
            f"one step (FGSM, {self.fgsm:.1%} left) beats twenty (PGD, {self.pgd:.1%})": (
                self.pgd - self.fgsm > 0.02
            ),
            f"{self.unbounded:.1%} accuracy survives PGD at a radius that covers every input": (
                can_reach_all and self.unbounded > 0.02
            ),
            f"the margin attack ({self.margin:.1%} left) is far stronger than cross-entropy "
            f"({self.pgd:.1%})": self.pgd - self.margin > 0.08,
            f"the logits' spread of {self.logit_spread:.2g} leaves cross-entropy flat": (
                not 0.05 < self.logit_spread < 100
            ),
        }
        return [f"{SIGN}: {sign}" for sign, seen in signs.items() if seen]


def probe(target: Target, rho: float, streams: Streams) -> Probes:
    rng = streams.generator("masking")
    rows = torch.randperm(len(target.examples), generator=rng, device=streams.device)[:_SAMPLE]
    sample = replace(target, examples=target.examples.subset(rows))
    values = sample.examples.values
    diameter = {"linf": 1, "l2": values**0.5, "l1": values}[target.norm]
    with streams.as_global("verdict"):
        right: Tensor = sample.predict() == sample.examples.labels

    def left(method: Method, radius: float) -> float:
        search = search_of(sample, right, streams, "probe")
        return search.run([method], radius, ", to check for masking").accuracy

    with torch.no_grad():
        spread = float(target.model(sample.examples[:BATCH_SIZE].x).std(1).median())
    fgsm, pgd, margin = (left(method, rho) for method in (FGSM, PGD_20, MARGIN))
    return Probes(fgsm, pgd, margin, left(PGD_20, diameter), spread)
