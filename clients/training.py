"""Local adversarial training: the one place where the parts meet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm

from clients.attacks import Attack
from clients.examples import Batch, Examples
from clients.fast.freezer import Freezer
from clients.objectives import CrossEntropy, Objective
from clients.regularisers import Penalty
from clients.sgd import LocalSGD, Optimiser
from clients.smoothing import BatchLoss, Smoothing, SurrogateSmoothing
from clients.streams import Streams


@dataclass(frozen=True)
class Recipe:
    """A training method, as a combination of parts."""

    attack: Attack
    objective: Objective = field(default_factory=CrossEntropy)
    smoothing: Smoothing = field(default_factory=SurrogateSmoothing)
    sgd: LocalSGD = field(default_factory=LocalSGD)
    penalties: Sequence[Penalty] = ()
    augment: Callable[[Tensor, Generator], Tensor] | None = None
    bf16: bool = False
    measure_drift: bool = False


class Outcome(NamedTuple):
    """Means over the examples and draws of the last local epoch."""

    adversarial_loss: float
    drift: float | None


class Trainer:
    """One round's training of one model."""

    def __init__(self, model: nn.Module, recipe: Recipe, streams: Streams, sample: Tensor) -> None:
        self.model, self.recipe = model, recipe
        self.freezer = Freezer(model, sample)
        self.optimiser = Optimiser(model, recipe.sgd)
        self.regularisers = [penalty.begin(model, recipe.sgd) for penalty in recipe.penalties]
        self.rngs = {name: streams.generator(name) for name in ("augment", "attack", "smoothing")}
        self.loss, self.drift = _Mean(), _Mean()

    def step(self, batch: Batch) -> None:
        """Train on one batch, without waiting for the device."""
        model, recipe, (x, y) = self.model, self.recipe, batch
        if recipe.augment:
            x = recipe.augment(x, self.rngs["augment"])
        x = self.freezer.lay_out(x)

        def attack_batch() -> BatchLoss:
            with self.freezer.frozen() as frozen, self._precision(x):
                x_adv = recipe.attack(recipe.objective.inner(frozen, x, y), x, self.rngs["attack"])
                if recipe.measure_drift:
                    with torch.no_grad():
                        self.drift.add(_total_variation(frozen(x), frozen(x_adv)))
            return lambda *, counted=True: self._outer_loss(x, x_adv, y, counted)

        recipe.smoothing(model, attack_batch, self.rngs["smoothing"])
        for regulariser in self.regularisers:
            torch.autograd.backward(regulariser(model, Batch(x, y)))
        self.optimiser.step()

    def _precision(self, x: Tensor) -> torch.autocast:
        return torch.autocast("cuda" if x.is_cuda else "cpu", torch.bfloat16, self.recipe.bf16)

    def _outer_loss(self, x: Tensor, x_adv: Tensor, y: Tensor, counted: bool) -> Tensor:
        """Return the objective's loss, and tally the plain cross-entropy of its own logits."""
        seen: list[Tensor] = []

        def watch(_: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> None:
            if inputs[0] is x_adv:
                seen.append(logits)

        with self.model.register_forward_hook(watch), self._precision(x):
            loss = self.recipe.objective.outer(self.model, x, x_adv, y)
        if counted:
            with torch.no_grad():
                if not seen:
                    with self.freezer.frozen() as frozen:
                        seen.append(frozen(x_adv))
                self.loss.add(cross_entropy(seen[-1].float(), y, reduction="none"))
        return loss


def train(model: nn.Module, examples: Examples, recipe: Recipe, streams: Streams) -> Outcome:
    """Train `model` in place for one round."""
    model.train()
    model.zero_grad()
    if min(len(examples), recipe.sgd.batch_size) == 1:
        for layer in model.modules():
            if isinstance(layer, _BatchNorm):
                layer.eval()  # one example has no batch statistics
    order = streams.generator("order")
    with streams.as_global("dropout"):
        trainer = Trainer(model, recipe, streams, examples[:2].x)
        for _ in range(recipe.sgd.epochs):
            trainer.loss, trainer.drift = _Mean(), _Mean()
            rows = torch.randperm(len(examples), generator=order, device=streams.device)
            for batch in batches(rows, recipe.sgd.batch_size):
                trainer.step(examples[batch])
    return Outcome(trainer.loss.value(), trainer.drift.value() if recipe.measure_drift else None)


def batches(rows: Tensor, size: int) -> list[Tensor]:
    """Cut `rows` into batches. A last batch of one joins the one before, for BatchNorm's sake.

    >>> [batch.tolist() for batch in batches(torch.arange(5), 2)]
    [[0, 1], [2, 3, 4]]
    """
    cuts = range(size, len(rows) - (size > 1), size)
    return list(rows.tensor_split(list(cuts)))


def _total_variation(z: Tensor, z_other: Tensor) -> Tensor:
    return (z.float().softmax(1) - z_other.float().softmax(1)).abs().sum(1) / 2


class _Mean:
    """A running mean that stays on the device until it is read."""

    def __init__(self) -> None:
        self._total: Tensor | float = 0.0
        self._count = 0

    def add(self, values: Tensor) -> None:
        self._total = self._total + values.sum(dtype=torch.float64)
        self._count += len(values)

    def value(self) -> float:
        if not self._count:
            raise RuntimeError(
                "the smoothing step must call attack_batch() and the loss it returns"
            )
        return float(self._total) / self._count
