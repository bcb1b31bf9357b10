"""What follows a layer, and is computed along with it."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import max_pool1d, max_pool2d, silu


class Ending(NamedTuple):
    """A ReLU, and a max-pool whose window is `pool`: 2 x 2 for images, and 2 or 4 for signals.

    A norm may end in a `silu` in place of both.
    """

    relu: bool = False
    pool: tuple[int, ...] = ()
    silu: bool = False

    @property
    def floor(self) -> float:
        return 0 if self.relu else -math.inf

    def window(self, image: tuple[int, ...]) -> tuple[int, ...]:
        return self.pool or (1,) * len(image)

    def __call__(self, x: Tensor) -> Tensor:
        """Pool first, which leaves the ReLU less work. It overwrites `x`."""
        if self.silu:
            return silu(x)
        if self.pool:
            x = (max_pool1d if len(self.pool) == 1 else max_pool2d)(x, self.pool)
        return x.relu_() if self.relu else x
