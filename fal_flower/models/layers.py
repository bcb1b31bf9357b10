"""What the networks are built from."""

import math
from dataclasses import dataclass

from torch import nn

from fal_flower.support.errors import InputError


@dataclass(frozen=True)
class Blueprint:
    shape: tuple[int, ...]
    classes: int
    width: float = 1.0
    normalization: str = "batch"

    def scaled(self, standard: int) -> int:
        return max(1, round(standard * self.width))

    def norm(self, channels: int) -> nn.Module:
        if self.normalization == "batch":
            return nn.BatchNorm2d(channels)
        # At most 32 groups, of at least two channels: a lone 1 x 1 channel has no variance.
        most = min(32, max(1, channels // 2))
        return nn.GroupNorm(max(g for g in range(1, most + 1) if channels % g == 0), channels)

    def require_side(self, side: int) -> None:
        _, height, width = self.shape
        if min(height, width) < side:
            raise InputError(
                f"{height} x {width} images are too small for this network, which needs "
                f"{side} x {side}; set image-size={side}, or use model=two-layer"
            )

    @property
    def inputs(self) -> int:
        return math.prod(self.shape)
