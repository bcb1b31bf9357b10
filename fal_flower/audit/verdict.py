"""Attack a model with everything, and sum up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest
from torch import Tensor, nn

from clients.examples import Examples
from clients.streams import Streams
from fal_flower.audit import masking, methods
from fal_flower.audit.autoattack import autoattacks
from fal_flower.audit.search import Search, predict

_SMALLER, _LARGER = (0.25, 0.5, 0.75), (1.5, 2, 3)  # multiples of rho, for the curve


@dataclass(frozen=True)
class Verdict:
    search: Search
    """Its `robust` is the per-example worst case over all attacks."""
    curve: dict[float, float]
    """Accuracy by radius, beginning with the clean accuracy at 0."""
    attacks: dict[str, float]
    """The accuracy left after each attack and all before it."""
    probes: masking.Probes


def unannounced(name: str) -> None:
    """Say nothing of the attack that is about to run."""


def judge(
    model: nn.Module,
    examples: Examples,
    *,
    rho: float,
    norm: str,
    classes: int,
    streams: Streams,
    movable: list[int] | None = None,
    restarts: int = 3,
    full: bool = False,
    announce: Callable[[str], object] = unannounced,
) -> Verdict:
    """`model` is in eval mode."""
    extra = autoattacks(model, rho, norm, classes, streams) if full else {}
    right = predict(model, examples) == examples.labels

    def search_among(rows: Tensor, purpose: str) -> Search:
        return Search(model, examples, rows, norm, streams.generator(purpose), movable)

    search, attacks = search_among(right, "headline"), {}
    curve = {0.0: search.accuracy}
    for method in methods.headline_methods(classes, restarts):
        announce(method.name)
        attacks[method.name] = search.run([method], rho).accuracy
    for name, attack in extra.items():
        announce(name)
        search.apply(attack)
        attacks[name] = search.accuracy

    announce("other radii")
    light = [methods.RESCALED, methods.MARGIN, *methods.targeted(classes, 2)]
    # What withstands rho withstands less, and what falls at rho falls at more.
    below, above = (
        search_among(right & ~search.robust, "below"),
        search_among(search.robust, "above"),
    )
    for factor in _SMALLER:
        curve[factor * rho] = search.accuracy + below.run(light, factor * rho).accuracy
    curve[rho] = search.accuracy
    for factor in _LARGER:
        curve[factor * rho] = above.run(light, factor * rho).accuracy
    announce("masking checks")
    return Verdict(
        search, curve, attacks, masking.probe(model, examples, right, rho, norm, streams, movable)
    )


def share(robust: NDArray[np.bool_]) -> dict[str, Any]:
    """Return the accuracy with its 95% Wilson interval."""
    interval = binomtest(int(robust.sum()), len(robust)).proportion_ci(method="wilson")
    return {
        "robust_accuracy": float(robust.mean()),
        "confidence_interval": [float(interval.low), float(interval.high)],
        "examples": len(robust),
    }


def by_group(
    robust: NDArray[np.bool_], groups: NDArray[Any], key: str, names: Sequence[object]
) -> list[dict[str, Any]]:
    return [{key: names[group], **share(robust[groups == group])} for group in np.unique(groups)]
