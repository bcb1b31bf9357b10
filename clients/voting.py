"""Randomized smoothing (Cohen et al. 2019): a network's vote under noise, and its L2 radius."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy.special import betaincinv, ndtri
from torch import Generator, Tensor, fx, nn

from clients.attacks import GaussianNoise, confined
from clients.bounds.trace_check import trace_fault
from clients.fast.freezer import Freezer
from clients.fast.tracing import MismatchError, UntraceableError, trace
from clients.model_state import unobserved
from clients.objectives import Classifier
from clients.probes import is_coupled, randomness, same_logits

DRAWS, CONFIDENCE = 1000, 0.999

_CHOOSING = 100  # draws
_BATCH, _BATCH_VALUES = 256, 2**22
_PROBED = 16
_FAR = 300  # beyond [0, 255], to set off code such as `x / 255 if x.max() > 1 else x`


class DependentDrawsError(ValueError):
    pass


class Ballot(NamedTuple):
    winner: int
    share: float
    """Of the counted draws."""
    radius: float
    """Zero if the vote abstains."""


@dataclass(frozen=True)
class Vote:
    """A ballot's winner or radius is wrong with a probability of at most 1 - `confidence`."""

    sigma: float
    draws: int = DRAWS
    confidence: float = CONFIDENCE

    def radius(self, count: int) -> float:
        """Sigma times the normal quantile of the Clopper-Pearson bound on the winner's share.

        >>> round(Vote(sigma=1, draws=1000).radius(1000), 2), Vote(sigma=1).radius(540)
        (2.46, 0.0)
        """
        least = betaincinv(count, self.draws - count + 1, 1 - self.confidence) if count else 0
        return self.sigma * float(ndtri(least)) if least > 0.5 else 0.0


class Voter:
    """Holds votes of `model`, which is in eval mode. Only the `movable` columns get noise."""

    def __init__(
        self, model: nn.Module, sample: Tensor, vote: Vote, movable: Sequence[int] | None
    ) -> None:
        self._model, self._vote = model, vote
        self._noise = confined(GaussianNoise(vote.sigma), movable, sample.device)
        self._size = max(1, min(_BATCH, _BATCH_VALUES // sample[0].numel()))
        self._freezer = Freezer(model, torch.cat([sample, sample]))
        with unobserved(model, sample.device):
            draws = randomness(model, sample).draws
        if draws:  # a batch could share one draw, such as a flip's
            self._size = 1
            self._freezer.give_up(UntraceableError("it is random in eval mode"))
        else:
            self._check(sample[0])

    @torch.no_grad()
    def __call__(self, x: Tensor, rng: Generator) -> Ballot:
        """Choose the winner for one input, and count its votes on fresh draws."""
        with self._freezer.frozen() as classify:
            winner = int(self._answers(classify, x, _CHOOSING, rng).mode().values)
            count = int((self._answers(classify, x, self._vote.draws, rng) == winner).sum())
        return Ballot(winner, count / self._vote.draws, self._vote.radius(count))

    def _answers(self, classify: Classifier, x: Tensor, draws: int, rng: Generator) -> Tensor:
        sizes = (min(self._size, draws - done) for done in range(0, draws, self._size))
        batches = (self._freezer.lay_out(self._noisy(x, size, rng)) for size in sizes)
        return torch.cat([classify(batch).argmax(1) for batch in batches])

    def _noisy(self, x: Tensor, copies: int, rng: Generator) -> Tensor:
        return self._noise(torch.sum, x.expand(copies, *x.shape), rng)

    @torch.no_grad()
    def _check(self, x: Tensor) -> None:
        """The draws must be independent, and the fast pass must be the model's."""
        batch = self._noisy(x, _PROBED, Generator(x.device).manual_seed(0))
        strangers = 1 - batch**2, batch + _FAR, batch - _FAR
        if any(is_coupled(lambda x: [self._model(x)], batch, each[:, None]) for each in strangers):
            raise DependentDrawsError(
                "a vote needs independent draws, and the model's answer for one input depends on "
                "the others in its batch. Give BatchNorm running statistics, and normalise by "
                "constants"
            )
        with self._freezer.frozen() as fast:
            if fast is self._model:
                return
            traced = fx.Interpreter(self._model, graph=trace(self._model)).run
            if fault := trace_fault(self._model, traced, batch):
                self._freezer.give_up(MismatchError(fault))
            elif not same_logits(self._model(batch.clone()), fast(self._freezer.lay_out(batch))):
                self._freezer.give_up(MismatchError("its fast logits differ under noise"))
