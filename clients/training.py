"""Local adversarial training: the one place where the parts meet."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm

from clients.attacks import Attack
from clients.bounds.intervals import Bounded
from clients.corrections import Correction, LocalRound, Tensors
from clients.examples import Batch, Examples
from clients.fast.freezer import Freezer
from clients.model_state import named_trainable, set_training_modes
from clients.objectives import Classifier, CrossEntropy, MinMax, as_objective, is_built_in
from clients.precision import unrounded
from clients.regularisers import Penalty
from clients.scoring import total_variation
from clients.sgd import LocalSGD, Optimiser
from clients.smoothing import BatchLoss, Smoothing, SurrogateSmoothing
from clients.streams import Streams


@dataclass(frozen=True)
class Recipe:
    """A client's training method: its attack, loss (`objective`), gradient step and optimiser.

    `smoothing` takes each step's gradient, and `penalties` are added to the loss. `bf16` trains in
    bfloat16. `measure_drift` reports how much the attack changes the predictions. `clean_weight` is
    the share of the training loss that is taken on the clean inputs.
    """

    attack: Attack
    objective: MinMax = field(default_factory=CrossEntropy)
    smoothing: Smoothing = field(default_factory=SurrogateSmoothing)
    sgd: LocalSGD = field(default_factory=LocalSGD)
    penalties: Sequence[Penalty] = ()
    augment: Callable[[Tensor, Generator], Tensor] | None = None
    bf16: bool = False
    measure_drift: bool = False
    _: KW_ONLY
    clean_weight: float = 0.0
    correction: Correction = field(default_factory=Correction)


class States(NamedTuple):
    """What outlives a round. A correction is given its `own` state, and everyone's `mean`."""

    own: Tensors
    mean: Tensors
    local: Collection[str] = ()
    """The tensors that are not averaged, and so have no drift to correct."""
    moments: Tensors = MappingProxyType({})
    """The optimiser's, if they are kept from the client's last round."""


NO_STATES = States({}, {})


class Outcome(NamedTuple):
    """Means over the examples and draws of the last local epoch, and the client's new state."""

    adversarial_loss: float
    drift: float | None
    state: Tensors
    steps: int
    moments: Tensors = MappingProxyType({})


class Trainer:
    """One round's training of one model."""

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        streams: Streams,
        sample: Tensor,
        states: States = NO_STATES,
    ) -> None:
        self.model, self.recipe, self.objective = model, recipe, as_objective(recipe.objective)
        self.network = Bounded(model, sample) if self.objective.needs_bounds else model
        self._sample = sample
        # A user's objective may want more of the model than its logits.
        fast = is_built_in(self.objective) and self.network is model
        self.classify = self.freezer.train if fast else self.network
        self.optimiser = Optimiser(model, recipe.sgd, states.moments)
        self.regularisers = [penalty.begin(model, recipe.sgd) for penalty in recipe.penalties]
        self.rngs = {name: streams.generator(name) for name in ("augment", "attack", "smoothing")}
        self.loss, self.drift = _Mean(), _Mean()
        weights = {n: w for n, w in named_trainable(model).items() if n not in states.local}
        start = {name: weight.detach().clone() for name, weight in weights.items()}
        self.local = LocalRound(weights, start, states.own, states.mean)

    @cached_property
    def freezer(self) -> Freezer:
        """Tracing can cost more than a step, and interval training has no use for it."""
        return Freezer(self.model, self._sample)

    def step(self, batch: Batch) -> None:
        """Train on one batch, without waiting for the device."""
        self.find_gradients(batch)
        self.update()

    def find_gradients(self, batch: Batch) -> None:
        model, recipe, (x, y) = self.model, self.recipe, batch
        if recipe.augment:
            x = recipe.augment(x, self.rngs["augment"])
        if self.network is model:
            with self._precision(x):
                x = self.freezer.lay_out(x)
        self._differentiate(x, y)
        for regulariser in self.regularisers:
            torch.autograd.backward(regulariser(model, Batch(x, y)))

    def update(self) -> None:
        self.local.lr = self.optimiser.lr
        self.local.lr_sum += self.local.lr
        with torch.no_grad():
            self.recipe.correction.before_step(self.local)
            self.optimiser.step()
            self.recipe.correction.after_step(self.local)

    def new_state(self) -> Tensors:
        """Return the correction's state, once the round's steps are taken."""
        with torch.no_grad():
            return self.recipe.correction.new_state(self.local)

    def _differentiate(self, x: Tensor, y: Tensor) -> None:
        """Fill `.grad` from the batch."""
        recipe = self.recipe

        def attack_batch() -> BatchLoss:
            if self.objective.needs_bounds:  # which cover every attack
                return partial(self._outer_loss, x, x, y)
            with self._frozen() as view, self._precision(x):
                frozen = (lambda inputs: view(unrounded(inputs))) if recipe.bf16 else view
                x_adv = recipe.attack(self.objective.inner(frozen, x, y), x, self.rngs["attack"])
                if recipe.measure_drift:
                    with torch.no_grad():
                        self.drift.add(total_variation(frozen(x), frozen(x_adv)))
            return partial(self._outer_loss, x, x_adv, y)

        recipe.smoothing(self.model, attack_batch, self.rngs["smoothing"])

    def _frozen(self) -> AbstractContextManager[Classifier]:
        return self.freezer.frozen()

    def _precision(self, x: Tensor) -> torch.autocast:
        return torch.autocast("cuda" if x.is_cuda else "cpu", torch.bfloat16, self.recipe.bf16)

    def _outer_loss(self, x: Tensor, x_adv: Tensor, y: Tensor, *, counted: bool = True) -> Tensor:
        """Return the training loss, and tally the plain cross-entropy of the attacked batch."""
        if self.recipe.bf16:
            x, x_adv = unrounded(x), unrounded(x_adv)
        with self._precision(x):
            loss, logits = self.objective.outer_and_logits(self.classify, x, x_adv, y)
            loss = self._with_clean(loss, self.classify, x, y)
        if counted:
            self.loss.add(cross_entropy(logits.detach().float(), y, reduction="none"))
        return loss

    def _with_clean(self, loss: Tensor, classify: Classifier, x: Tensor, y: Tensor) -> Tensor:
        if share := self.recipe.clean_weight:
            return (1 - share) * loss + share * self.objective.clean(classify, x, y)
        return loss


def train(
    model: nn.Module,
    examples: Examples,
    recipe: Recipe,
    streams: Streams,
    states: States = NO_STATES,
) -> Outcome:
    """Train `model` in place for one round."""
    sgd = recipe.sgd
    set_training_modes(model)
    model.zero_grad()
    if min(len(examples), sgd.batch_size) == 1:
        for layer in model.modules():
            if isinstance(layer, _BatchNorm):
                layer.eval()  # one example has no batch statistics
    epoch = batches_per_epoch(len(examples), sgd.batch_size)
    steps = sgd.steps or sgd.epochs * epoch
    recipe = replace(recipe, sgd=replace(sgd, steps=steps))
    batches = shuffled_batches(len(examples), sgd.batch_size, streams.generator("order"))
    with streams.as_global("dropout"):
        trainer = Trainer(model, recipe, streams, examples[:2].x, states)
        for step in range(steps):
            if step == steps - epoch:
                trainer.loss, trainer.drift = _Mean(), _Mean()
            trainer.step(examples[next(batches)])
        state = trainer.new_state()
    drift = trainer.drift.value() if recipe.measure_drift else None
    return Outcome(trainer.loss.value(), drift, state, steps, trainer.optimiser.moments())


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


def shuffled_batches(examples: int, size: int, rng: Generator) -> Iterator[Tensor]:
    """Yield the rows of batch after batch, for ever, with a new shuffle for each epoch."""
    while True:
        rows = torch.randperm(examples, generator=rng, device=rng.device)
        yield from rows.tensor_split(list(_cuts(examples, size)))


def batches_per_epoch(examples: int, size: int) -> int:
    """A last batch of one joins the one before, for BatchNorm's sake.

    >>> batches_per_epoch(6, 2), batches_per_epoch(5, 2), batches_per_epoch(5, 3)
    (3, 2, 2)
    """
    return len(_cuts(examples, size)) + 1


def _cuts(examples: int, size: int) -> range:
    return range(size, examples - (size > 1), size)
