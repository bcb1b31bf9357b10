"""The two ways to prove a batch of examples robust: bounds for L∞, and a vote for L2."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clients.bounds.verifier import Verifier
from clients.streams import Streams
from clients.voting import Vote, Voter
from fal_flower.audit.verdict import LARGER, SMALLER


class Proof(NamedTuple):
    """What is known of one example."""

    answer: int
    right: bool
    radius: float
    """It is robust up to here."""
    by_intervals: bool = False
    abstained: bool = False


class BoundProver:
    def __init__(
        self,
        model: nn.Module,
        sample: Tensor,
        movable: Sequence[int] | None,
        rho: float,
        *,
        linear: bool,
    ) -> None:
        self._verifier, self._rho, self._linear = Verifier(model, sample, movable), rho, linear

    def __call__(self, x: Tensor, y: Tensor, first: int) -> list[Proof]:
        """What holds at rho is tried at larger radii, and what does not at smaller ones."""
        answers, rho = self._verifier.answers(x), self._rho
        right = answers == y
        radii = x.new_zeros(len(x), dtype=torch.float64)

        def attempt(among: Tensor, radius: float) -> tuple[Tensor, Tensor]:
            simply, proved = torch.zeros_like(right), torch.zeros_like(right)
            if among.any():
                found = self._verifier.proves(x[among], y[among], radius, linear=self._linear)
                simply[among], proved[among] = found
            radii[proved] = radius
            return simply, proved

        by_intervals, holding = attempt(right, rho)
        for factor in LARGER:
            _, holding = attempt(holding, factor * rho)
        holding = right & (radii == 0)
        for factor in SMALLER:
            _, holding = attempt(holding, factor * rho)
        return list(map(Proof, *(each.tolist() for each in (answers, right, radii, by_intervals))))


class VoteProver:
    def __init__(
        self, model: nn.Module, sample: Tensor, movable: Sequence[int] | None, vote: Vote, seed: int
    ) -> None:
        self._voter = Voter(model, sample, vote, movable)
        self._streams = Streams(seed, device=sample.device)

    def __call__(self, x: Tensor, y: Tensor, first: int) -> list[Proof]:
        """Each example has noise of its own, by its number from `first`."""
        proofs = []
        for number, (one, label) in enumerate(zip(x, y.tolist(), strict=True), first):
            with self._streams.as_global(f"vote {number} dropout"):
                winner, _, radius = self._voter(one, self._streams.generator(f"vote {number}"))
            right = winner == label and radius > 0
            proofs.append(Proof(winner, right, radius * right, abstained=not radius))
        return proofs
