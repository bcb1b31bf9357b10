"""`certificate.json`: what was proved, and of which model and examples."""

from typing import Any, ClassVar

from fal_flower.audit.subject import Record, detail
from fal_flower.runs.manifest import CERTIFICATE

PLOT, PROGRESS = "certificate-radius.png", "certificate-progress.json"


class Certificate(Record):
    """With the method `smoothing`, the accuracies are those of the vote and not of the network.

    The fields from `raw_rho` on are those of a run's certificate.
    """

    FILE: ClassVar = CERTIFICATE

    certified_accuracy: float
    clean_accuracy: float
    confidence_interval: list[float]
    """Of the certified accuracy, for the luck of which examples were held out."""
    examples: int
    people: int | None = detail(None)
    balanced_certified_accuracy: float
    warnings: list[str]
    rho: float
    norm: str
    method: str
    """`intervals`, `crown` or `smoothing`."""
    interval_accuracy: float | None = detail(None)
    """What interval bounds alone certify."""
    sigma: float | None = detail(None)
    draws: int | None = detail(None)
    confidence: float | None = detail(None)
    abstained: float | None = detail(None)
    by_class: list[dict[str, Any]] = detail([])
    by_radius: list[dict[str, float]] = detail([])
    raw_rho: float | None = detail(None)
    by_client: list[dict[str, Any]] = detail([])
    split: str | None = detail(None)
    fingerprint: str = detail("")
    outcomes: str = detail("")
    """For each held-out example, the last entry of `by_radius` that it reaches; `-` if left out."""

    @property
    def curve(self) -> dict[float, float]:
        return {entry["rho"]: entry["certified_accuracy"] for entry in self.by_radius}
