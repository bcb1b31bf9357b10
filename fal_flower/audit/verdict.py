"""Attack a model with everything that it takes."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch import Tensor

from clients.streams import Streams
from fal_flower.audit import masking
from fal_flower.audit.attacks import pgd_variants
from fal_flower.audit.attacks.autoattack import autoattacks
from fal_flower.audit.attacks.escalation import Coverage, escalate
from fal_flower.audit.attacks.search import Search, search_of
from fal_flower.audit.attacks.target import Target

Level: TypeAlias = Literal["quick", "default", "full"]

SQUARE = "autoattack-square"

_FAB = "autoattack-fab-t"
SMALLER, LARGER = (0.25, 0.5, 0.75), (1.5, 2, 3)  # multiples of rho, for the curve


@dataclass(frozen=True)
class Verdict:
    predicted: Tensor
    """On the clean examples."""
    search: Search
    """Its `robust` is the per-example worst case over all attacks."""
    curve: dict[float, float]
    """Accuracy by radius, beginning with the clean accuracy at 0."""
    attacks: dict[str, float]
    """The accuracy left after each attack and all before it."""
    coverage: dict[str, Coverage]
    probes: masking.Probes


def judge(
    target: Target, rho: float, classes: int, streams: Streams, restarts: int, level: Level
) -> Verdict:
    with streams.as_global("verdict"):
        predicted = target.predict()
    right = predicted == target.examples.labels
    search, attacks, coverage = search_of(target, right, streams, "headline"), {}, {}
    for method in pgd_variants.headline_methods(classes, restarts):
        attacks[method.name] = search.run([method], rho).accuracy
    # FAB and Square follow small changes in the output, which a random model's noise drowns.
    spared = (_FAB, SQUARE) if target.random else () if level == "full" else (_FAB,)
    for attack in autoattacks(rho, target.norm, classes, target.movable, streams.device):
        if level != "quick" and attack.name not in spared:
            everywhere = level == "full" or target.random
            coverage[attack.name] = escalate(search, attack, streams, everywhere=everywhere)
            attacks[attack.name] = search.accuracy
    curve = _curve(search, right, rho, classes, streams)
    return Verdict(predicted, search, curve, attacks, coverage, masking.probe(target, rho, streams))


def _curve(
    search: Search, right: Tensor, rho: float, classes: int, streams: Streams
) -> dict[float, float]:
    """What withstands rho withstands less, and what falls at rho falls at more."""
    light = [pgd_variants.RESCALED, pgd_variants.MARGIN, *pgd_variants.targeted(classes, 2)]
    below = search_of(search.target, right & ~search.robust, streams, "below")
    above = search_of(search.target, search.robust, streams, "above")
    curve = {0.0: int(right.sum()) / len(right)}
    for factor in SMALLER:
        below.run(light, factor * rho, f" at {factor:g} ρ")
        curve[factor * rho] = search.accuracy + below.accuracy
    curve[rho] = search.accuracy
    for factor in LARGER:
        curve[factor * rho] = above.run(light, factor * rho, f" at {factor:g} ρ").accuracy
    return curve
