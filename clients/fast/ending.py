"""What follows a layer, and is computed along with it."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import max_pool2d, silu


class Ending(NamedTuple):
    """A ReLU, and a max-pool whose windows have a side of `pool`, which is 1 or 2.

    A norm may end in a `silu` in place of both.
    """

    relu: bool = False
    pool: int = 1
    silu: bool = False

    @property
    def floor(self) -> float:
        return 0 if self.relu else -math.inf

    def __call__(self, x: Tensor) -> Tensor:
        """Pool first, which leaves the ReLU a quarter of the work. It overwrites `x`."""
        if self.silu:
            return silu(x)
        x = max_pool2d(x, self.pool) if self.pool > 1 else x
        return x.relu_() if self.relu else x
