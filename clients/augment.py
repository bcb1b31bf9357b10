"""Random crops and flips, a whole batch at a time."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Augment:
    """Shift by up to an eighth of each side (4 pixels of 32), filling with black, and mirror."""

    crop: bool = True
    flip: bool = True

    def __call__(self, x: Tensor, rng: Generator) -> Tensor:
        if self.crop:
            x = _shift(_shift(x, rng).mT, rng).mT.contiguous()
        if self.flip:
            mirrored = torch.rand((len(x), 1, 1, 1), generator=rng, device=x.device) < 0.5
            x = torch.where(mirrored, x.flip(3), x)
        return x


def _shift(x: Tensor, rng: Generator) -> Tensor:
    """Shift each image along its last axis."""
    size = x.shape[3]
    margin = max(1, size // 8)
    first = torch.randint(2 * margin + 1, (len(x), 1, 1, 1), generator=rng, device=x.device)
    columns = first + torch.arange(size, device=x.device)
    return pad(x, (margin, margin)).gather(3, columns.expand(x.shape))
