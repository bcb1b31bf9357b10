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
            for axis in reversed(range(2, x.dim())):
                x = _shift(x.transpose(axis, -1), self.padding, rng).transpose(axis, -1)
            x = x.contiguous()
        if self.flip:
            mirrored = torch.rand(_one_each(x), generator=rng, device=x.device) < 0.5
            x = torch.where(mirrored, x.flip(-1), x)
        return x


def _shift(x: Tensor, padding: float, rng: Generator) -> Tensor:
    """Shift each example along its last axis."""
    size = x.shape[-1]
    margin = max(1, int(round(size * padding, 6)))
    first = torch.randint(2 * margin + 1, _one_each(x), generator=rng, device=x.device)
    columns = first + torch.arange(size, device=x.device)
    padded = pad(x, (margin, margin), "replicate" if x.dim() == 3 else "constant")
    return padded.gather(-1, columns.expand(x.shape))


def _one_each(x: Tensor) -> tuple[int, ...]:
    return (len(x), *[1] * (x.dim() - 1))
