"""How a model's logits become a label, and how they become probabilities."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from fal_flower.runs.class_prior import read_offsets, temperature
from fal_flower.runs.manifest import Manifest

BALANCED_RULE = (
    "Labels follow the balanced rule, as the run's scores do: the class whose probability is "
    "highest relative to its frequency. So the label of a rare class can have a low confidence."
)


class Decision(NamedTuple):
    """The label is that of the largest logit, which the scores and the audit judge too."""

    rule: Literal["most-probable", "balanced"]
    """What the largest logit means."""
    temperature: float
    offsets: list[float]
    """The classes' probabilities are softmax(logits / temperature + offsets)."""


def decision_of(
    folder: Path, manifest: Manifest, client: int | None, warn: Callable[[str], object]
) -> Decision:
    offsets, zeros = read_offsets(folder, manifest, client), [0.0] * len(manifest.classes)
    if offsets is None:
        warn(
            "This run used balanced softmax, and its folder has no class counts, so the "
            "probabilities are those of equally common classes"
        )
    elif not any(offsets):
        return Decision("most-probable", temperature(manifest.config), zeros)
    return Decision("balanced", temperature(manifest.config), offsets or zeros)
