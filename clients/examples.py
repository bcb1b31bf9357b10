"""Labelled inputs, held as two tensors."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_ROUNDING = 1e-5


def check_bounds(x: Tensor) -> None:
    """Attacks clip to [0, 1], which would move other values far past their radius."""
    low, high = map(float, x.detach().aminmax()) if x.numel() else (0, 1)
    if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
        raise ValueError(
            f"inputs must lie in [0, 1], and these run from {low:g} to {high:g}; scale them, and "
            f"put any normalisation inside the model"
        )


class Batch(NamedTuple):
    """Inputs as floats in [0, 1], and their class indices."""

    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class Examples:
    """Inputs of any kind (uint8, or floats in [0, 1]), channels first, and their class indices."""

    images: Tensor
    labels: Tensor

    def __post_init__(self) -> None:
        if len(self.images) != len(self.labels) or not len(self.labels):
            raise ValueError(
                f"need one label per image, and at least one of each; "
                f"got {len(self.images)} images and {len(self.labels)} labels"
            )
        if self.images.dtype != torch.uint8:
            check_bounds(self.images)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Batch:
        x = self.images[rows]
        return Batch(x / 255 if x.dtype == torch.uint8 else x, self.labels[rows].long())

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.images.to(device), self.labels.to(device))
