"""Score a model on clean and attacked examples."""

from typing import NamedTuple

import torch
from torch import Generator, nn
from torch.nn.functional import cross_entropy

from clients.attacks import Attack
from clients.examples import Examples
from clients.fast.freezer import Freezer
from clients.objectives import CrossEntropy


class Score(NamedTuple):
    clean_accuracy: float
    robust_accuracy: float
    robust_loss: float
    top_class: int
    """The class that the model predicts most often on the clean examples."""
    top_class_share: float
    by_class: list[list[int]]
    """For each class: its examples, those that are right when clean, and the robust ones."""


def score(
    model: nn.Module, examples: Examples, attack: Attack, rng: Generator, batch_size: int
) -> Score:
    """Attack the cross-entropy in eval mode. An example is robust if right clean and attacked."""
    freezer = Freezer(model, examples[:2].x)
    clean, attacked = [], []
    with freezer.frozen() as frozen, torch.no_grad():
        for first in range(0, len(examples), batch_size):
            x, y = examples[first : first + batch_size]
            x = freezer.lay_out(x)
            clean.append(frozen(x).argmax(1))
            attacked.append(frozen(attack(CrossEntropy().inner(frozen, x, y), x, rng)))
    labels, predicted, logits = examples.labels.long(), torch.cat(clean), torch.cat(attacked)
    right, votes = predicted == labels, predicted.bincount()
    robust = right & (logits.argmax(1) == labels)
    counts = [
        own.bincount(minlength=logits.shape[1]) for own in (labels, labels[right], labels[robust])
    ]
    return Score(
        clean_accuracy=int(right.sum()) / len(labels),
        robust_accuracy=int(robust.sum()) / len(labels),
        robust_loss=float(cross_entropy(logits.double(), labels)),
        top_class=int(votes.argmax()),
        top_class_share=int(votes.max()) / len(labels),
        by_class=torch.stack(counts, dim=1).tolist(),
    )
