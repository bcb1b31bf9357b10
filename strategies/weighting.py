"""Weighting rules: each turns the clients' reports into weights that sum to 1."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Weights: TypeAlias = NDArray[np.float64]

MAX_AUTO_ALPHA = 0.99


class Report(NamedTuple):
    """The figures that one client reports after training, from which its weight is computed.

    A weighting rule gets the reports sorted by `client` number. `examples` counts the client's
    training examples, and `drift` is how much the attack changes its predictions. The loss is NaN
    if the client sent none, which only the rules `equal` and `by_examples` accept.
    """

    client: int
    examples: int
    adversarial_loss: float
    drift: float | None = None


Weighting: TypeAlias = Callable[[Sequence[Report]], ArrayLike]


def normalised(scores: ArrayLike) -> Weights:
    """Divide by the sum. Scores that are all zero give equal weights.

    >>> normalised([1, 3]).tolist(), normalised([0, 0]).tolist()
    ([0.25, 0.75], [0.5, 0.5])
    """
    values = np.asarray(scores, dtype=np.float64)
    total = values.sum()
    return values / total if total else np.full(len(values), 1 / len(values))


def slack_weights(losses: ArrayLike, *, alpha: float, favoured: int) -> Weights:
    """Return SFAL's weight for each client, given their adversarial `losses` (Eq. 8).

    The `favoured` clients with the lowest loss get 1 + `alpha` and the rest 1 - `alpha`, scaled to
    sum to 1. Ties go to the earlier client.

    >>> slack_weights([0.9, 0.2, 0.5], alpha=0.5, favoured=1).tolist()
    [0.2, 0.6, 0.2]
    """
    order = np.argsort(losses, kind="stable")
    scores = np.full(len(order), 1 - alpha, dtype=np.float64)
    scores[order[:favoured]] = 1 + alpha
    return normalised(scores)


def auto_alpha(losses: ArrayLike, *, favoured: int) -> float:
    """Return 1 - (the favoured clients' summed loss) / (the others') (Eq. 9), at most 0.99.

    It compares sums, so it is large even when all losses are equal:

    >>> auto_alpha([2, 2, 2, 2, 2], favoured=1)
    0.75
    """
    ordered = np.sort(np.asarray(losses, dtype=np.float64))
    low, high = ordered[:favoured].sum(), ordered[favoured:].sum()
    return float(np.clip(1 - low / high, 0, MAX_AUTO_ALPHA)) if high else 0.0


def favoured_count(participants: int, share: float) -> int:
    """Return m-hat: that share of the participants, rounded down, from one to half of them.

    >>> [favoured_count(m, 0.2) for m in (1, 4, 10, 40)]
    [1, 1, 2, 8]
    """
    return max(1, min(math.floor(participants * share + 1e-9), participants // 2))


def equal(reports: Sequence[Report]) -> Weights:
    """VFAL: 1/m each, whatever a client's size."""
    return normalised(np.ones(len(reports)))


def by_examples(reports: Sequence[Report]) -> Weights:
    """FedAvg: in proportion to the number of training examples."""
    return normalised([report.examples for report in reports])


def reads_loss(rule: Weighting) -> bool:
    return rule not in (equal, by_examples)


def by_drift(reports: Sequence[Report]) -> Weights:
    """Remark 8 as written: in proportion to how far the attack moves a client's predictions."""
    return normalised(_drifts(reports))


def by_inverse_drift(reports: Sequence[Report]) -> Weights:
    """Remark 8 inverted: in proportion to 1 / (drift + 0.001)."""
    return normalised(1 / (_drifts(reports) + 0.001))


@dataclass(frozen=True)
class Slack:
    """SFAL: `slack_weights`, with a fixed `alpha` or that of Eq. 9."""

    alpha: float | Literal["auto"] = 1 / 6
    favoured_share: float = 0.2

    def __post_init__(self) -> None:
        if self.alpha != "auto" and not 0 <= self.alpha < 1:
            raise ValueError(f"alpha must be 'auto' or in [0, 1), not {self.alpha}")
        if not 0 < self.favoured_share <= 0.5:
            raise ValueError(f"favoured_share must be in (0, 0.5], not {self.favoured_share}")

    def alpha_for(self, reports: Sequence[Report]) -> float:
        if self.alpha != "auto":
            return self.alpha
        favoured = favoured_count(len(reports), self.favoured_share)
        return auto_alpha([report.adversarial_loss for report in reports], favoured=favoured)

    def __call__(self, reports: Sequence[Report]) -> Weights:
        return slack_weights(
            [report.adversarial_loss for report in reports],
            alpha=self.alpha_for(reports),
            favoured=favoured_count(len(reports), self.favoured_share),
        )


def _drifts(reports: Sequence[Report]) -> Weights:
    if any(report.drift is None for report in reports):
        raise ValueError("drift weighting needs clients whose Recipe has measure_drift=True")
    return np.array([report.drift for report in reports], dtype=np.float64)
