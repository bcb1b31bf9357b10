"""`certificate.json`: what was proved, and of which model and examples."""

from typing import Any

from pydantic import BaseModel, Field

PLOT, PROGRESS = "certificate-radius.png", "certificate-progress.json"


def _long(default: Any = None) -> Any:
    return Field(default, repr=False)


class Certificate(BaseModel):
    """With the method `smoothing`, the accuracies are those of the vote and not of the network.

    The fields from `variant` on are those of a run's certificate.
    """

    certified_accuracy: float
    clean_accuracy: float
    confidence_interval: list[float]
    """Of the certified accuracy, for the luck of which examples were held out."""
    examples: int
    people: int | None = _long()
    balanced_certified_accuracy: float
    warnings: list[str]
    rho: float
    norm: str
    method: str
    """`intervals`, `crown` or `smoothing`."""
    interval_accuracy: float | None = _long()
    """What interval bounds alone certify."""
    sigma: float | None = _long()
    draws: int | None = _long()
    confidence: float | None = _long()
    abstained: float | None = _long()
    by_class: list[dict[str, Any]] = _long([])
    by_radius: list[dict[str, float]] = _long([])
    variant: str = _long("")
    raw_rho: float | None = _long()
    by_client: list[dict[str, Any]] = _long([])
    weights: str | None = _long()
    weights_sha256: str | None = _long()
    round: int | None = _long()
    data: str | None = _long()
    split: str | None = _long()
    site: str | None = _long()
    fingerprint: str = _long("")
    outcomes: str = _long("")
    """For each held-out example, the last entry of `by_radius` that it reaches; `-` if left out."""

    @property
    def curve(self) -> dict[float, float]:
        return {entry["rho"]: entry["certified_accuracy"] for entry in self.by_radius}
