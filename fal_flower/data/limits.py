"""Limits on size, checked before anything is allocated."""

import math
from collections.abc import Sequence

from fal_flower.support.errors import InputError

MAX_BYTES = 16 * 2**30
MAX_CLASSES = 1000
MAX_PICTURE_PIXELS = 80_000_000
MAX_ROWS = 20_000_000
MAX_COLUMNS = 25_000
MAX_CATEGORIES = 1000
MAX_FEATURES = 50_000


def check_size(what: str, shape: Sequence[int], item_bytes: int = 1) -> None:
    if (size := math.prod(shape) * item_bytes) > MAX_BYTES:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB, and the limit is {MAX_BYTES // 2**30} "
            f"GiB; use fewer or smaller examples"
        )
