"""Write five sites whose inputs differ, as with five scanners, from MNIST (LeCun et al. 1998).

Each site has different digits, at 14 x 14: 200 from the official training set and 400 from the
official test set. The sites have the same classes, in about the same shares.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from fal_flower.data.examples import Labelled
from fal_flower.data.image_arrays import resized
from fal_flower.data.readers.built_in import read_built_in

PATH = Path("data/mnist-scanners.npz")

_SCANNERS: dict[str, Callable[[NDArray[Any], np.random.Generator], NDArray[Any]]] = {
    "plain": lambda x, rng: x,
    "washed-out": lambda x, rng: 0.3 + 0.6 * x,
    "blurred": lambda x, rng: gaussian_filter(x, (0, 0, 0.8, 0.8)),
    "noisy": lambda x, rng: x + rng.normal(0, 0.15, x.shape),
    "inverted": lambda x, rng: 1 - x,
}


def scanned(digits: Labelled, each: int, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
    chosen = digits[rng.permutation(len(digits))[: each * len(_SCANNERS)]]
    parts = np.split(resized(np.asarray(chosen.inputs), 14) / 255, len(_SCANNERS))
    x = np.concatenate([scan(x, rng) for scan, x in zip(_SCANNERS.values(), parts, strict=True)])
    pixels = np.rint(255 * x.clip(0, 1)).astype(np.uint8)
    return {"x": pixels, "y": chosen.labels, "site": np.repeat(list(_SCANNERS), each)}


def main() -> None:
    (train, test, _), rng = read_built_in("mnist"), np.random.default_rng(0)
    assert test is not None
    splits = {"train": scanned(train, 200, rng), "test": scanned(test, 400, rng)}
    arrays: Any = {f"{n}_{split}": a for split, own in splits.items() for n, a in own.items()}
    PATH.parent.mkdir(exist_ok=True)
    np.savez(PATH, **arrays)
    print(f"Wrote {PATH}")


if __name__ == "__main__":
    main()
