"""The two halves of the min-max problem: what the attack maximises and training minimises."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from clients.attacks import LossOfInput, Start

Classifier: TypeAlias = Callable[[Tensor], Tensor]


class Objective(Protocol):
    def inner(self, model: Classifier, x: Tensor, y: Tensor) -> LossOfInput:
        """Return the loss that the attack maximises, summed over the batch."""

    def outer(self, model: Classifier, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        """Return the loss that training minimises, averaged over the batch."""


@dataclass(frozen=True)
class CrossEntropy:
    """Plain adversarial training (Madry et al. 2018)."""

    def inner(self, model: Classifier, x: Tensor, y: Tensor) -> LossOfInput:
        return lambda x_adv: cross_entropy(model(x_adv), y, reduction="sum")

    def outer(self, model: Classifier, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(model(x_adv), y)


@dataclass(frozen=True)
class Trades:
    """CE(z(x), y) + beta KL(p(x) || p(x')), attacking the KL term (Zhang et al. 2019)."""

    beta: float = 6.0
    start: ClassVar[Start] = "near"

    def inner(self, model: Classifier, x: Tensor, y: Tensor) -> LossOfInput:
        return _divergence_from(model, x)

    def outer(self, model: Classifier, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        clean = model(x)
        return cross_entropy(clean, y) + self.beta * _kl(clean, model(x_adv)).mean()


@dataclass(frozen=True)
class Mart(CrossEntropy):
    """Boosted cross-entropy, plus a KL term weighted by 1 - p_y(x) (Wang et al. 2020)."""

    beta: float = 5.0
    start: ClassVar[Start] = "near"

    def outer(self, model: Classifier, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        clean, z = model(x), model(x_adv)
        truth = one_hot(y, z.shape[1]).bool()
        rival = z.masked_fill(truth, -torch.inf).argmax(1, keepdim=True)
        # log(1 - p_rival) from the logits stays finite however sure the model is of the rival.
        log_not_rival = z.scatter(1, rival, -torch.inf).logsumexp(1) - z.logsumexp(1)
        doubt = 1 - (clean.softmax(1) * truth).sum(1)
        return cross_entropy(z, y) + (self.beta * doubt * _kl(clean, z) - log_not_rival).mean()


class CalFat:
    """Shift the logits by the log of the client's class counts (Chen et al. 2022)."""

    start: ClassVar[Start] = "near"

    def __init__(self, class_counts: Tensor) -> None:
        self.log_counts = class_counts.clamp(min=1).log()

    def inner(self, model: Classifier, x: Tensor, y: Tensor) -> LossOfInput:
        return _divergence_from(lambda images: model(images) + self.log_counts, x)

    def outer(self, model: Classifier, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(model(x_adv) + self.log_counts, y)


def _kl(z: Tensor, z_other: Tensor) -> Tensor:
    """KL(softmax(z) || softmax(z_other)) for each example."""
    log_p = z.log_softmax(1, torch.promote_types(z.dtype, torch.float32))
    return (log_p.exp() * (log_p - z_other.log_softmax(1, log_p.dtype))).sum(1)


def _divergence_from(model: Classifier, x: Tensor) -> LossOfInput:
    with torch.no_grad():
        clean = model(x)
    return lambda x_adv: _kl(clean, model(x_adv)).sum()
