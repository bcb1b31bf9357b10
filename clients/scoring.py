"""Score a model with evaluators, each of which returns counts that can be summed over sites."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Generator, Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from clients.attacks import Attack
from clients.examples import Examples
from clients.fast.freezer import Freezer
from clients.objectives import Classifier, CrossEntropy
from clients.score_bins import BINS, EDGES


@dataclass
class Scoring:
    """A model in eval mode, and the examples. Evaluators share its logits, each computed once."""

    model: Classifier
    examples: Examples
    attack: Attack
    rng: Generator
    batch_size: int
    lay_out: Callable[[Tensor], Tensor]

    @cached_property
    def labels(self) -> Tensor:
        return self.examples.labels.long()

    @cached_property
    def clean(self) -> Tensor:
        return self._logits(lambda x, y: x)

    @cached_property
    def attacked(self) -> Tensor:
        return self._logits(
            lambda x, y: self.attack(CrossEntropy().inner(self.model, x, y), x, self.rng)
        )

    @cached_property
    def worst(self) -> Tensor:
        """The attacked logits or, where the attack has put a mistake right, the clean ones."""
        right = [z.argmax(1) == self.labels for z in (self.clean, self.attacked)]
        return torch.where((right[1] & ~right[0])[:, None], self.clean, self.attacked)

    def _logits(self, inputs: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        starts = range(0, len(self.examples), self.batch_size)
        batches = (self.examples[first : first + self.batch_size] for first in starts)
        return torch.cat([self.model(inputs(self.lay_out(x), y)) for x, y in batches])


Evaluator: TypeAlias = Callable[[Scoring], Tensor]


def count_by_class(scoring: Scoring) -> Tensor:
    """For each class: its examples, those that are right when clean, and the robust ones."""
    labels, classes = scoring.labels, scoring.clean.shape[1]
    right = scoring.clean.argmax(1) == labels
    robust = right & (scoring.attacked.argmax(1) == labels)
    groups = labels, labels[right], labels[robust]
    return torch.stack([group.bincount(minlength=classes) for group in groups], dim=1)


def count_predictions(scoring: Scoring) -> Tensor:
    """How often each class is predicted for the clean examples."""
    return scoring.clean.argmax(1).bincount(minlength=scoring.clean.shape[1])


def count_confusion(scoring: Scoring) -> Tensor:
    """For the clean and then the attacked examples: how often each class is taken for each."""
    classes = scoring.clean.shape[1]
    cells = (scoring.labels * classes + z.argmax(1) for z in (scoring.clean, scoring.worst))
    return torch.stack([c.bincount(minlength=classes**2) for c in cells]).view(2, classes, classes)


def count_scores(scoring: Scoring) -> Tensor:
    """For the clean and then the attacked examples: each class's histograms of its score.

    One is of the other classes' examples, and one of its own. They give the AUC.
    """
    classes, device = scoring.clean.shape[1], scoring.labels.device
    first = (2 * torch.arange(classes, device=device) + one_hot(scoring.labels, classes)) * BINS
    edges, counts = torch.tensor(EDGES, device=device) - math.log(classes - 1), []
    for z in (scoring.clean, scoring.worst):
        cells = first + torch.bucketize(log_odds(z.double()), edges)
        counts.append(cells.flatten().bincount(minlength=classes * 2 * BINS))
    return torch.stack(counts).view(2, classes, 2, BINS)


def log_odds(z: Tensor) -> Tensor:
    """Return log p / (1 - p) for each class, even where p would round to 1.

    >>> log_odds(torch.tensor([[0.0, 90.0]]))
    tensor([[-90.,  90.]])
    """
    edge = torch.full_like(z[:, :1], -math.inf)
    before = torch.cat([edge, z[:, :-1]], 1).logcumsumexp(1)
    after = torch.cat([z[:, 1:], edge], 1).flip(1).logcumsumexp(1).flip(1)
    return z - torch.logaddexp(before, after)


def sum_robust_loss(scoring: Scoring) -> Tensor:
    return cross_entropy(scoring.attacked.double(), scoring.labels, reduction="sum")


def sum_drift(scoring: Scoring) -> Tensor:
    return total_variation(scoring.clean, scoring.attacked).sum(dtype=torch.float64)


def total_variation(z: Tensor, z_other: Tensor) -> Tensor:
    return (z.float().softmax(1) - z_other.float().softmax(1)).abs().sum(1) / 2


EVALUATORS: Mapping[str, Evaluator] = {
    "by-class": count_by_class,
    "predictions": count_predictions,
    "robust-loss": sum_robust_loss,
}
DETAILED: Mapping[str, Evaluator] = {"confusion": count_confusion, "histograms": count_scores}
"""For held-out examples."""


def count(
    model: nn.Module,
    examples: Examples,
    attack: Attack,
    rng: Generator,
    batch_size: int,
    evaluators: Mapping[str, Evaluator],
) -> dict[str, NDArray[Any]]:
    """Return each evaluator's counts. The attack maximises the cross-entropy, in eval mode."""
    freezer = Freezer(model, examples[:2].x)
    with freezer.frozen() as frozen, torch.no_grad():
        scoring = Scoring(frozen, examples, attack, rng, batch_size, freezer.lay_out)
        return {name: evaluate(scoring).cpu().numpy() for name, evaluate in evaluators.items()}


class Score(NamedTuple):
    clean_accuracy: float
    robust_accuracy: float
    robust_loss: float
    top_class: int
    """The class that the model predicts most often on the clean examples."""
    top_class_share: float
    by_class: list[list[int]]
    """As `count_by_class` gives it."""
    details: Mapping[str, dict[int, int]] = {}
    """For each of `DETAILED`, the counts that are not zero, by their place in the flat table."""

    @classmethod
    def of(cls, counts: Mapping[str, NDArray[Any]]) -> "Score":
        """Turn the counts of `EVALUATORS`, from one site or summed over many, into figures."""
        examples, clean, robust = counts["by-class"].sum(0).tolist()
        return cls(
            clean_accuracy=clean / examples,
            robust_accuracy=robust / examples,
            robust_loss=float(counts["robust-loss"]) / examples,
            top_class=int(counts["predictions"].argmax()),
            top_class_share=int(counts["predictions"].max()) / examples,
            by_class=counts["by-class"].tolist(),
            details={name: _sparse(counts[name]) for name in DETAILED if name in counts},
        )


def _sparse(table: NDArray[Any]) -> dict[int, int]:
    places = np.flatnonzero(table)
    return dict(zip(places.tolist(), table.ravel()[places].tolist(), strict=True))


def score(
    model: nn.Module,
    examples: Examples,
    attack: Attack,
    rng: Generator,
    batch_size: int,
    *,
    detailed: bool = False,
) -> Score:
    evaluators = {**EVALUATORS, **(DETAILED if detailed else {})}
    return Score.of(count(model, examples, attack, rng, batch_size, evaluators))
