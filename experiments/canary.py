"""Audit private training from outside, in one run (Steinke, Nasr and Jagielski 2023).

Each canary joins the training set with probability 1/2, and we guess from the trained model which
did. Too many right guesses would refute the stated epsilon. This catches only gross faults.
"""

from typing import NamedTuple

import numpy as np
import torch
import typer
from opacus.accountants import PRVAccountant
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom
from torch import nn

from clients.attacks import PGD
from clients.client import AdversarialClient
from clients.examples import Examples
from clients.private.mechanism import DPSGD
from clients.private.plan import sample_rate
from clients.sgd import LocalSGD
from clients.training import Recipe

_SIGNIFICANCE = 0.05


class Audit(NamedTuple):
    canaries: int = 1000
    guesses: int = 200
    batch_size: int = 250
    steps: int = 16
    delta: float = 1e-5

    def stated_epsilon(self, noise: float) -> float:
        accountant = PRVAccountant()
        accountant.history = [(noise, sample_rate(self.canaries, self.batch_size), self.steps)]
        return float(accountant.get_epsilon(self.delta))

    def right_guesses(self, noise: float, seed: int) -> int:
        """Each canary has a weight to itself. One that is left out becomes a blank row.

        The threshold gives a blank row no gradient, even under attack, and so n stays public.
        """
        rng, labels = np.random.default_rng(seed), torch.zeros(self.canaries)
        included = torch.from_numpy(rng.random(self.canaries) < 0.5)
        layer = nn.Linear(self.canaries, 2, bias=False)
        nn.init.zeros_(layer.weight)
        model = nn.Sequential(nn.Threshold(0.5, 0), layer)
        sgd = LocalSGD(batch_size=self.batch_size, momentum=0, weight_decay=0, steps=self.steps)
        client = AdversarialClient(
            model,
            Recipe(PGD(0.1, steps=1), sgd=sgd),
            Examples(included.float().diag(), labels),
            None,
            privacy=DPSGD(noise, 0.1, rng.bytes(32)),
        )
        (weight,), _, _ = client.fit(client.get_parameters({}), {"server-round": 1})
        ranked, half = included[np.argsort(weight[0] - weight[1])], self.guesses // 2
        return int((~ranked[:half]).sum() + ranked[half - self.guesses :].sum())

    def lower_bound(self, right: int) -> float:
        """Return the largest epsilon that so many `right` guesses refute, at 95% confidence."""

        def excess(epsilon: float) -> float:
            tail = binom(self.guesses, expit(epsilon)).sf
            short = np.arange(1, right + 1)
            near = (tail(right - short - 1) - tail(right - 1)) / short
            p = tail(right - 1) + 2 * self.canaries * self.delta * near.max(initial=0)
            return float(p) - _SIGNIFICANCE

        return float(brentq(excess, 0, 30)) if excess(0) < 0 else 0.0


def main(noise: float = 2.5, seed: int = 0) -> None:
    audit = Audit()
    print(f"The stated epsilon is {audit.stated_epsilon(noise):.2f}.")
    for name, multiplier in {"With noise": noise, "Without": 0.0}.items():
        right = audit.right_guesses(multiplier, seed)
        bound = audit.lower_bound(right)
        print(f"{name}, {right} of {audit.guesses} guesses are right: epsilon >= {bound:.2f}.")


if __name__ == "__main__":
    typer.run(main)
