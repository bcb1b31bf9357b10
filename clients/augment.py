"""Random crops and flips, a whole batch at a time."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Augment:
    """Data augmentation by random shifts (`crop`) and mirroring of the last axis (`flip`).

    A shift is up to `padding` of each side (by default 4 pixels of 32), and may always be one
    pixel. An image or a volume is padded with black. A signal, whose 0 is far from its baseline, is
    padded with its first or last value.
    """

    crop: bool = True
    flip: bool = True
    padding: float = 1 / 8

    def __call__(self, x: Tensor, rng: Generator) -> Tensor:
        if self.crop:
            x = _shifted(x, self.padding, rng)
        if self.flip:
            one_each = len(x), *[1] * (x.dim() - 1)
            mirrored = torch.rand(one_each, generator=rng, device=x.device) < 0.5
            x = torch.where(mirrored, x.flip(-1), x)
        return x


def _shifted(x: Tensor, padding: float, rng: Generator) -> Tensor:
    """Pad each example, and take one of its windows of the original size."""
    margins = [max(1, int(round(size * padding, 6))) for size in reversed(x.shape[2:])]
    starts = [torch.randint(2 * m + 1, (len(x),), generator=rng, device=x.device) for m in margins]
    both_sides = [margin for margin in margins for _ in range(2)]
    windows = pad(x, both_sides, "replicate" if x.dim() == 3 else "constant")
    for axis in range(2, x.dim()):
        windows = windows.unfold(axis, x.shape[axis], 1)
    examples = torch.arange(len(x), device=x.device)
    return windows.movedim(1, x.dim() - 1)[(examples, *reversed(starts))].contiguous()
